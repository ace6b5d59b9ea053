"""An adapter in memory, whichever layout it came in."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.tensors.named import Tensors

# Names the layer of a model that an adapter's layer changes: a network, and diffusers' path of a module in it.
# A text encoder's paths go without "text_model.".
LayerId = tuple[str, str]

SHORTEST_ROW = 1e-6  # DoRA divides by a row's length, and a pruned model has rows of zeros
# A tensor's role is the field of its layer that holds it. Files also have these names for the roles.
ROLES = {"A": "down", "B": "up", "scale": "magnitude", "magnitude_vector": "magnitude"}


@dataclass(frozen=True)
class LoraLayer:
    """Adds alpha / rank x up @ down to a weight. DoRA then gives each output's row the length `magnitude`."""

    down: Tensor  # (rank, inputs), perhaps with a convolution's kernel
    up: Tensor  # (outputs, rank), perhaps with a 1x1 kernel
    alpha: float
    magnitude: Tensor | None = None  # (outputs,)

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weight that it changes, as a matrix: (outputs, inputs x kernel)."""
        return len(self.up), self.down[0].numel()

    def change(self) -> Tensor:
        """The fp32 matrix that is added to the weight."""
        return self.scale * (self.up.flatten(1).float() @ self.down.flatten(1).float())

    def applied(self, weight: Tensor) -> Tensor:
        """The adapted weight, as an fp32 matrix."""
        changed = weight.flatten(1).float() + self.change()
        if self.magnitude is None:
            return changed
        gain: Tensor = self.magnitude / changed.norm(dim=1).clamp(min=SHORTEST_ROW)
        return changed * gain[:, None]

    def at_strength(self, strength: float, weight: Tensor | None = None) -> "LoraLayer":
        """A layer that moves the weight `strength` times as far. Only a DoRA needs the `weight`."""
        if self.magnitude is None or strength == 1:
            return replace(self, alpha=self.alpha * strength)
        if weight is None:
            raise DreamtuneError("A DoRA's strength depends on its base model. Merge it, or leave --strength out.")
        # With W + s (g (W + BA) - W) = g' (W + (s g / g') BA), the result is again a DoRA, of gain g'.
        lora = replace(self, magnitude=None)
        gain = self.magnitude / lora.applied(weight).norm(dim=1).clamp(min=SHORTEST_ROW)
        new_gain = 1 + strength * (gain - 1)
        lora = replace(lora, up=self.up.flatten(1) * (strength * gain / new_gain)[:, None])
        return replace(lora, magnitude=new_gain * lora.applied(weight).norm(dim=1))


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
        """The shape of the weight that it changes, as a matrix: (outputs, inputs x kernel)."""
        inner_outputs = len(self.down if self.up is None else self.up)
        return len(self.outer) * inner_outputs, self.outer.shape[1] * self.down[0].numel()

    def applied(self, weight: Tensor) -> Tensor:
        """The adapted weight, as an fp32 matrix."""
        inner = self.down.flatten(1).float()
        if self.up is not None:
            inner = self.up.float() @ inner
        return weight.flatten(1).float() + self.scale * torch.kron(self.outer.float(), inner.contiguous())

    def at_strength(self, strength: float, weight: Tensor | None = None) -> "KronLayer":
        """A layer that moves the weight `strength` times as far."""
        return replace(self, outer=self.outer * strength)


Layer = LoraLayer | KronLayer
Lora = dict[LayerId, Layer]


def tensors_of(layer: Layer) -> dict[str, Tensor]:
    """The layer's tensors by role."""
    return {role: value for role, value in vars(layer).items() if isinstance(value, Tensor)}


def factors_of(layer: Layer) -> dict[str, Tensor]:
    """The matrices whose product is the layer's change, by role: all its tensors but a DoRA's magnitude."""
    return {role: tensor for role, tensor in tensors_of(layer).items() if role != "magnitude"}


def with_tensors(layer: Layer, tensors: Mapping[str, Any]) -> Layer:
    """A copy of the layer with these tensors in their roles."""
    return replace(layer, **tensors)


def is_dora(layer: Layer) -> bool:
    return isinstance(layer, LoraLayer) and layer.magnitude is not None


def method_of(lora: Lora) -> str:
    """The --method that trains such an adapter."""
    if any(isinstance(layer, KronLayer) for layer in lora.values()):
        return "lokr"
    return "dora" if any(map(is_dora, lora.values())) else "lora"


def commonest_rank_and_alpha(layers: Iterable[Layer]) -> tuple[int, float]:
    return Counter((layer.rank, layer.alpha) for layer in layers).most_common(1)[0][0]


def cast_lora(lora: Lora, dtype: torch.dtype | None) -> Lora:
    """The adapter in another type. A DoRA's magnitudes stay as they are, as rounding them moves the whole weight."""
    return {
        layer_id: with_tensors(layer, {role: tensor.to(dtype) for role, tensor in factors_of(layer).items()})
        for layer_id, layer in lora.items()
    }


def low_rank_layers(lora: Lora, layout: str, methods: tuple[str, ...]) -> dict[LayerId, LoraLayer]:
    """The same layers, for a layout that holds only these methods. Any other method is refused."""
    method = method_of(lora)
    if method not in methods:
        raise DreamtuneError(f"The {layout} layout cannot hold a {method}. Keep kohya's, or merge it into its base.")
    return {layer_id: layer for layer_id, layer in lora.items() if isinstance(layer, LoraLayer)}


def group_into_layers(tensors: Tensors, pattern: str) -> dict[str, Layer]:
    """A file's layers, by the file's names for them. `pattern` finds the groups `name` and `role` in each key.

    A tensor that it does not match is refused, never dropped.
    """
    by_layer: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        match = re.fullmatch(pattern, key)
        if not match:
            raise DreamtuneError(f"it holds {key}, which is no part of a LoRA, a DoRA or a LoKr")
        role = ROLES.get(match["role"], match["role"])
        by_layer.setdefault(match["name"], {})[role] = tensor
    return {name: _layer(name, by_role) for name, by_role in by_layer.items()}


def _layer(name: str, tensors: dict[str, Tensor]) -> Layer:
    roles = tensors.keys() - {"alpha"}
    if roles == {"w1", "w2"}:
        return KronLayer(tensors["w1"], tensors["w2"], None, 1.0)
    if roles == {"w1", "w2_a", "w2_b"}:
        alpha = float(tensors.get("alpha", len(tensors["w2_b"])))
        return KronLayer(tensors["w1"], tensors["w2_b"], tensors["w2_a"], alpha)
    if roles - {"magnitude"} != {"down", "up"}:
        raise DreamtuneError(f"it holds only half of {name}, or an unusual mix: {', '.join(sorted(roles))}")
    alpha = float(tensors.get("alpha", len(tensors["down"])))
    if "magnitude" not in roles:
        return LoraLayer(tensors["down"], tensors["up"], alpha)
    magnitude = tensors["magnitude"]
    if not len(magnitude) == magnitude.numel() == len(tensors["up"]):
        raise DreamtuneError(f"the dora_scale of {name} scales inputs, and dreamtune takes those that scale outputs")
    return LoraLayer(tensors["down"], tensors["up"], alpha, magnitude.flatten())
