"""A method is a choice of the weights that learn, and of the form that the result takes."""

from pathlib import Path

from torch import nn

from dreamtune.adapters.lora import add_lora, lora_layers
from dreamtune.families.registry import Model, open_model
from dreamtune.families.source import Source
from dreamtune.formats.kohya import lora_metadata, write_lora
from dreamtune.formats.pipeline import write_pipeline
from dreamtune.runs import LORA_FILE, MODEL_FOLDER
from dreamtune.runtime.device import Runtime
from dreamtune.settings import Resolved


def open_for_training(source: Source, runtime: Runtime, settings: Resolved) -> Model:
    return open_model(source, runtime, source.trained_parts(settings) if settings.method == "full" else ())


def make_trainable(model: Model, settings: Resolved) -> dict[str, nn.Parameter]:
    """The weights that learn, all fp32, each named by its network and its path there."""
    parts = model.source.trained_parts(settings)
    if settings.rank and settings.alpha:
        add_lora(model, parts, settings.layers, settings.rank, settings.alpha, settings.seed)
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


def export(model: Model, settings: Resolved, step: int, folder: Path) -> Path:
    if settings.method == "full":
        trained = {part: model.network(part) for part in model.source.trained_parts(settings)}
        write_pipeline(folder / MODEL_FOLDER, model.source, trained)
        return folder / MODEL_FOLDER
    write_lora(folder / LORA_FILE, lora_layers(model), lora_metadata(model.source, settings, step))
    return folder / LORA_FILE
