"""Exports a loss with `torch.export`, and has MindSpore compile it with its gradient."""

import sys
from collections.abc import Callable, Sequence
from itertools import count
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dreamtune.engines.mindspore.host import scratch
from dreamtune.engines.mindspore.listing import Listing
from dreamtune.engines.mindspore.tensors import Array, compiled, send
from dreamtune.tensors.named import Tensors
from dreamtune.training.step import Loss

# From flat fp32 leaves, a batch and the loss scale, to the loss and each leaf's scaled gradient.
Gradient = Callable[[Sequence[Array], Tensors, Array], tuple[Array, Sequence[Array]]]

_numbers = count()


class Translator:
    def __init__(self, loss: Loss, leaves: Sequence[Tensor]) -> None:
        """`leaves` get gradients. All other tensors that `loss` uses are frozen, and all graphs share one copy."""
        self._module = _Exported(loss)
        self._leaves = leaves
        self._sent: dict[object, tuple[Tensor, Array]] = {}  # the tensor is held so that its address is not reused

    def translate(self, example: Tensors) -> Gradient:
        """Returns the compiled loss and gradient, for batches shaped like this one."""
        program = torch.export.export(self._module, (dict(example),), strict=False)
        listing = Listing(program, self._leaves)
        frozen = [self._send_once(key, tensor) for key, tensor in listing.frozen.items()]
        batch_names = list(example)
        function = compiled(_load(listing.text()).gradient)

        def gradient(leaves: Sequence[Array], batch: Tensors, scale: Array) -> tuple[Array, Sequence[Array]]:
            loss, gradients = function(*leaves, *frozen, *(send(batch[name]) for name in batch_names), scale)
            return loss, gradients if isinstance(gradients, tuple) else [gradients]

        return gradient

    def _send_once(self, key: object, tensor: Tensor) -> Array:
        if key not in self._sent:
            self._sent[key] = (tensor, send(tensor))
        _, array = self._sent[key]
        return array


class _Exported(nn.Module):
    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self._loss = loss

    def forward(self, batch: Tensors) -> Tensor:
        return self._loss(batch)


def _load(text: str) -> Any:
    """Returns a module made from this source.

    `jit` reads a function's source from its file, and finds its globals by its module's name, so it gets both.
    """
    module = ModuleType(f"dreamtune_graph_{next(_numbers)}")
    file = scratch() / f"{module.__name__}.py"
    file.write_text(text, encoding="ascii")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(text, file, "exec"), vars(module))
    return module
