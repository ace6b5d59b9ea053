"""How many values a transformer holds at once, for each image."""

import math
from collections.abc import Iterator

from torch import nn

from dreamtune.models.footprint import Block, Footprint
from dreamtune.models.noise.flow import TOKEN_PIXELS
from dreamtune.models.sources.loading import skeleton


class TransformerFootprint(Footprint):
    def walk(self) -> Iterator[Block]:
        family = self.source.family
        network = skeleton(family.networks[family.denoiser], self.source.config(family.denoiser))
        tokens = math.prod(self.size) // TOKEN_PIXELS + self.text_length
        for name, block in network.named_modules():
            if type(block).__name__ in network._no_split_modules:
                linears = [layer for layer in block.modules() if isinstance(layer, nn.Linear)]
                widths = sum(layer.in_features + layer.out_features for layer in linears)
                widest = max(layer.out_features for layer in linears)
                inputs = tokens * linears[0].in_features
                yield Block(name, tokens * widths, inputs, working=2 * tokens * widest, lora_width=widths)
