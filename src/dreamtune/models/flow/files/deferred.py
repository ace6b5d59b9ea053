"""Lets diffusers' converters rename, split and join a file's tensors without any of them being read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dreamtune.tensors.weight_files import WeightFile


@dataclass(frozen=True)
class Deferred:
    """Stands for a tensor: it knows its shape, and how to make it from the file's tensors, which `read` is given."""

    shape: tuple[int, ...]
    read: Callable[[Mapping[str, Tensor]], Tensor]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, *shape: int) -> "Deferred":
        return self._changed(lambda tensor: tensor.reshape(shape))

    def __getitem__(self, index: Any) -> "Deferred":
        return self._changed(lambda tensor: tensor[index])

    def chunk(self, chunks: int, dim: int = 0) -> list["Deferred"]:
        return self.split([1] * chunks, dim)

    def split(self, sizes: list[int], dim: int = 0) -> list["Deferred"]:
        """Takes `sizes` as proportions, as the converter of FLUX.1 states those of the published model."""
        pieces = []
        start = 0
        for size in sizes:
            end = start + size * self.shape[dim] // sum(sizes)
            pieces.append(self[(*[slice(None)] * dim, slice(start, end))])
            start = end
        return pieces

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, *others = args
        if function is torch.cat:
            return _joined(first, *others, **kwargs or {})
        return getattr(first, function.__name__)(*others, **kwargs or {})

    def _changed(self, change: Callable[[Tensor], Tensor]) -> "Deferred":
        shape = change(torch.empty(self.shape, device="meta")).shape
        # A view would keep all of a fused tensor in memory, once for each of its pieces.
        return Deferred(tuple(shape), lambda stored: change(self.read(stored)).clone())


Deferrals = dict[str, Deferred]


def deferred_tensors(file: WeightFile, prefix: str) -> Deferrals:
    """Returns the file's tensors that have the prefix, named without it."""

    def deferred(name: str) -> Deferred:
        return Deferred(file.shapes[name], lambda stored: stored[name])

    return {name.removeprefix(prefix): deferred(name) for name in file.shapes if name.startswith(prefix)}


def constant(tensor: Tensor) -> Deferred:
    """Returns a stand-in for a small tensor that the file need not hold."""
    return Deferred(tuple(tensor.shape), lambda _: tensor.clone())


def _joined(pieces: list[Deferred], dim: int = 0) -> Deferred:
    if len(pieces) == 1:
        return pieces[0]
    shape = list(pieces[0].shape)
    shape[dim] = sum(piece.shape[dim] for piece in pieces)
    return Deferred(tuple(shape), lambda stored: torch.cat([piece.read(stored) for piece in pieces], dim))
