"""Qwen-Image's VAE with 2-D convolutions, against diffusers' with 3-D ones."""

from copy import deepcopy

import torch
from diffusers import AutoencoderKLQwenImage

from dreamtune.models.flow.qwen_vae import QwenCodec
from tests.helpers import relative_error
from tests.models.flow.stock.parts import qwen_latents, unsettled


@torch.no_grad()
def test_it_encodes_and_decodes_as_diffusers_does_with_channels_last_and_in_strips():
    torch.manual_seed(0)
    stock = unsettled(AutoencoderKLQwenImage(base_dim=4))
    ours = deepcopy(stock)
    codec = QwenCodec()
    codec.streamline(ours)
    ours.to(memory_format=torch.channels_last)
    outputs = []
    ours.decoder.conv_out.register_forward_hook(lambda _, __, output: outputs.append(output[:, :, 0]))
    pixels = torch.rand(2, 3, 200, 16) * 2 - 1

    mean, std = codec.encode(ours, pixels.to(memory_format=torch.channels_last))
    posterior = stock.encode(pixels[:, :, None]).latent_dist
    assert relative_error(mean, qwen_latents(stock, pixels)) < 1e-5
    assert relative_error(std, posterior.std[:, :, 0] / torch.tensor(stock.config.latents_std)[:, None, None]) < 1e-5

    expected = stock.decode(posterior.mean).sample[:, :, 0]
    assert (codec.decode(ours, mean, in_strips=False) - expected).abs().max() < 1e-4
    assert outputs.pop().is_contiguous(memory_format=torch.channels_last)
    assert (codec.decode(ours, mean, in_strips=True) - expected).abs().max() < 1e-4
    assert max(strip.shape[2] for strip in outputs) == 48
