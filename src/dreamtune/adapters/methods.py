"""A method is a choice of the weights that learn."""

from torch import nn

from dreamtune.adapters.lora import apply_lora, fresh_lora
from dreamtune.events import Reporter
from dreamtune.families.registry import Model, open_model
from dreamtune.families.source import Source
from dreamtune.formats.lora import Lora, read_lora
from dreamtune.runtime.device import Runtime
from dreamtune.settings import Resolved, Settings


def open_for_training(source: Source, runtime: Runtime, settings: Resolved) -> Model:
    return open_model(source, runtime, source.trained_parts(settings) if settings.method == "full" else ())


def starting_lora(source: Source, settings: Settings, reporter: Reporter | None = None) -> Lora:
    return {place: layer for path in settings.start_from for place, layer in read_lora(path, source, reporter).items()}


def make_trainable(model: Model, settings: Resolved) -> dict[str, nn.Parameter]:
    """The weights that learn, all fp32, each named by its network and its path there."""
    parts = model.source.trained_parts(settings)
    if settings.rank and settings.alpha:
        given = {place: layer for place, layer in starting_lora(model.source, settings).items() if place[0] in parts}
        apply_lora(model, fresh_lora(model, settings, settings.rank, settings.alpha) | given)
    for part in parts:
        if settings.method == "full":
            model.network(part).requires_grad_(True)
        # Weight decay would shrink layers that get no gradient.
        for module in model.unused(part):
            module.requires_grad_(False)
    if settings.gradient_checkpointing:
        model.enable_gradient_checkpointing()
    named = (pair for part in parts for pair in model.network(part).named_parameters(prefix=part))
    return {name: weight for name, weight in named if weight.requires_grad}
