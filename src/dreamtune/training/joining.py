"""Neighbours in an adapter's buffer as one weight, so that an optimizer which loops over tensors has few of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from torch import Tensor, nn

Key = TypeVar("Key")

Run = dict[Key, nn.Parameter]  # weights that lie end to end, as their gradients do


def neighbours(
    weights: Mapping[Key, nn.Parameter], may_extend: Callable[[Run[Key], Tensor], bool] = lambda *_: True
) -> list[Run[Key]]:
    """All the weights, in order. A new run begins at each gap, and wherever `may_extend` says no."""
    runs: list[Run[Key]] = []
    last = None
    for name, weight in weights.items():
        adjoins = last is not None and _adjoins(last, weight) and _adjoins(last.grad, weight.grad)
        if not adjoins or not may_extend(runs[-1], weight):
            runs.append({})
        runs[-1][name] = weight
        last = weight
    return runs


def joined(run: Sequence[nn.Parameter]) -> nn.Parameter:
    """A flat view of a run's weights, whose gradient is a flat view of theirs."""
    first = run[0]
    size = sum(weight.numel() for weight in run)
    assert first.grad is not None
    whole = nn.Parameter(first.detach().as_strided([size], [1]))
    whole.grad = first.grad.as_strided([size], [1])
    return whole


def _adjoins(before: Tensor | None, after: Tensor | None) -> bool:
    if before is None or after is None or before.untyped_storage() is not after.untyped_storage():
        return False
    return after.storage_offset() == before.storage_offset() + before.numel()
