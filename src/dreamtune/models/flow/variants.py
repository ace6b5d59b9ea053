"""The sources of families whose models must be told apart: the distilled ones, and those made for another job."""

from typing import Any

from dreamtune.errors import DreamtuneError
from dreamtune.models.flow.source import FlowSource

TURBO_SHIFT = 3  # of Z-Image Turbo's scheduler. The base model's is 6, and no other config tells the two apart.
SCHNELL_TOKENS = 256


class ZImageSource(FlowSource):
    @property
    def distilled(self) -> bool:
        return bool(self.index.get("is_distilled", self.scheduler.get("shift") == TURBO_SHIFT))

    def check_as_stored(self) -> None:
        if self.config("transformer").get("siglip_feat_dim"):
            raise DreamtuneError(f"{self.name} is Z-Image Omni, which also reads images. Use z-image or z-image-turbo.")


class Flux3Source(FlowSource):
    def check_as_stored(self) -> None:
        super().check_as_stored()
        # It predicts a jump between two times, and not the velocity that training aims at and the solver follows.
        if self.config("transformer").get("flow_map"):
            advice = "Use --model flux3-klein, the base model. Its LoRAs load on the distilled one in other programs."
            raise DreamtuneError(f"{self.name} is the distilled FLUX.3, which dreamtune cannot train or run. {advice}")


class Flux1Source(FlowSource):
    @property
    def distilled(self) -> bool:
        """Whether it is schnell, which has no input for guidance."""
        return not self.config("transformer").get("guidance_embeds")

    @property
    def max_text_tokens(self) -> int | None:
        return SCHNELL_TOKENS if self.distilled else super().max_text_tokens

    def check_as_stored(self) -> None:
        advice = "Use flux1, or klein-4b to learn an edit."
        if self.config("transformer").get("in_channels", 64) != 4 * self.latent_channels:
            kind = "a FLUX.1 model that also takes an image, as Fill, Canny and Depth do"
            raise DreamtuneError(f"{self.name} is {kind}. {advice}")
        # Kontext has the very layers of dev, so only a name tells them apart.
        if "kontext" in f"{self.index.get('_class_name')} {self.title}".lower():
            raise DreamtuneError(f"{self.name} is by its name FLUX.1 Kontext, which dreamtune cannot use. {advice}")


class StableDiffusion3Source(FlowSource):
    @property
    def distilled(self) -> bool:
        """Whether it is Large Turbo, which has the configs of Large."""
        return bool(self.index.get("is_distilled", "turbo" in self.title.lower()))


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


class QwenImage21Source(FlowSource):
    def check_as_stored(self) -> None:
        super().check_as_stored()
        if self.index.get("sample_sigmas"):
            raise DreamtuneError(
                f"{self.name} is distilled for noise levels of its own, which dreamtune does not follow. "
                "Use --model qwen-image-2.1, the base model."
            )
        if not self.config("transformer").get("causal_condition", True):
            raise DreamtuneError(f"{self.name} is a Qwen-Image 2.1 without causal_condition. Use qwen-image-2.1.")
