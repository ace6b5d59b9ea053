"""How many values Stable Diffusion holds at once, for each image."""

import math
from collections.abc import Iterator
from typing import Any

from dreamtune.models.footprint import Block, Footprint
from dreamtune.runtime.attention import FEWEST_KEYS


class UNetFootprint(Footprint):
    """Level 0 of a UNet is as large as the latents, and each later level has half the sides of the one before."""

    def walk(self) -> Iterator[Block]:
        widths = self._config["block_out_channels"]
        layers = self._config.get("layers_per_block", 2)
        last = len(widths) - 1

        skips = [widths[0]]  # the widths of the skip connections
        for level, width in enumerate(widths):
            for index in range(layers):
                yield from self._layer(f"down_blocks.{level}", index, level, skips[-1], self._attends(level))
                skips.append(width)
            if level < last:
                yield Block("", saved=width * self._tokens(level))  # the downsampler
                skips.append(width)

        yield from self._layer("mid_block", 0, last, widths[last], attends=True)
        yield from self._layer("mid_block", 1, last, widths[last], attends=False)

        width = widths[last]
        for level in range(last, -1, -1):
            name = f"up_blocks.{last - level}"
            for index in range(layers + 1):
                yield from self._layer(name, index, level, width + skips.pop(), self._attends(level))
                width = widths[level]
            if level:
                yield Block("", saved=width * self._tokens(level - 1))  # the upsampler
            else:
                yield Block("", saved=3 * width * self._tokens(0))  # the last norm, activation and convolution

    @property
    def _config(self) -> dict[str, Any]:
        return self.source.config("unet")

    def _at_level(self, key: str, default: int, level: int) -> Any:
        """Returns a level's value of a config entry that is either a list, or one value for all levels."""
        value = self._config.get(key, default)
        return value[level] if isinstance(value, list) else value

    def _tokens(self, level: int) -> int:
        return math.prod(math.ceil(side / (self.source.latent_scale * 2**level)) for side in self.size)

    def _attends(self, level: int) -> bool:
        if "down_block_types" in self._config:
            return "CrossAttn" in self._config["down_block_types"][level]
        return level < len(self._config["block_out_channels"]) - 1

    def _layer(self, name: str, index: int, level: int, in_width: int, attends: bool) -> Iterator[Block]:
        """Yields a ResNet block, and the transformer that follows it if the layer attends."""
        widths = self._config["block_out_channels"]
        tokens = self._tokens(level)
        yield Block(
            f"{name}.resnets.{index}",
            saved=3 * (in_width + widths[level]) * tokens,
            inputs=in_width * tokens,
            working=3 * in_width * tokens,
            conv_width=10 * in_width + 13 * widths[level] + 4 * widths[0],
            multiplications=9 * (in_width + widths[level]) * widths[level] * tokens,
        )
        if attends:
            yield from self._transformer(f"{name}.attentions.{index}", level)

    def _transformer(self, name: str, level: int) -> Iterator[Block]:
        width = self._config["block_out_channels"][level]
        tokens = self._tokens(level)
        values = width * tokens
        heads = self._at_level("attention_head_dim", 8, level)
        depth = self._at_level("transformer_layers_per_block", 1, level)
        if isinstance(depth, list):  # distilled models list one for each layer; the greatest errs on the safe side
            depth = max(depth)

        # The projections into and out of the blocks
        if self.all_layers:
            yield Block("", saved=3 * values, lora_width=4 * width)
        else:
            yield Block("", saved=values)

        copies = 28 if self.all_layers else 23  # of `values`, that a block saves
        adapted_sides = 28 if self.all_layers else 14  # of its layers' inputs and outputs, in units of `width`
        for index in range(depth):
            yield Block(
                f"{name}.transformer_blocks.{index}",
                saved=copies * values + 2 * self.text_length * width,
                inputs=values,
                working=14 * values,
                attended=2 * (values + 2 * heads * tokens),  # of both attentions, with an fp32 sum for each query
                lora_width=adapted_sides * width + 2 * self._config["cross_attention_dim"],
                scores=heads * tokens**2 if tokens >= FEWEST_KEYS else 0,
                multiplications=18 * width * values,
                widest_product=9 * values,
            )
