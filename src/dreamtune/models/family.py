"""The families of models, as data. It needs no torch, so that the page, the report and the docs can read it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    title: str
    denoiser: str  # the part's name in a pipeline folder
    denoiser_title: str
    has_clip_skip: bool = False


SD1 = Family(name="sd1", title="SD 1.x", denoiser="unet", denoiser_title="UNet", has_clip_skip=True)
SD2 = Family(name="sd2", title="SD 2.x", denoiser="unet", denoiser_title="UNet", has_clip_skip=True)
SDXL = Family(name="sdxl", title="SDXL", denoiser="unet", denoiser_title="UNet")

FAMILIES = {family.name: family for family in (SD1, SD2, SDXL)}
