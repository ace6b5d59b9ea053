"""Joins weights that are neighbours in memory into one, for optimizers that loop over tensors in Python.

An adapter's hundreds of small weights are views of one flat buffer, and their gradients of another. Weights that lie
end to end there form a span, and a single flat view of a span can be updated in their place.
"""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn

Span = list[nn.Parameter]  # weights that lie end to end, as their gradients do


def find_spans(
    weights: Sequence[nn.Parameter], may_extend: Callable[[Span, Tensor], bool] = lambda span, weight: True
) -> dict[int, Span]:
    """Cuts the weights into spans, and returns each under the index of its first weight.

    A new span begins at each gap in memory, and wherever `may_extend` refuses to add the next weight.
    """
    spans: dict[int, Span] = {}
    span: Span = []
    for index, weight in enumerate(weights):
        if span and _are_neighbours(span[-1], weight) and may_extend(span, weight):
            span.append(weight)
        else:
            span = [weight]
            spans[index] = span
    return spans


def flat_view(span: Span) -> nn.Parameter:
    """A span as one weight of shape (total elements,). It shares their memory, and its gradient shares theirs."""
    first = span[0]
    assert first.grad is not None
    elements = sum(weight.numel() for weight in span)
    joined = nn.Parameter(first.detach().as_strided([elements], [1]))
    joined.grad = first.grad.as_strided([elements], [1])
    return joined


def join_neighbours(weights: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    """A flat view of each span, under the name of its first weight. Checkpoints hold its state under that name."""
    names = list(weights)
    spans = find_spans(list(weights.values()))
    return {names[index]: flat_view(span) for index, span in spans.items()}


def _are_neighbours(before: nn.Parameter, after: nn.Parameter) -> bool:
    if before.grad is None or after.grad is None:
        return False
    return _follows(before, after) and _follows(before.grad, after.grad)


def _follows(before: Tensor, after: Tensor) -> bool:
    """Whether `after` begins in memory just where `before` ends."""
    same_buffer = before.untyped_storage() is after.untyped_storage()
    return same_buffer and after.storage_offset() == before.storage_offset() + before.numel()
