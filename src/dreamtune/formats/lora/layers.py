"""An adapter in memory, whichever layout it came in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.tensors.named import Tensors

Place = tuple[str, str]  # a network, and diffusers' path of a module in it (with no "text_model.")

SHORTEST_ROW = 1e-6  # DoRA divides by a row's length, and a pruned model has rows of zeros
ROLES = {"A": "down", "B": "up", "scale": "magnitude", "magnitude_vector": "magnitude"}


@dataclass(frozen=True)
class LoraLayer:
    """Adds alpha / rank x up @ down to a weight. DoRA then gives each output's row the length `magnitude`."""

    down: Tensor
    up: Tensor
    alpha: float
    magnitude: Tensor | None = None

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def shape(self) -> tuple[int, int]:
        """Of the weight that it changes, as a matrix."""
        return len(self.up), self.down[0].numel()

    def change(self) -> Tensor:
        return self.scale * (self.up.flatten(1).float() @ self.down.flatten(1).float())

    def applied(self, weight: Tensor) -> Tensor:
        changed = weight.flatten(1).float() + self.change()
        return (
            changed
            if self.magnitude is None
            else changed * (self.magnitude / changed.norm(dim=1).clamp(min=SHORTEST_ROW))[:, None]
        )

    def at_strength(self, strength: float, weight: Tensor | None = None) -> "LoraLayer":
        """One that moves the weight `strength` times as far."""
        if self.magnitude is None or strength == 1:
            return replace(self, alpha=self.alpha * strength)
        if weight is None:
            raise DreamtuneError("A DoRA's strength depends on its base model. Merge it, or leave --strength out.")
        plain = replace(self, magnitude=None)
        gain = self.magnitude / plain.applied(weight).norm(dim=1).clamp(min=SHORTEST_ROW)
        wanted = 1 + strength * (gain - 1)
        plain = replace(plain, up=self.up.flatten(1) * (strength * gain / wanted)[:, None])
        return replace(plain, magnitude=wanted * plain.applied(weight).norm(dim=1))


@dataclass(frozen=True)
class KronLayer:
    """LoKr: adds scale x kron(outer, up @ down) to a weight. Without `up`, `down` is the whole inner matrix."""

    outer: Tensor
    down: Tensor
    up: Tensor | None
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def scale(self) -> float:
        return 1.0 if self.up is None else self.alpha / self.rank

    @property
    def shape(self) -> tuple[int, int]:
        inner = self.down if self.up is None else self.up
        return len(self.outer) * len(inner), self.outer.shape[1] * self.down[0].numel()

    def applied(self, weight: Tensor) -> Tensor:
        inner = self.down.flatten(1).float() if self.up is None else self.up.float() @ self.down.flatten(1).float()
        return weight.flatten(1).float() + self.scale * torch.kron(self.outer.float(), inner.contiguous())

    def at_strength(self, strength: float, weight: Tensor | None = None) -> "KronLayer":
        return replace(self, outer=self.outer * strength)


Layer = LoraLayer | KronLayer
Lora = dict[Place, Layer]
PlainLora = dict[Place, LoraLayer]


def tensors_of(layer: Layer) -> dict[str, Tensor]:
    return {role: value for role, value in vars(layer).items() if isinstance(value, Tensor)}


def with_tensors(layer: Layer, tensors: Mapping[str, Any]) -> Layer:
    return replace(layer, **tensors)


def method_of(lora: Lora) -> str:
    if any(isinstance(layer, KronLayer) for layer in lora.values()):
        return "lokr"
    return "dora" if any("magnitude" in tensors_of(layer) for layer in lora.values()) else "lora"


def low_rank(lora: Lora, layout: str, methods: tuple[str, ...] = ("lora",)) -> PlainLora:
    if (method := method_of(lora)) not in methods:
        raise DreamtuneError(f"The {layout} layout cannot hold a {method}. Keep kohya's, or merge it into its base.")
    return {place: layer for place, layer in lora.items() if isinstance(layer, LoraLayer)}


def pair_up(tensors: Tensors, pattern: str) -> dict[str, Layer]:
    """`pattern` has the groups name and role. A tensor that it does not match is refused, never dropped."""
    found: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if not (match := re.fullmatch(pattern, key)):
            raise DreamtuneError(f"it holds {key}, which is no part of a LoRA, a DoRA or a LoKr")
        found.setdefault(match["name"], {})[ROLES.get(match["role"], match["role"])] = tensor
    return {name: _layer(name, roles) for name, roles in found.items()}


def _layer(name: str, roles: dict[str, Tensor]) -> Layer:
    kinds = {role for role in roles if role != "alpha"}
    if kinds == {"w1", "w2"}:
        return KronLayer(roles["w1"], roles["w2"], None, 1.0)
    if kinds == {"w1", "w2_a", "w2_b"}:
        return KronLayer(roles["w1"], roles["w2_b"], roles["w2_a"], float(roles.get("alpha", len(roles["w2_b"]))))
    if kinds - {"magnitude"} != {"down", "up"}:
        raise DreamtuneError(f"it holds only half of {name}, or an unusual mix: {', '.join(sorted(kinds))}")
    if (magnitude := roles.get("magnitude")) is not None and not len(magnitude) == magnitude.numel() == len(
        roles["up"]
    ):
        raise DreamtuneError(f"the dora_scale of {name} scales inputs, and dreamtune takes those that scale outputs")
    alpha = float(roles.get("alpha", len(roles["down"])))
    return LoraLayer(roles["down"], roles["up"], alpha, None if magnitude is None else magnitude.flatten())


def family_of_lora(lora: Lora) -> str:
    """From the width of the text that it attends to, or from layers that only SDXL has."""
    widths = {layer.shape[1] for (part, path), layer in lora.items() if re.search(r"attn2\.to_k|q_proj", path)}
    if 2048 in widths or any(part == "text_encoder_2" or "transformer_blocks.1." in path for part, path in lora):
        return "sdxl"
    return "sd2" if 1024 in widths else "sd1"
