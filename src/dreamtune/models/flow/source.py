"""What tells one flow-matching model of a family from another."""

import math

from dreamtune.models.source import Source

TEXT_WIDTH_KEYS = ("joint_attention_dim", "cap_feat_dim", "context_in_dim", "text_embed_dim", "text_hidden_dim")


class FlowSource(Source):
    @property
    def prediction_type(self) -> str:
        return "flow"

    @property
    def native_resolution(self) -> int:
        """The family's, unless the index has another, as the miniature's does."""
        return int(self.index.get("_resolution", self.family.resolution))

    @property
    def text_width(self) -> int | None:
        config = self.config(self.denoiser)
        width = next((config[key] for key in TEXT_WIDTH_KEYS if key in config), None)
        return width and int(width * config.get("num_text_layers", 1))

    @property
    def latent_channels(self) -> int:
        vae = self.config("vae")
        channels: int = vae.get("z_dim") or vae["latent_channels"]
        if self.family.class_name("vae") == "AutoencoderKLFlux2":  # its latents are normalised as patches
            return channels * math.prod(vae["patch_size"])
        return channels
