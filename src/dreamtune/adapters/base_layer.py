"""All that adapters ask of the frozen layer beneath them. Nothing else in this package reads such a layer's weight.

A quantised or offloaded layer holds no plain `weight`, and needs to be known only here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dreamtune.runtime.modules import joined_rows


class WeightSpec(NamedTuple):
    """What a layer's weight is like when the layer computes."""

    shape: torch.Size  # (outputs, inputs), or (outputs, inputs, height, width) for a convolution
    dtype: torch.dtype
    device: torch.device


def has_weight(module: nn.Module) -> bool:
    return getattr(module, "weight", None) is not None  # a norm may have none


def weight_spec(layer: Any) -> WeightSpec:
    weight = layer.weight
    return WeightSpec(weight.shape, weight.dtype, weight.device)


def dense_weight(layer: Any) -> Tensor:
    """The weight as a matrix of shape (outputs, inputs x kernel). It may be a copy, so do not hold on to it."""
    weight: Tensor = layer.weight
    return weight.flatten(1)


def replace_weight(layer: Any, matrix: Tensor) -> None:
    """Gives the layer this weight, which is shaped as `dense_weight` returns it."""
    layer.weight.copy_(matrix.view(layer.weight.shape))


def stand_in_weight(layer: Any) -> Tensor:
    """What a network's own code finds as `weight`. Some read it to learn which type their input must have."""
    weight: Tensor = layer.weight
    return weight


def project(layer: Any, tokens: Tensor) -> Tensor:
    """Applies a linear layer or a 1x1 convolution: (tokens, inputs) to (tokens, outputs)."""
    return functional.linear(tokens, layer.weight.flatten(1), layer.bias)


def joined(layers: Sequence[Any]) -> nn.Module:
    """One linear layer whose outputs are those of all these, side by side. They must have no bias."""
    weight = joined_rows([layer.weight for layer in layers])
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer
