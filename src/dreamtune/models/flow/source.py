"""What tells one flow-matching model of a family from another."""

import math
from typing import Any

from dreamtune.errors import DreamtuneError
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


class QwenImageSource(FlowSource):
    def check_as_stored(self) -> None:
        super().check_as_stored()
        config = self.config("transformer")
        if config.get("use_layer3d_rope") or config.get("use_additional_t_cond"):
            raise DreamtuneError(f"{self.name} makes images in layers, which dreamtune does not train. Use qwen-image.")
        if self.index.get("_class_name") in ("QwenImageEditPipeline", "QwenImageEditInpaintPipeline"):
            raise DreamtuneError(
                f"{self.name} is the first Qwen-Image-Edit, which reads its reference in a way that dreamtune does "
                "not. Use qwen-image-edit, which is 2511, or Qwen/Qwen-Image-Edit-2509."
            )


class Krea2Source(FlowSource):
    @property
    def noise_schedule(self) -> dict[str, Any]:
        """Turbo has the same shift at every size, whatever its scheduler's config says."""
        if self.distilled:
            return super().noise_schedule | {"base_shift": 1.15, "max_shift": 1.15}
        return super().noise_schedule
