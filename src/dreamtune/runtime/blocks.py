"""How a denoiser's blocks are called in training: as they are, recomputed or compiled."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dreamtune.runtime.compiling import Run
from dreamtune.runtime.parking import parking
from dreamtune.runtime.recomputing import recomputed


def repeated_blocks(denoiser: Any) -> list[nn.Module]:
    """Returns the blocks of which a network of diffusers' has many, and which do most of its work."""
    kinds = denoiser._repeated_blocks or denoiser._no_split_modules
    return [module for module in denoiser.modules() if type(module).__name__ in kinds]


def call_block(owner: Any, block: nn.Module, *inputs: Any) -> Any:
    """Calls a block from a forward pass of our own, in the way that `Recomputation.install` has given its owner."""
    if owner.gradient_checkpointing and torch.is_grad_enabled():
        return owner._gradient_checkpointing_func(block, *inputs)
    return block(*inputs)


def run_block(block: nn.Module, *inputs: Any, recompute: bool, keep: bool) -> Any:
    return recomputed(block, *inputs, keep_attention_outputs=keep) if recompute else block(*inputs)


@dataclass(frozen=True)
class Recomputation:
    blocks: Collection[str] = ()  # their paths
    keep_attention_outputs: bool = False
    park_inputs: bool = False

    def install(self, denoiser: Any, run: Run = run_block) -> None:
        """Has the denoiser call its blocks through `run`, which takes what `run_block` does."""
        chosen = {block for path, block in denoiser.named_modules() if path in self.blocks}

        def call(block: nn.Module, *inputs: Any) -> Any:
            with parking(inputs) if self.park_inputs and block in chosen else nullcontext():
                return run(block, *inputs, recompute=block in chosen, keep=self.keep_attention_outputs)

        denoiser.enable_gradient_checkpointing(call)
