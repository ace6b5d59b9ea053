"""Changes how a network lies in memory and which code runs it, but not what it computes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

ALIGNMENT = 512  # bytes; what the allocator would give each weight


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Through its class. A bound method would make a cycle, which keeps a dropped network's weights in memory."""
    module.__class__ = _with_forward(type(module), forward)  # type: ignore[arg-type]


@cache
def _with_forward(kind: type, forward: Callable[..., Any]) -> type:
    return type(kind.__name__, (kind,), {"forward": forward, "replaces": kind})


@contextmanager
def own_forwards(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within this, `replace_forward` is undone for these modules."""
    replaced = {module: type(module) for module in modules if "replaces" in vars(type(module))}
    for module, kind in replaced.items():
        module.__class__ = vars(kind)["replaces"]
    try:
        yield
    finally:
        for module, kind in replaced.items():
            module.__class__ = kind


def move_as_one_block(network: nn.Module, device: torch.device, layout: torch.memory_format) -> None:
    """Lays its weights, which are all of one type, end to end. Apart, SDXL's would leave 0.3 GiB of gaps in VRAM."""
    weights = dict(network.named_parameters())
    (dtype,) = {weight.dtype for weight in weights.values()}
    grain = ALIGNMENT // dtype.itemsize
    starts = list(accumulate((-(-weight.numel() // grain) * grain for weight in weights.values()), initial=0))
    block = torch.empty(starts.pop(), dtype=dtype, device=device)
    for (name, weight), start in zip(weights.items(), starts, strict=True):
        place = block[start : start + weight.numel()]
        if weight.ndim == 4 and layout == torch.channels_last:
            place = place.view(weight.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
        else:
            place = place.view(weight.shape)
        # `data` gives it a version counter of its own, so that changing one weight does not mark them all.
        moved = place.data.copy_(weight.detach())
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, nn.Parameter(moved, weight.requires_grad))
    network.to(device)  # its buffers


def joined_rows(matrices: Sequence[Tensor]) -> Tensor:
    """Returns what `torch.cat` would, without a copy if the matrices lie end to end in one block."""
    first = matrices[0]
    for earlier, later in pairwise(matrices):
        same_block = later.untyped_storage() is first.untyped_storage()
        if not same_block or later.storage_offset() != earlier.storage_offset() + earlier.numel():
            return torch.cat(list(matrices))
    return first.as_strided((sum(map(len, matrices)), first.shape[1]), first.stride())
