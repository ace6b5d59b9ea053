"""Decodes with diffusers' VAE in a quarter of the memory, and to the same image.

Tiles would each be normalised by their own statistics, which looks like an overtrained LoRA. So the strips are run
again for each normalising layer, to gather the whole image's statistics. That takes about six times the arithmetic.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

STRIP_ROWS = 32  # of a level's output; there are also margins, of one row for each convolution


class _Block(NamedTuple):
    """Normalises, activates and convolves, once for each pair of layers."""

    layers: Sequence[tuple[nn.GroupNorm, nn.Conv2d]]
    activation: nn.Module
    shortcut: nn.Module | None  # what is added to the result, from the block's input


def decode_in_strips(vae: Any, latents: Tensor) -> Tensor:
    """Returns the pixels (images, 3, height, width) of latents that are no longer scaled."""
    decoder = vae.decoder
    if vae.post_quant_conv is not None:
        latents = vae.post_quant_conv(latents)
    features: Tensor = decoder.mid_block(decoder.conv_in(latents))
    for resnet in decoder.up_blocks[0].resnets:
        features = resnet(features, None)
    for smaller, level in pairwise(decoder.up_blocks):
        blocks = [
            _Block([(x.norm1, x.conv1), (x.norm2, x.conv2)], x.nonlinearity, x.conv_shortcut or nn.Identity())
            for x in level.resnets
        ]
        if level is decoder.up_blocks[-1]:
            blocks.append(_Block([(decoder.conv_norm_out, decoder.conv_out)], decoder.conv_act, None))
        features = _Level(smaller.upsamplers[0], blocks).run(features)
    return features


class _Level:
    """An upsampler that doubles each side, and the blocks that follow it."""

    def __init__(self, upsampler: Callable[[Tensor], Tensor], blocks: Sequence[_Block]) -> None:
        self._upsampler = upsampler
        self._blocks = blocks
        self._norms = [norm for block in blocks for norm, _ in block.layers]
        self._affine: dict[nn.GroupNorm, tuple[Tensor, Tensor]] = {}  # what each norm comes to for these images

    def run(self, features: Tensor) -> Tensor:
        for norm in self._norms:
            self._affine[norm] = _scale_and_shift(norm, self._strips(features))
        images, _, height, width = features.shape
        channels = self._blocks[-1].layers[-1][1].out_channels
        whole = features.new_empty(images, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
        for rows, strip in zip(whole.split(STRIP_ROWS, dim=2), self._strips(features), strict=True):
            rows.copy_(strip)
        return whole

    def _strips(self, features: Tensor) -> Iterator[Tensor]:
        """Yields what `_advance` makes of each strip, from the top, without its margins."""
        margin = len(self._norms) // 2 + 1  # in rows of the input
        for top in range(0, features.shape[2], STRIP_ROWS // 2):
            start = max(0, top - margin)
            strip = self._advance(features[:, :, start : top + STRIP_ROWS // 2 + margin])
            yield strip[:, :, 2 * (top - start) :][:, :, :STRIP_ROWS]

    def _advance(self, strip: Tensor) -> Tensor:
        """Returns the input of the first norm whose statistics are not known yet, or else the level's output."""
        strip = self._upsampler(strip)
        for layers, activation, shortcut in self._blocks:
            hidden: Tensor = strip
            for norm, convolution in layers:
                if norm not in self._affine:
                    return hidden
                scale, shift = self._affine[norm]
                hidden = convolution(activation(torch.addcmul(shift, hidden, scale).to(hidden.dtype)))
            strip = hidden + shortcut(strip) if shortcut else hidden
        return strip


def _scale_and_shift(norm: nn.GroupNorm, strips: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the fp32 scale and shift (images, channels, 1, 1) that the norm comes to for the whole images."""
    moments = [(strip.shape[2], *torch.var_mean(strip.float(), dim=(2, 3), correction=0)) for strip in strips]
    height = sum(rows for rows, _, _ in moments)

    def over_groups(values: Sequence[Tensor]) -> Tensor:
        """Returns the mean over each channel's group (images, channels), from a value for each strip and channel."""
        mean = torch.stack([value * rows / height for value, (rows, _, _) in zip(values, moments, strict=True)]).sum(0)
        grouped = mean.view(len(mean), norm.num_groups, -1)
        return grouped.mean(dim=2, keepdim=True).expand_as(grouped).flatten(1)

    mean = over_groups([strip_mean for _, _, strip_mean in moments])
    variance = over_groups([within + (strip_mean - mean).square() for _, within, strip_mean in moments])
    scale = norm.weight * (variance + norm.eps).rsqrt()
    shift = norm.bias - mean * scale
    return scale[:, :, None, None], shift[:, :, None, None]
