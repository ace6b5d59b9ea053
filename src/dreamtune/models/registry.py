"""Makes the objects whose classes a family's row names."""

from pkgutil import resolve_name
from typing import Any

from dreamtune.data.images import Size
from dreamtune.models.footprint import Footprint
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.models.model import ROOMY, Model
from dreamtune.models.source import Source
from dreamtune.runtime.device import Runtime


def open_model(source: Source, runtime: Runtime, plan: MemoryPlan = ROOMY) -> Model:
    """Returns the model, with no network loaded yet."""
    model: Model = resolve_name(source.family.model_class)(source, runtime, plan)
    return model


def footprint_class(source: Source) -> type[Footprint]:
    kind: type[Footprint] = resolve_name(source.family.footprint_class)
    return kind


def footprint_of(source: Source, size: Size, all_layers: bool, chunks: int = 1, **more: Any) -> Footprint:
    """Returns the family's footprint. `more` holds any of `Footprint`'s other fields."""
    return footprint_class(source)(source, size, all_layers, chunks, **more)
