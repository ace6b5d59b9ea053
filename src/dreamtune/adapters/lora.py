"""Adds an adapter to a model, or merges it into weights."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from dreamtune.adapters.base_layer import dense_weight, has_weight, weight_spec
from dreamtune.adapters.pack import Pack
from dreamtune.errors import DreamtuneError
from dreamtune.formats.lora.layers import Layer, Lora, is_dora
from dreamtune.models.model import Model
from dreamtune.models.sources.loading import TEXT_MODEL
from dreamtune.tensors.named import Tensors

DROPOUT_MASK = "dropout_mask."  # with a network's name, the entry of a batch that holds its adapter's dropout


def apply_lora(model: Model, lora: Lora, strength: float = 1.0, *, trainable: bool = False) -> dict[str, Pack]:
    """Attaches the adapter to the model's networks, and returns their packs by name. Every layer must fit."""
    packs = {}
    for part in dict.fromkeys(part for part, _ in lora):
        layers = _layers_for(model, part, lora, strength)
        packs[part] = Pack(
            model.network(part), layers, model.source.family, trainable=trainable, offload=model.plan.offload
        )
        model.before_pass[part] = partial(_cast, packs[part], DROPOUT_MASK + part)
    return packs


def _layers_for(model: Model, part: str, lora: Lora, strength: float) -> dict[str, Layer]:
    """One network's layers at this strength, by their paths in memory."""
    modules = dict(model.network(part).named_modules()) if part in model.source.networks else {}
    shapes = {path: weight_spec(module).shape for path, module in modules.items() if has_weight(module)}
    layers = dict(_located(part, lora, shapes))
    if strength != 1:
        for path, layer in layers.items():
            weight = dense_weight(modules[path]).cpu() if is_dora(layer) else None
            layers[path] = layer.at_strength(strength, weight)
    return layers


def _cast(pack: Pack, mask_name: str, batch: Tensors) -> None:
    pack.cast(batch.get(mask_name))


def merged(part: str, weights: Tensors, lora: Lora, strength: float, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """One network's tensors with the adapter merged in. Each sum is rounded once: to `dtype`, or to its weight's."""
    tensors = dict(weights)
    shapes = {name.removesuffix(".weight"): tensor.shape for name, tensor in tensors.items()}
    for path, layer in _located(part, lora, shapes):
        weight = tensors[f"{path}.weight"]
        adapted = layer.at_strength(strength, weight).applied(weight)
        tensors[f"{path}.weight"] = adapted.view(weight.shape).to(dtype or weight.dtype)
    return tensors


def _located(part: str, lora: Lora, shapes: Mapping[str, torch.Size]) -> Iterator[tuple[str, Layer]]:
    """Each of the adapter's layers for one network, with its path among `shapes`, those of the network's weights."""
    for (owner, path), layer in lora.items():
        if owner != part:
            continue
        full_path = path if path in shapes else TEXT_MODEL + path
        shape = shapes.get(full_path)
        if not shape or (shape[0], math.prod(shape[1:])) != layer.shape:
            raise DreamtuneError(f"The LoRA was made for another model: it does not fit at {part}.{path}.")
        yield full_path, layer
