"""Dropout and a limit on norms, in forms that a captured step can take."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from dreamtune.adapters.lora import KEPT
from dreamtune.adapters.pack import Pack
from dreamtune.formats.lora.layers import Layer, LoraLayer
from dreamtune.settings import Resolved

PERIOD = 31  # tokens after which an image's dropout repeats; a prime, so that it does not line up in columns


def draw_dropout(packs: Mapping[str, Pack], settings: Resolved, rng: np.random.Generator) -> dict[str, Tensor]:
    """For one image. Drawn outside the step like the noise, so that recomputing or resuming cannot change it."""

    def kept(rate: float, *shape: int) -> np.ndarray:
        return rng.random(shape, dtype=np.float32) >= rate

    factors = {}
    for part, pack in packs.items():
        ranks = [rank for module in pack.ranks for rank in module]
        mask = kept(settings.dropout, PERIOD if settings.dropout else 1, sum(ranks))
        mask &= kept(settings.rank_dropout, sum(ranks)) & kept(settings.module_dropout, len(ranks)).repeat(ranks)
        factors[KEPT + part] = torch.from_numpy(mask) / ((1 - settings.dropout) * (1 - settings.rank_dropout))
    return factors


class NormLimit:
    """Shrinks `up` and `down` alike, wherever the Frobenius norm of a layer's change has passed the limit."""

    def __init__(self, layers: Iterable[Layer], limit: float) -> None:
        self._limit = limit
        self._alike: dict[object, list[LoraLayer]] = defaultdict(list)
        for layer in layers:
            if isinstance(layer, LoraLayer):
                self._alike[layer.down.shape, layer.up.shape, layer.scale].append(layer)

    def __call__(self) -> None:
        for layers in self._alike.values():
            sides = [layer.down for layer in layers], [layer.up for layer in layers]
            stacked = [torch.stack(side) for side in sides]
            down, up = (tensor.flatten(2) for tensor in stacked)
            norms = layers[0].scale * ((up.mT @ up) * (down @ down.mT)).sum(dim=(1, 2)).clamp(min=0).sqrt()
            factors = (self._limit / norms).clamp(max=1).sqrt()
            for side, tensor in zip(sides, stacked, strict=True):
                torch._foreach_copy_(side, (tensor * factors.view(-1, *[1] * (tensor.ndim - 1))).unbind())
