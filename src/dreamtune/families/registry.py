"""Which class serves which family."""

from collections.abc import Collection

from dreamtune.families.sd import StableDiffusion
from dreamtune.families.sdxl import StableDiffusionXL
from dreamtune.families.source import Source
from dreamtune.runtime.device import Runtime

Model = StableDiffusion

FAMILIES: dict[str, type[Model]] = {"sd1": StableDiffusion, "sd2": StableDiffusion, "sdxl": StableDiffusionXL}


def open_model(source: Source, runtime: Runtime, full_precision: Collection[str] = ()) -> Model:
    """`full_precision` names the networks whose own weights will be trained."""
    return FAMILIES[source.family](source, runtime, full_precision)
