"""Which class serves which family."""

from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.models.model import Model
from dreamtune.models.sd.sd import ROOMY, StableDiffusion
from dreamtune.models.sd.sdxl import StableDiffusionXL
from dreamtune.models.source import Source
from dreamtune.runtime.device import Runtime

FAMILIES: dict[str, type[Model]] = {"sd1": StableDiffusion, "sd2": StableDiffusion, "sdxl": StableDiffusionXL}


def open_model(source: Source, runtime: Runtime, plan: MemoryPlan = ROOMY) -> Model:
    return FAMILIES[source.family.name](source, runtime, plan)
