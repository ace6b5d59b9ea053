"""Keeps a recomputed block's inputs in system memory, from the forward pass until the backward pass needs them.

The copies are queued among the kernels, so the host never waits for the device. They change no result.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from dreamtune.runtime.abilities import abilities

PIECE_BYTES = 2**22  # PyTorch rounds pinned memory up to a power of two, and reuses it only for the same size


class _Parked(NamedTuple):
    pieces: list[Tensor]
    shape: torch.Size
    strides: tuple[int, ...]  # other ones could make the block take other operators when it is repeated
    device: torch.device


def parking(inputs: Iterable[Any]) -> saved_tensors_hooks:
    """Within this, autograd parks those of the inputs that need a gradient. The others serve every block."""
    # Not the tensors themselves, which the hooks would keep alive.
    chosen = {id(each) for each in inputs if isinstance(each, Tensor) and each.requires_grad and all(each.stride())}

    def pack(tensor: Tensor) -> Tensor | _Parked:
        return _park(tensor.detach()) if id(tensor) in chosen else tensor.detach()

    return saved_tensors_hooks(pack, _fetch)


def _park(tensor: Tensor) -> _Parked:
    queued = abilities(tensor.device).queued_copies  # a queued copy to the host pins its memory by itself
    pieces = [piece.to("cpu", non_blocking=queued, copy=True) for piece in _split(tensor.reshape(-1))]
    return _Parked(pieces, tensor.shape, tensor.stride(), tensor.device)


def _fetch(parked: Tensor | _Parked) -> Tensor:
    if isinstance(parked, Tensor):
        return parked
    dense = torch.empty(parked.shape, dtype=parked.pieces[0].dtype, device=parked.device)
    for target, piece in zip(_split(dense.view(-1)), parked.pieces, strict=True):
        target.copy_(piece, non_blocking=abilities(parked.device).queued_copies)
    if dense.stride() == parked.strides:
        return dense
    return dense.new_empty_strided(parked.shape, parked.strides).copy_(dense)


def _split(flat: Tensor) -> tuple[Tensor, ...]:
    return flat.split(PIECE_BYTES // flat.itemsize)  # type: ignore[no-any-return]
