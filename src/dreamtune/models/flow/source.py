"""What tells one flow-matching model of a family from another."""

import math

from dreamtune.models.source import Source


class FlowSource(Source):
    @property
    def prediction_type(self) -> str:
        return "flow"

    @property
    def native_resolution(self) -> int:
        """The family's, unless the index has another, as the miniature's does."""
        return int(self.index.get("_resolution", self.family.resolution))

    @property
    def latent_channels(self) -> int:
        vae = self.config("vae")
        channels: int = vae.get("z_dim") or vae["latent_channels"]
        if self.family.class_name("vae") == "AutoencoderKLFlux2":  # its latents are normalised as patches
            return channels * math.prod(vae["patch_size"])
        return channels
