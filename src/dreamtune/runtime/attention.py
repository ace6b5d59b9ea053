"""Attention for a CPU in bf16, as plain products over a few queries at a time.

It takes under half the time of PyTorch's kernel. It is an operator of its own, so that a compiler leaves it whole.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

FEWEST_KEYS = 512  # shorter sequences are not split into chunks
FEWEST_QUERIES = 64  # in one chunk
SCORES_AT_ONCE = 5 * 2**19  # 5 MB, which stays in the processor's cache


def attend_in_chunks(
    query: Tensor, key: Tensor, value: Tensor, is_key: Tensor | None = None, *, keep: bool, precise: bool = False
) -> Tensor:
    """Returns what `scaled_dot_product_attention` would. All four are of shape (batch, heads, tokens, width).

    `is_key` (batch, keys) is false for padding. With `keep`, the probabilities wait for the backward pass instead of
    being computed again. The scores are rounded to bf16. With `precise`, each query's highest is taken off before that,
    for one more product, so that those which matter lose next to nothing, however large they are.
    """
    if key.shape[-2] < FEWEST_KEYS and is_key is None and not precise:
        scaled = query * query.shape[-1] ** -0.5
        return torch.matmul((scaled @ key.mT).softmax(dim=-1), value)
    keep = keep and torch.is_grad_enabled()
    outputs: Tensor = torch.ops.dreamtune.attend(query, key, value, is_key, keep, precise)[0]
    return outputs.transpose(1, 2)


class _Head:
    """The scores of one head of one sample. Its keys and values (keys, width) are without the padding."""

    def __init__(self, place: tuple[int, int], query: Tensor, key: Tensor, value: Tensor, real: Any) -> None:
        self.place = place
        self.real = real  # indexes the keys that are no padding
        self.query = query[place]
        self.key = key[place][real]
        self.value = value[place][real]
        self.scale = query.shape[-1] ** -0.5

    def chunks(self) -> Iterator[slice]:
        size = max(FEWEST_QUERIES, SCORES_AT_ONCE // len(self.key))
        return (slice(start, start + size) for start in range(0, len(self.query), size))

    def room(self, chunk: slice, memory: Tensor) -> Tensor:
        """Returns the start of contiguous memory, as a matrix (queries of the chunk, keys)."""
        queries = len(self.query[chunk])
        return memory.view(-1)[: queries * len(self.key)].view(queries, -1)

    def score(self, chunk: slice, scores: Tensor, shifts: Tensor | None) -> Tensor:
        """Fills `scores`. The product adds `shifts` (queries, 1) before it rounds."""
        if shifts is None:
            return scores.addmm_(self.query[chunk], self.key.T, beta=0, alpha=self.scale)
        return torch.addmm(shifts[chunk], self.query[chunk], self.key.T, alpha=self.scale, out=scores)


def _heads(query: Tensor, key: Tensor, value: Tensor, is_key: Tensor | None) -> Iterator[_Head]:
    for sample in range(len(query)):
        real = slice(None) if is_key is None or is_key[sample].all() else is_key[sample].nonzero()[:, 0]
        for head in range(query.shape[1]):
            yield _Head((sample, head), query, key, value, real)


def _scratch(key: Tensor) -> Tensor:
    return key.new_empty(max(SCORES_AT_ONCE, FEWEST_QUERIES * key.shape[2]))


def _empty_results(
    query: Tensor, key: Tensor, value: Tensor, is_key: Tensor | None, keep: bool, precise: bool
) -> tuple[Tensor, Tensor, Tensor]:
    batch, heads, queries, _ = query.shape
    outputs = query.new_empty(batch, queries, heads, value.shape[-1])
    shifts = query.new_empty(batch, heads, queries, 1 if precise else 0)
    return outputs, shifts, query.new_empty(batch, heads, queries, key.shape[2] if keep else 0)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, is_key: Tensor | None, keep: bool, precise: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the outputs (batch, queries, heads, width), and the shifts and the probabilities if they are wanted."""
    outputs, shifts, kept = _empty_results(query, key, value, is_key, keep, precise)
    scratch = _scratch(key)
    for head in _heads(query, key, value, is_key):
        for chunk in head.chunks():
            scores = head.score(chunk, head.room(chunk, scratch), None)
            if precise:
                shifts[head.place][chunk] = -scores.amax(dim=1, keepdim=True)
                head.score(chunk, scores, shifts[head.place])
            probabilities = head.room(chunk, kept[head.place][chunk]) if keep else scores
            torch.softmax(scores, dim=-1, out=probabilities)
            outputs.transpose(1, 2)[head.place][chunk] = probabilities @ head.value
    return outputs, shifts, kept


def _empty_grads(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Each is laid out as (batch, tokens, heads, width), as the projections that they go back to are."""
    query_grad, key_grad, value_grad = (
        tensor.new_zeros(tensor.transpose(1, 2).shape).transpose(1, 2) for tensor in (query, key, value)
    )
    return query_grad, key_grad, value_grad


def _attend_back(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, is_key: Tensor | None, shifts: Tensor, kept: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    query_grad, key_grad, value_grad = _empty_grads(grad, query, key, value)
    scratch = _scratch(key)
    grad_scratch = _scratch(key)
    for head in _heads(query, key, value, is_key):
        output_grad = grad.transpose(1, 2)[head.place].contiguous()
        scaled_key = head.key * head.scale
        key_parts = []
        value_parts = []
        for chunk in head.chunks():
            if kept.numel():
                probabilities = head.room(chunk, kept[head.place][chunk])
            else:
                scores = head.score(chunk, head.room(chunk, scratch), shifts[head.place] if shifts.numel() else None)
                probabilities = torch.softmax(scores, dim=-1, out=scores)
            # The gradient of the probabilities, which becomes that of the scores in place.
            change = torch.mm(output_grad[chunk], head.value.T, out=head.room(chunk, grad_scratch))
            torch.ops.aten._softmax_backward_data.out(change, probabilities, -1, change.dtype, grad_input=change)
            query_grad[head.place][chunk] = change @ scaled_key
            # Transposed, as these products are the faster way round.
            value_parts.append(output_grad[chunk].T @ probabilities)
            key_parts.append(head.query[chunk].T @ change)
        key_grad[head.place][head.real] = _total(key_parts).mul_(head.scale).T
        value_grad[head.place][head.real] = _total(value_parts).T
    return query_grad, key_grad, value_grad


def _total(parts: list[Tensor]) -> Tensor:
    """Returns their sum, which is rounded only once."""
    return parts[0] if len(parts) == 1 else torch.stack(parts).sum(dim=0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    return *torch.ops.dreamtune.attend_back(grad, *ctx.saved_tensors), None, None, None


_operator = torch.library.custom_op("dreamtune::attend", _attend, mutates_args=())
_operator.register_fake(_empty_results)
_operator.register_autograd(_backward, setup_context=_save)
torch.library.custom_op("dreamtune::attend_back", _attend_back, mutates_args=()).register_fake(_empty_grads)
