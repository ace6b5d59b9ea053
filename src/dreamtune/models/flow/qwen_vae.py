"""Qwen-Image's VAE, which is made for videos, run on single frames."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dreamtune.models.flow.vaes import Codec
from dreamtune.models.strips import STRIP_ROWS

Layers = Sequence[Callable[[Tensor], Tensor]]


class QwenCodec(Codec):
    """For `AutoencoderKLQwenImage`, which has a mean and a std for each channel.

    Its modules take (batch, channels, 1, height, width). Given no cache, they skip the layers that resample time.
    """

    def streamline(self, vae: Any) -> None:
        for module in list(vae.modules()):
            for name, layer in list(module.named_children()):
                if name == "time_conv":
                    delattr(module, name)
                elif isinstance(layer, nn.Conv3d):
                    setattr(module, name, _FirstFrameConv(layer))

    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        moments = vae.quant_conv(vae.encoder(pixels.unsqueeze(2))).squeeze(2)
        mean, log_variance = moments.float().chunk(2, dim=1)
        shift, scale = _statistics(vae)
        return (mean - shift) / scale, (log_variance.clamp(-30, 20) / 2).exp() / scale

    def decode(self, vae: Any, latents: Tensor, in_strips: bool) -> Tensor:
        shift, scale = _statistics(vae)
        frame = vae.post_quant_conv((latents * scale + shift).to(vae.dtype).unsqueeze(2))
        return self.run_decoder(vae.decoder, frame, in_strips).squeeze(2).clamp(-1, 1)

    def run_decoder(self, decoder: Any, frame: Tensor, in_strips: bool) -> Tensor:
        pixels: Tensor = _decode_in_strips(decoder, frame) if in_strips else decoder(frame)
        return pixels


class RgbaCodec(QwenCodec):
    """For `AutoencoderKLQwenImage21`. Images go in opaque, and come out as they look on white."""

    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return super().encode(vae, torch.cat([pixels, torch.ones_like(pixels[:, :1])], dim=1))

    def decode(self, vae: Any, latents: Tensor, in_strips: bool) -> Tensor:
        colour, alpha = super().decode(vae, latents, in_strips).float().split(3, dim=1)
        return torch.ones_like(colour).lerp(colour, (alpha + 1) / 2)

    def run_decoder(self, decoder: Any, frame: Tensor, in_strips: bool) -> Tensor:
        """Each level but the last ends by doubling the sides, and has a shortcut around all of it."""
        features: Tensor = decoder.mid_block(decoder.conv_in(frame))
        *doubling, last = decoder.up_blocks
        for level in doubling:
            layers = [partial(level, first_chunk=True)]  # or the shortcut would make two frames of one
            margin = 2 * len(level.resnets) + 1
            if level is doubling[-1]:
                layers += [last, decoder.norm_out, decoder.nonlinearity, decoder.conv_out]
                margin += len(last.resnets)
            features = _doubled_in_strips(layers, features, margin) if in_strips else _through(layers, features)
        return features


class _FirstFrameConv(nn.Conv2d):
    """What a causal 3-D convolution comes to on the first frame, where all but its last slice in time meet zeros."""

    def __init__(self, causal: nn.Conv3d) -> None:
        side = causal.kernel_size[-1]
        super().__init__(causal.in_channels, causal.out_channels, side, padding=side // 2, device="meta")
        self.weight = nn.Parameter(causal.weight[:, :, -1].clone(), requires_grad=False)
        self.bias = causal.bias

    def forward(self, frame: Tensor) -> Tensor:
        return super().forward(frame.squeeze(2)).unsqueeze(2)


def _statistics(vae: Any) -> tuple[Tensor, Tensor]:
    """Returns the latents' mean and std, each (channels, 1, 1)."""
    mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)[:, :, None, None]
    return mean, std


def _decode_in_strips(decoder: Any, frame: Tensor) -> Tensor:
    """Returns what the decoder would. Each pixel is normalised by itself, so only the middle attention needs all."""
    features: Tensor = decoder.mid_block(decoder.conv_in(frame))
    for resnet in decoder.up_blocks[0].resnets:
        features = resnet(features)
    for smaller, level in pairwise(decoder.up_blocks):
        layers = [smaller.upsamplers[0], *level.resnets]
        if level is decoder.up_blocks[-1]:
            layers += [decoder.norm_out, decoder.nonlinearity, decoder.conv_out]
        features = _doubled_in_strips(layers, features, margin=len(level.resnets) + 1)
    return features


def _doubled_in_strips(layers: Layers, features: Tensor, margin: int) -> Tensor:
    """Returns the output of layers that double each side, and that see `margin` rows of the input above and below."""
    strips = []
    for top in range(0, features.shape[-2], STRIP_ROWS // 2):
        start = max(0, top - margin)
        strip = _through(layers, features[..., start : top + STRIP_ROWS // 2 + margin, :])
        first_row = 2 * (top - start)
        strips.append(strip[..., first_row : first_row + STRIP_ROWS, :].clone())
    return torch.cat(strips, dim=-2)


def _through(layers: Layers, features: Tensor) -> Tensor:
    for layer in layers:
        features = layer(features)
    return features
