"""A method is a choice of the weights that learn."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from dreamtune.adapters.full import Masters
from dreamtune.adapters.lora import apply_lora, fresh_lora
from dreamtune.events import Reporter
from dreamtune.families.loading import TEXT_MODEL, load_network
from dreamtune.families.registry import Model
from dreamtune.families.source import Source
from dreamtune.formats.lora import Lora, read_lora_file
from dreamtune.runtime.memory import MemoryPlan
from dreamtune.runtime.tensors import Tensors, under
from dreamtune.settings import Resolved, Settings


@dataclass(frozen=True)
class Trainable:
    weights: dict[str, nn.Parameter]  # each named by its network and its path there
    leaves: dict[
        str, Tensor
    ]  # what autograd fills: the weights, their half-precision copies, or buffers that hold them
    refresh: Callable[[], None] = lambda: None  # lets the model see that they have changed
    lora: Lora = field(default_factory=dict)  # views of the same weights

    def lora_with(self, weights: Tensors) -> Lora:
        """The adapter as it would be with these values of `weights`."""
        plain: dict[str, Any] = {name.replace(TEXT_MODEL, ""): weight.detach() for name, weight in weights.items()}
        return {
            place: replace(layer, **dict[str, Any](under(".".join(place) + ".", plain)))
            for place, layer in self.lora.items()
        }


def starting_lora(source: Source, settings: Settings, reporter: Reporter | None = None) -> Lora:
    return {
        place: layer for path in settings.start_from for place, layer in read_lora_file(path, source, reporter).items()
    }


def make_trainable(model: Model, settings: Resolved, plan: MemoryPlan) -> Trainable:
    parts = model.source.trained_parts(settings)

    def used(name: str) -> bool:
        """Weight decay would shrink layers that get no gradient."""
        return not name.replace(TEXT_MODEL, "").startswith(model.unused())

    if settings.rank and settings.alpha:
        given = {place: layer for place, layer in starting_lora(model.source, settings).items() if place[0] in parts}
        packs = apply_lora(model, fresh_lora(model, settings, settings.rank, settings.alpha) | given, trainable=True)
        named = {f"{part}.{name}": weight for part, pack in packs.items() for name, weight in pack.weights.items()}
        lora = {(part, path.removeprefix(TEXT_MODEL)): x for part in packs for path, x in packs[part].layers.items()}
        buffers = {part: pack.buffer for part, pack in packs.items()}
        return Trainable({name: weight for name, weight in named.items() if used(name)}, buffers, lora=lora)
    if plan.sharded:
        from dreamtune.adapters.sharded import own_slice, shard

        sharded = shard(model, parts, used)
        return Trainable({name: own_slice(weight) for name, weight in sharded.items()}, sharded)
    pairs = (pair for part in parts for pair in model.network(part).named_parameters(prefix=part))
    working = {name: weight.requires_grad_() for name, weight in pairs if used(name)}
    if plan.bf16_weights or (model.runtime.precision == "fp32" and not plan.offload):
        return Trainable(working, dict(working))
    exact = (pair for part in parts for pair in load_network(model.source, part, torch.float32).named_parameters(part))
    masters = Masters(working, dict(exact), torch.device("cpu") if plan.offload else model.runtime.device)
    return Trainable(masters.weights, dict(working), masters.refresh)
