"""Gives a transformer's blocks the faster attention on a CPU in bf16, whichever library wrote them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from dreamtune.runtime.attention import FEWEST_KEYS, attend_in_chunks
from dreamtune.runtime.modules import replace_forward

Attend = Callable[..., Tensor]  # takes what `scaled_dot_product_attention` does


def attend_again_later(*args: Any, **kwargs: Any) -> Tensor:
    """The backward pass computes the probabilities again."""
    return _attend(False, *args, **kwargs)


def attend_and_keep(*args: Any, **kwargs: Any) -> Tensor:
    """The probabilities wait for the backward pass."""
    return _attend(True, *args, **kwargs)


def _attend(
    keep: bool, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    masks_only_keys = attn_mask is None or (attn_mask.dtype == torch.bool and attn_mask.shape[1:-1] == (1, 1))
    if key.shape[-2] < FEWEST_KEYS or not masks_only_keys or any(options.values()):
        return scaled_dot_product_attention(query, key, value, attn_mask, **options)
    is_key = None if attn_mask is None else attn_mask[:, 0, 0].expand(query.shape[0], -1)
    return attend_in_chunks(query, key, value, is_key, keep=keep, precise=True)


def replace_attention(blocks: Iterable[Any], attend: Attend) -> None:
    """Has these blocks call `attend` wherever their code calls PyTorch's attention."""
    for block in blocks:
        block.attend = attend
        replace_forward(block, _forward)


def _forward(block: Any, *inputs: Any, **named: Any) -> Any:
    forward = super(type(block), block).forward
    if torch.compiler.is_compiling():  # it cannot trace such a mode, so BlockCompiler changes its graph instead
        return forward(*inputs, **named)
    with _Attending(block.attend):
        return forward(*inputs, **named)


class _Attending(TorchFunctionMode):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self._attend = attend

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is scaled_dot_product_attention:
            function = self._attend
        return function(*args, **kwargs or {})
