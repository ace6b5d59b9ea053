"""Gives a transformer's blocks faster kernels on a CPU in bf16, whichever library wrote them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dreamtune.runtime.attention import FEWEST_KEYS, attend_in_chunks
from dreamtune.runtime.modules import replace_forward


def use_cpu_kernels(blocks: Iterable[nn.Module], *, keep_probabilities: bool) -> None:
    for block in blocks:
        block.keeps_probabilities = keep_probabilities  # type: ignore[assignment]
        replace_forward(block, _forward)


def _forward(block: Any, *inputs: Any, **named: Any) -> Any:
    with _Kernels(block.keeps_probabilities):
        return super(type(block), block).forward(*inputs, **named)


class _Kernels(TorchFunctionMode):
    def __init__(self, keep_probabilities: bool) -> None:
        super().__init__()
        self._keep = keep_probabilities

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention:
            return self._attend(*args, **kwargs or {})
        return function(*args, **kwargs or {})

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        masks_only_keys = attn_mask is None or (attn_mask.dtype == torch.bool and attn_mask.shape[1:-1] == (1, 1))
        if key.shape[-2] < FEWEST_KEYS or not masks_only_keys or any(options.values()):
            return functional.scaled_dot_product_attention(query, key, value, attn_mask, **options)
        is_key = None if attn_mask is None else attn_mask[:, 0, 0].expand(len(query), -1)
        return attend_in_chunks(query, key, value, is_key, keep=self._keep, precise=True)
