"""Which class serves which family."""

from dreamtune.families.sd import ROOMY, StableDiffusion
from dreamtune.families.sdxl import StableDiffusionXL
from dreamtune.families.source import Source
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import MemoryPlan

Model = StableDiffusion

FAMILIES: dict[str, type[Model]] = {"sd1": StableDiffusion, "sd2": StableDiffusion, "sdxl": StableDiffusionXL}


def open_model(source: Source, runtime: Runtime, plan: MemoryPlan = ROOMY) -> Model:
    return FAMILIES[source.family](source, runtime, plan)
