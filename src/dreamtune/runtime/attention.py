"""Attention for a CPU in bf16, as plain products over a few rows at a time.

On long sequences with narrow heads it takes about half the time of PyTorch's fused kernel.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

FEWEST_KEYS = 512
SCORES_AT_ONCE = 2**21  # 4 MB, which stays in the processor's cache


def attend_in_chunks(query: Tensor, key: Tensor, value: Tensor, *, keep: bool) -> Tensor:
    """With `keep`, the probabilities wait for the backward pass instead of being computed again."""
    scaled = query * query.shape[-1] ** -0.5
    if key.shape[-2] < FEWEST_KEYS:
        return torch.matmul((scaled @ key.mT).softmax(dim=-1), value)
    heads = (tensor.flatten(0, 1).contiguous() for tensor in (scaled, key, value))
    outputs: Tensor = _Chunked.apply(*heads, keep and torch.is_grad_enabled())  # type: ignore[no-untyped-call]
    return outputs.view(query.shape)


def _chunks(query: Tensor, key: Tensor) -> Iterator[tuple[int, slice]]:
    rows = max(64, SCORES_AT_ONCE // key.shape[1])
    return (
        (head, slice(start, start + rows)) for head, start in product(range(len(query)), range(0, query.shape[1], rows))
    )


def _probabilities(query: Tensor, key: Tensor) -> Tensor:
    scores = query @ key.T
    return torch.softmax(scores, dim=-1, out=scores)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, keep: bool) -> Tensor:
        outputs, kept = torch.empty_like(query), []
        for head, rows in _chunks(query, key):
            probabilities = _probabilities(query[head, rows], key[head])
            torch.mm(probabilities, value[head], out=outputs[head, rows])
            kept += [probabilities] * keep
        context.save_for_backward(query, key, value, *kept)
        return outputs

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, *kept = context.saved_tensors
        upstream, for_query = upstream.contiguous(), torch.empty_like(query)
        # Added up over the chunks in fp32, and transposed, as those products are the faster way round.
        for_key, for_value = (torch.zeros(key.mT.shape) for _ in range(2))
        for number, (head, rows) in enumerate(_chunks(query, key)):
            probabilities = kept[number] if kept else _probabilities(query[head, rows], key[head])
            for_value[head] += upstream[head, rows].T @ probabilities
            scores = upstream[head, rows] @ value[head].T
            torch.ops.aten._softmax_backward_data.out(scores, probabilities, -1, scores.dtype, grad_input=scores)
            torch.mm(scores, key[head], out=for_query[head, rows])
            for_key[head] += query[head, rows].T @ scores
        return for_query, for_key.mT.to(key.dtype), for_value.mT.to(value.dtype), None
