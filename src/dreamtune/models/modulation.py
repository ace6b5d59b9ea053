"""Modulation computed beforehand, so that up to a third of a transformer's weights need not be kept at all.

The blocks' modulation layers see only the time embedding, and the times of coming passes are known. So the layers are
read from their files once for many passes, and their outputs, side by side, travel in each batch.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from dreamtune.models.family import Family
from dreamtune.models.frozen_weights import linear_shapes
from dreamtune.models.memory_plan import MODULATION_WINDOW_BYTES
from dreamtune.runtime.frozen.formats import EXACT
from dreamtune.runtime.frozen.layer import FrozenLinear
from dreamtune.tensors.named import Tensors

MODULATION = "modulation"  # the entry of a batch, of shape (batch, embeddings of a sample, all the layers' outputs)

# A sample's outputs on the host, for each of its embeddings. Stacked, they are its part of the batch's entry.
Outputs = list[Tensor]


class ComputedAhead(FrozenLinear):
    """Keeps no weight, and returns what `hand_out` gave it for this pass."""

    outputs: Tensor

    def forward(self, inputs: Tensor) -> Tensor:
        """Some layers are given only each sample's first embedding."""
        return self.outputs[: len(inputs)]


def leave_out(network: nn.Module, weights: Tensors, family: Family, like: Tensor) -> None:
    """Replaces the modulation layers of a network that has no weights yet. `like` has its type and device."""
    paths = [path for path in linear_shapes(network) if family.is_modulation(path)]
    if not paths:
        raise ValueError(f"{family.title} has no modulation to compute beforehand.")
    for path in paths:
        read_exact = partial(weights.__getitem__, f"{path}.weight")
        network.set_submodule(path, ComputedAhead(network.get_submodule(path), read_exact, EXACT, None, like))  # type: ignore[arg-type]


def samples_in_window(network: nn.Module) -> int:
    """Returns how many samples to compute at once. An embedding that they all share is kept only once."""
    sample_bytes = sum(layer.out_features * layer.weight.itemsize for layer in _layers(network))
    return max(1, MODULATION_WINDOW_BYTES // sample_bytes)


def compute(network: nn.Module, embeddings: Sequence[Tensor]) -> list[Outputs]:
    """Returns the outputs for each sample's time embeddings (embeddings, width). It reads each weight once."""
    if not embeddings:
        return []
    layers = _layers(network)
    like = layers[0].weight
    distinct, numbers = torch.stack(list(embeddings)).flatten(0, 1).cpu().unique(dim=0, return_inverse=True)
    # One at a time, as the last bits of a product depend on the rows around it, and so on where a run was resumed.
    inputs = [silu(embedding.to(like.device, copy=True)) for embedding in distinct.split(1)]
    widths = [layer.out_features for layer in layers]
    table = torch.empty(len(distinct), sum(widths), dtype=like.dtype)
    for layer, columns in zip(layers, table.split(widths, dim=1), strict=True):
        columns.copy_(_run(layer, inputs))
    return [[table[number] for number in sample] for sample in numbers.view(len(embeddings), -1).tolist()]


def hand_out(network: nn.Module, batch: Tensors) -> None:
    """Gives each layer its outputs for a pass, in the order of its inputs: every sample's first embedding first."""
    layers = _layers(network)
    if not layers:
        return
    if MODULATION not in batch:
        raise ValueError("This model's modulation is computed beforehand, and the batch lacks it.")
    outputs = batch[MODULATION].transpose(0, 1).flatten(0, 1).split([layer.out_features for layer in layers], dim=1)
    for layer, columns in zip(layers, outputs, strict=True):
        layer.outputs = columns


def _layers(network: nn.Module) -> list[ComputedAhead]:
    return [module for module in network.modules() if isinstance(module, ComputedAhead)]


def _run(layer: ComputedAhead, inputs: Sequence[Tensor]) -> Tensor:
    """Returns the layer's outputs (inputs, outputs). Its weight is on the device only within this."""
    weight = layer.exact()
    return torch.cat([linear(each, weight, layer.bias) for each in inputs])
