"""bitsandbytes' AdamW, and a variant of it for weights that are kept in bf16."""

from typing import Any

import torch
from bitsandbytes.optim import AdamW8bit
from torch import Tensor

__all__ = ["AdamW8bit", "RoundingAdamW8bit"]


class RoundingAdamW8bit(AdamW8bit):  # type: ignore[misc]
    """Updates each weight in fp32 and rounds it back at random. Rounding to nearest would lose small updates."""

    @torch.no_grad()
    def update_step(self, group: Any, weight: Tensor, group_index: int, index: int) -> None:
        narrow, gradient = weight.data, weight.grad
        assert gradient is not None
        wide = torch.nn.Parameter(narrow.to(torch.float32, memory_format=torch.contiguous_format))
        wide.grad = gradient.to(torch.float32, memory_format=torch.contiguous_format)
        self.state[wide] = self.state[weight]
        super().update_step(group, wide, group_index, index)
        seed = self.state.pop(wide)["step"] * 10_007 + group_index * 5_003 + index
        narrow.copy_(round_at_random(wide.data, torch.Generator(wide.device).manual_seed(seed)))


def round_at_random(values: Tensor, generator: torch.Generator) -> Tensor:
    """To one of the two nearest bf16 numbers, so that the mean is the value itself. bf16 is the top half of fp32."""
    noise = torch.randint(1 << 16, values.shape, generator=generator, dtype=torch.int32, device=values.device)
    return noise.add_(values.view(torch.int32)).bitwise_and_(-1 << 16).view(torch.float32).bfloat16()
