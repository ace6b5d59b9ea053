"""Tensors on their way between PyTorch and MindSpore, and the compiling of functions of them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import mindspore
import torch
from mindspore import ops
from torch import Tensor

Array: TypeAlias = Any  # a MindSpore tensor; the library publishes no types


def send(tensor: Tensor) -> Array:
    """Returns a copy on MindSpore's device."""
    return mindspore.Tensor(tensor.detach().contiguous().numpy()).to(mindspore.get_context("device_target"))


def fetch(array: Array) -> Tensor:
    return torch.from_numpy(array.asnumpy())


def compiled(function: Callable[..., Any]) -> Any:
    """Returns the function compiled to one graph for each set of shapes, with nothing left for Python to run."""
    return mindspore.jit(function, fullgraph=True)


def shows_overflow() -> bool:
    """Whether an overflow in fp16 gives infinity.

    The first Ascend 910 stops at fp16's largest number instead, and later ones can be set to.
    """
    large = send(torch.full((16, 16), 300, dtype=torch.float16))
    return not fetch(_squared(large)).isfinite().any()


@compiled
def _squared(matrix: Array) -> Array:
    return ops.MatMul()(matrix, matrix)
