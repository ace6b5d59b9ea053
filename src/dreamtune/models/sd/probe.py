"""Tells from a UNet's output whether it predicts epsilon or v.

It is shown noise on a blank image (x0 = 0), and its output is compared with that noise:

                                          at the last timestep       at a moderate one
    epsilon                               the noise                  the noise
    v = sqrt(alphas_cumprod) * noise      little or none of it       the noise, scaled
    untrained                             none of it                 none of it
"""

from typing import Any

import torch
from torch import Tensor

from dreamtune.models.source import Source
from dreamtune.models.sources.loading import open_network

MAX_SIDE = 32  # in latents: a fraction of an image's work, and still more than a few at the UNet's lowest level
MIN_PIXELS = 256  # of latents in all, so that chance gives a correlation of about 0.1 at most
# Shares of the noise. Perfect epsilon returns 1 and 1, perfect v 0.07 and 0.8, the miniature 0 and 0.6.
HIGH_SHARE = 0.6
LOW_SHARE = 0.3


def probe(source: Source) -> str | None:
    """Returns the prediction type, or None if the UNet behaves as neither. It needs RAM for one layer at a time."""
    from accelerate import cpu_offload

    unet, weights = open_network(source, "unet", torch.float32)
    cpu_offload(unet, execution_device=torch.device("cpu"), state_dict=weights)
    last, moderate = noise_returned(unet, source)
    if last > HIGH_SHARE:
        return "epsilon"
    if last < LOW_SHARE < moderate:
        return "v_prediction"
    return None


@torch.no_grad()
def noise_returned(unet: Any, source: Source) -> list[float]:
    """Returns the share of its input's noise that the UNet returns, at the last timestep and at a moderate one."""
    from diffusers import DDPMScheduler

    scheduler = DDPMScheduler(**source.noise_schedule)
    length = len(scheduler.alphas_cumprod)
    side = min(source.native_resolution // source.latent_scale, MAX_SIDE)
    count = max(1, MIN_PIXELS // side**2)
    timesteps = torch.tensor([length - 1, length // 4]).repeat_interleave(count)
    shape = (len(timesteps), unet.config.in_channels, side, side)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    noisy = scheduler.add_noise(torch.zeros(shape), noise, timesteps)
    output = unet(noisy, timesteps, **_no_prompt(unet.config, source, len(timesteps))).sample
    # A v model adds its guess at the image's overall colour, which says nothing here.
    output = output - output.mean(dim=(2, 3), keepdim=True)
    output = output.reshape(2, -1)
    noise = noise.reshape(2, -1)
    # Either alone can mislead: a faint copy of the noise correlates fully, and a loud output has a slope by chance.
    slope = (output * noise).sum(dim=1) / noise.square().sum(dim=1)
    return torch.minimum(slope, torch.cosine_similarity(output, noise)).tolist()


def _no_prompt(config: Any, source: Source, batch: int) -> dict[str, Any]:
    """Returns the UNet's conditioning arguments, with zeros for the text, so that no text encoder is loaded."""
    added: dict[str, Tensor] = {}
    if source.family.name == "sdxl":
        side = source.native_resolution
        added["time_ids"] = torch.tensor([[side, side, 0, 0, side, side]] * batch, dtype=torch.float32)
        pooled_width = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        added["text_embeds"] = torch.zeros(batch, pooled_width)
    return {"encoder_hidden_states": torch.zeros(batch, 1, config.cross_attention_dim), "added_cond_kwargs": added}
