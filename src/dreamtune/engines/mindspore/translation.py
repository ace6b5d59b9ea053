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

Loss = Callable[[Tensors], Tensor]
Gradient = Callable[[Sequence[Array], Tensors, Array], tuple[Array, Sequence[Array]]]

_numbers = count()


class Translator:
    def __init__(self, loss: Loss, leaves: Sequence[Tensor]) -> None:
        """All other tensors that `loss` closes over are frozen. The graphs of all shapes share one copy of them."""
        self._module, self._leaves = _Exported(loss), leaves
        self._sent: dict[object, tuple[Tensor, Array]] = {}  # the tensor is held so that its address is not reused

    def translate(self, example: Tensors) -> Gradient:
        """For batches shaped like this one: from flat fp32 leaves and a loss scale, the loss and scaled gradients."""
        listing = Listing(torch.export.export(self._module, (dict(example),), strict=False), self._leaves)
        self._sent |= {key: (tensor, send(tensor)) for key, tensor in listing.frozen.items() if key not in self._sent}
        frozen, columns = [self._sent[key][1] for key in listing.frozen], list(example)
        function = compiled(_load(listing.text()).gradient)

        def gradient(leaves: Sequence[Array], batch: Tensors, scale: Array) -> tuple[Array, Sequence[Array]]:
            loss, gradients = function(*leaves, *frozen, *(send(batch[name]) for name in columns), scale)
            return loss, gradients if isinstance(gradients, tuple) else [gradients]

        return gradient


class _Exported(nn.Module):
    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self._loss = loss

    def forward(self, batch: Tensors) -> Tensor:
        return self._loss(batch)


def _load(text: str) -> Any:
    """`jit` reads a function's source from its file, and finds its globals by its module's name."""
    module = ModuleType(f"dreamtune_graph_{next(_numbers)}")
    file = scratch() / f"{module.__name__}.py"
    file.write_text(text, encoding="ascii")
    sys.modules[module.__name__], module.__file__ = module, str(file)
    exec(compile(text, file, "exec"), vars(module))
    return module
