"""How many values a model holds at once, for each image. Counted from its configuration alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from dreamtune.data.images import Size
from dreamtune.models.sd.vae import STRIP_ROWS
from dreamtune.models.source import Source
from dreamtune.runtime.attention import FEWEST_KEYS
from dreamtune.runtime.memory import GIB

TOKENS = 77
WORKSPACE = 0.15 * GIB  # cuBLAS's and cuDNN's
SLACK = 1.1  # for the blocks that the allocator holds but cannot use


@dataclass(frozen=True)
class Block:
    name: str  # empty if it cannot be recomputed
    kept: int  # from the forward pass until the backward pass
    entry: int  # what is kept of that when it is recomputed
    working: int  # on top of that, while its backward pass runs
    lora_width: int = 0  # a LoRA's weights in it, for each unit of rank
    scores: int = 0  # of its self-attention, if that is long enough to be computed in chunks
    conv_width: int = 0


@dataclass(frozen=True)
class Footprint:
    source: Source
    size: Size
    all_layers: bool  # whether the feed-forward layers learn too, and so must keep their inputs
    chunks: int = 1  # of text

    @cached_property
    def blocks(self) -> list[Block]:
        """Of the UNet, in the order in which they run."""
        return list(self._walk())

    def by_size(self) -> list[str]:
        """Recomputing costs about the same for every block, and saves most in these first."""
        return [block.name for block in sorted(self.blocks, key=lambda block: block.entry - block.kept) if block.name]

    def training_peaks(self) -> list[int]:
        """For 0, 1, 2... recomputed blocks."""
        blocks, order, peaks = self.blocks, self.by_size(), []
        for count in range(len(order) + 1):
            recomputed = set(order[:count])
            before = accumulate((x.entry if x.name in recomputed else x.kept for x in blocks), initial=0)
            peaks.append(max(held + block.kept + block.working for held, block in zip(before, blocks, strict=False)))
        return peaks

    def text_training(self, *, recomputed: bool) -> int:
        """What the text encoders keep for the backward pass."""
        values = 0
        for config in map(self.source.config, self.source.text_encoders):
            layer = 8 * config["hidden_size"] + 3 * config["intermediate_size"]
            layers = config["num_hidden_layers"]
            values += layer + layers * config["hidden_size"] if recomputed else layers * layer
        return self.chunks * TOKENS * values

    @cached_property
    def scores(self) -> int:
        return sum(block.scores for block in self.blocks)

    def convolution_width(self) -> int:
        """A LoRA's weights outside the transformers, for each unit of rank."""
        return sum(block.conv_width for block in self.blocks)

    def lora_width(self, *, text: bool) -> int:
        configs = [self.source.config(part) for part in self.source.text_encoders * text]
        in_text = sum(c["num_hidden_layers"] * c["hidden_size"] * (8 + 10 * self.all_layers) for c in configs)
        return in_text + sum(block.lora_width for block in self.blocks)

    @cached_property
    def denoising(self) -> int:
        """One pass without gradients: the skip connections, and the widest feed-forward layer."""
        return 5 * self.blocks[0].entry + max(block.working for block in self.blocks)

    def decoding(self, *, in_strips: bool) -> int:
        widths = self.source.config("vae")["block_out_channels"]
        widest = max(widths[:2])  # at the image's own size
        pixels = math.prod(self.size)
        if not in_strips:
            return int(4 * widest * pixels)
        # The last but one level's input and output are whole. A strip has margins, and copies in fp32.
        whole = widest * pixels // 4 + max(widths[:3]) * pixels // 16
        return int(whole + 6 * widest * self.size[0] * (STRIP_ROWS + 16))

    def encoding(self) -> int:
        return int(5 * self.source.config("vae")["block_out_channels"][0] * math.prod(self.size))

    def _walk(self) -> Iterator[Block]:
        config = self.source.config("unet")
        widths, layers = config["block_out_channels"], config.get("layers_per_block", 2)
        last = len(widths) - 1
        downs = config.get("down_block_types", ["CrossAttn"] * last + [""])
        depths, heads = (
            value if isinstance(value, list) else [value] * len(widths)
            for value in (config.get("transformer_layers_per_block", 1), config.get("attention_head_dim", 8))
        )
        tokens = [
            math.prod(-(-side // (self.source.stride << level)) for side in self.size) for level in range(last + 1)
        ]

        def stage(name: str, index: int, inputs: int, level: int, attends: bool) -> Iterator[Block]:
            width, count = widths[level], tokens[level]
            kept, entry, lora = 3 * (inputs + width) * count, inputs * count, 10 * inputs + 13 * width + 4 * widths[0]
            yield Block(f"{name}.resnets.{index}", kept, entry, 3 * entry, conv_width=lora)
            if attends:
                yield from self._transformers(f"{name}.attentions.{index}", width, count, depths[level], heads[level])

        skips = [widths[0]]
        for level, width in enumerate(widths):
            for index in range(layers):
                yield from stage(f"down_blocks.{level}", index, skips[-1], level, "CrossAttn" in downs[level])
                skips.append(width)
            if level < last:
                yield Block("", width * tokens[level], 0, 0)
                skips.append(width)
        yield from stage("mid_block", 0, widths[last], last, True)
        yield from stage("mid_block", 1, widths[last], last, False)
        current = widths[last]
        for level in range(last, -1, -1):
            for index in range(layers + 1):
                name = f"up_blocks.{last - level}"
                yield from stage(name, index, current + skips.pop(), level, "CrossAttn" in downs[level])
                current = widths[level]
            yield Block("", current * (tokens[level - 1] if level else 3 * tokens[0]), 0, 0)

    def _transformers(self, name: str, width: int, tokens: int, depth: int | list[int], heads: int) -> Iterator[Block]:
        values, text = width * tokens, self.source.config("unet")["cross_attention_dim"]
        yield Block("", (1 + 2 * self.all_layers) * values, 0, 0, 4 * width * self.all_layers)
        # Distilled models list a depth for each layer. The greatest errs on the safe side.
        for index in range(max(depth) if isinstance(depth, list) else depth):
            kept = (23 + 5 * self.all_layers) * values + 2 * self.chunks * TOKENS * width
            lora_width = (14 + 14 * self.all_layers) * width + 2 * text
            yield Block(
                f"{name}.transformer_blocks.{index}",
                kept,
                values,
                14 * values,
                lora_width,
                heads * tokens**2 * (tokens >= FEWEST_KEYS),
            )
