"""Qwen-Image's VAE, which is made for videos, run on single frames."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dreamtune.models.flow.vaes import Codec
from dreamtune.models.strips import STRIP_ROWS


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
        pixels: Tensor = _decode_in_strips(vae.decoder, frame) if in_strips else vae.decoder(frame)
        return pixels.squeeze(2).clamp(-1, 1)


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


def _doubled_in_strips(layers: Iterable[nn.Module], features: Tensor, margin: int) -> Tensor:
    """Returns the output of layers that double each side, and that see `margin` rows of the input above and below."""
    level = nn.Sequential(*layers)
    strips = []
    for top in range(0, features.shape[-2], STRIP_ROWS // 2):
        start = max(0, top - margin)
        strip = level(features[..., start : top + STRIP_ROWS // 2 + margin, :])
        first_row = 2 * (top - start)
        strips.append(strip[..., first_row : first_row + STRIP_ROWS, :].clone())
    return torch.cat(strips, dim=-2)
