"""Attention for a CPU in bf16, as plain products over a few queries at a time.

On long sequences with narrow heads it takes about half the time of PyTorch's fused kernel.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

FEWEST_KEYS = 512  # shorter sequences are not split into chunks
FEWEST_QUERIES = 64  # in one chunk
SCORES_AT_ONCE = 2**21  # 4 MB, which stays in the processor's cache


def attend_in_chunks(query: Tensor, key: Tensor, value: Tensor, *, keep: bool) -> Tensor:
    """Returns what `scaled_dot_product_attention` would. All four are of shape (batch, heads, tokens, width).

    With `keep`, the probabilities wait for the backward pass instead of being computed again.
    """
    scaled = query * query.shape[-1] ** -0.5
    if key.shape[-2] < FEWEST_KEYS:
        return torch.matmul((scaled @ key.mT).softmax(dim=-1), value)
    heads = (tensor.flatten(0, 1).contiguous() for tensor in (scaled, key, value))
    outputs: Tensor = _Chunked.apply(*heads, keep and torch.is_grad_enabled())  # type: ignore[no-untyped-call]
    return outputs.view(query.shape)


def _chunks(query: Tensor, key: Tensor) -> Iterator[tuple[int, slice]]:
    """Yields a head and a range of its queries, until all are covered."""
    heads, queries, _ = query.shape
    chunk_size = max(FEWEST_QUERIES, SCORES_AT_ONCE // key.shape[1])
    for head in range(heads):
        for start in range(0, queries, chunk_size):
            yield head, slice(start, start + chunk_size)


def _probabilities(query: Tensor, key: Tensor) -> Tensor:
    scores = query @ key.T
    return torch.softmax(scores, dim=-1, out=scores)


class _Chunked(torch.autograd.Function):
    """Attention over tensors of shape (batch * heads, tokens, width), whose queries are scaled already."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, keep: bool) -> Tensor:
        outputs = torch.empty_like(query)
        saved_probabilities = []
        for head, chunk in _chunks(query, key):
            probabilities = _probabilities(query[head, chunk], key[head])
            torch.mm(probabilities, value[head], out=outputs[head, chunk])
            if keep:
                saved_probabilities.append(probabilities)
        context.save_for_backward(query, key, value, *saved_probabilities)
        return outputs

    @staticmethod
    def backward(context: Any, output_grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, *saved_probabilities = context.saved_tensors
        output_grad = output_grad.contiguous()
        query_grad = torch.empty_like(query)
        # Added up over the chunks in fp32, and transposed, as those products are the faster way round.
        key_grad = torch.zeros(key.mT.shape)
        value_grad = torch.zeros(key.mT.shape)
        for index, (head, chunk) in enumerate(_chunks(query, key)):
            if saved_probabilities:
                probabilities = saved_probabilities[index]
            else:
                probabilities = _probabilities(query[head, chunk], key[head])
            value_grad[head] += output_grad[head, chunk].T @ probabilities
            # The gradient of the probabilities, which becomes that of the scores in place.
            grad = output_grad[head, chunk] @ value[head].T
            torch.ops.aten._softmax_backward_data.out(grad, probabilities, -1, grad.dtype, grad_input=grad)
            torch.mm(grad, key[head], out=query_grad[head, chunk])
            key_grad[head] += query[head, chunk].T @ grad
        return query_grad, key_grad.mT.to(key.dtype), value_grad.mT.to(value.dtype), None
