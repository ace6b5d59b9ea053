"""Adds an adapter to a model, or merges it into weights."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from dreamtune.adapters.pack import Pack
from dreamtune.errors import DreamtuneError
from dreamtune.formats.lora.layers import Layer, Lora
from dreamtune.models.model import Model
from dreamtune.models.sources.loading import TEXT_MODEL
from dreamtune.tensors.named import Tensors

KEPT = "kept."  # with a network's name, the entry of a batch that holds its dropout


def apply_lora(model: Model, lora: Lora, strength: float = 1.0, *, trainable: bool = False) -> dict[str, Pack]:
    """Every layer must find its place."""
    packs = {}
    for part in dict.fromkeys(part for part, _ in lora):
        modules = dict(model.network(part).named_modules()) if part in model.source.networks else {}
        weights = {path: module.weight for path, module in modules.items() if hasattr(module, "weight")}
        layers = dict(_placed(part, lora, weights, strength))
        del modules, weights  # or each weight that is joined to its neighbours would be held twice
        packs[part] = Pack(model.network(part), layers, trainable=trainable, offload=model.plan.offload)
        model.before_pass[part] = partial(_cast, packs[part], KEPT + part)
    return packs


def _cast(pack: Pack, name: str, batch: Tensors) -> None:
    pack.cast(batch.get(name))


def merged(part: str, weights: Tensors, lora: Lora, strength: float, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Each sum is rounded once: to `dtype`, or to its weight's."""
    by_module = {name.removesuffix(".weight"): tensor for name, tensor in weights.items()}
    return dict(weights) | {
        f"{path}.weight": layer.applied(by_module[path]).view(by_module[path].shape).to(dtype or by_module[path].dtype)
        for path, layer in _placed(part, lora, by_module, strength)
    }


def _placed(part: str, lora: Lora, weights: Tensors, strength: float) -> Iterator[tuple[str, Layer]]:
    """Each of a network's layers, with the path of the weight that it changes."""
    for (owner, path), layer in lora.items():
        if owner == part:
            found = path if path in weights else TEXT_MODEL + path
            if found not in weights or weights[found].flatten(1).shape != layer.shape:
                raise DreamtuneError(f"The LoRA was made for another model: it does not fit at {part}.{path}.")
            yield found, layer if strength == 1 else layer.at_strength(strength, weights[found].cpu())
