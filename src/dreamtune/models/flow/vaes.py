"""How each kind of VAE turns pixels into the normalised latents that a transformer sees, and back."""

from typing import Any, Protocol

from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from dreamtune.models.strips import decode_in_strips


class Codec(Protocol):
    def streamline(self, vae: Any) -> None:
        """Changes a VAE that has just been loaded, so that it computes the same with less work."""
        return  # most have nothing to change

    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean and the std of the latents, each (batch, channels, height, width) in fp32."""

    def decode(self, vae: Any, latents: Tensor, in_strips: bool) -> Tensor:
        """Returns the pixels (batch, 3, height, width) of fp32 latents."""


class ShiftedCodec(Codec):
    """For `AutoencoderKL` with one shift and one scale for all channels."""

    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = posterior(vae, pixels)
        return (mean - vae.config.shift_factor) * vae.config.scaling_factor, std * vae.config.scaling_factor

    def decode(self, vae: Any, latents: Tensor, in_strips: bool) -> Tensor:
        return _pixels(vae, latents / vae.config.scaling_factor + vae.config.shift_factor, in_strips)


class PatchCodec(Codec):
    """For `AutoencoderKLFlux2`, whose latents are joined into patches of 2 x 2, and then pass a batch norm."""

    def encode(self, vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = posterior(vae, pixels)
        shift, scale = self._statistics(vae)
        return (pixel_unshuffle(mean, 2) - shift) / scale, pixel_unshuffle(std, 2) / scale

    def decode(self, vae: Any, latents: Tensor, in_strips: bool) -> Tensor:
        shift, scale = self._statistics(vae)
        return _pixels(vae, pixel_shuffle(latents * scale + shift, 2), in_strips)

    def _statistics(self, vae: Any) -> tuple[Tensor, Tensor]:
        """Returns the batch norm's mean and std, each (channels, 1, 1)."""
        std = (vae.bn.running_var.float() + vae.config.batch_norm_eps).sqrt()
        return vae.bn.running_mean.float()[:, None, None], std[:, None, None]


def posterior(vae: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean and the std of the VAE's own latents, in fp32."""
    distribution = vae.encode(pixels).latent_dist
    return distribution.mean.float(), (distribution.logvar.float() / 2).exp()


def _pixels(vae: Any, latents: Tensor, in_strips: bool) -> Tensor:
    latents = latents.to(vae.dtype)
    pixels: Tensor = decode_in_strips(vae, latents) if in_strips else vae.decode(latents).sample
    return pixels
