"""The sources of families whose models must be told apart: the distilled ones, and those made for another job."""

from dreamtune.errors import DreamtuneError
from dreamtune.models.flow.source import FlowSource

TURBO_SHIFT = 3  # of Z-Image Turbo's scheduler. The base model's is 6, and no other config tells the two apart.


class ZImageSource(FlowSource):
    @property
    def distilled(self) -> bool:
        return bool(self.index.get("is_distilled", self.scheduler.get("shift") == TURBO_SHIFT))

    def check_as_stored(self) -> None:
        if self.config("transformer").get("siglip_feat_dim"):
            raise DreamtuneError(f"{self.name} is Z-Image Omni, which also reads images. Use z-image or z-image-turbo.")


class Flux3Source(FlowSource):
    def check_as_stored(self) -> None:
        # It predicts a jump between two times, and not the velocity that training aims at and the solver follows.
        if self.config("transformer").get("flow_map"):
            advice = "Use --model flux3-klein, the base model. Its LoRAs load on the distilled one in other programs."
            raise DreamtuneError(f"{self.name} is the distilled FLUX.3, which dreamtune cannot train or run. {advice}")
