"""Dropout and a limit on norms, in forms that a captured step can take."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from dreamtune.adapters.lora import KEPT
from dreamtune.adapters.pack import Pack
from dreamtune.formats.lora.layers import Layer, tensors_of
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
    """Shrinks a layer's factors alike, wherever the Frobenius norm of its change has passed the limit."""

    def __init__(self, layers: Iterable[Layer], limit: float) -> None:
        self._limit = limit
        self._alike: dict[tuple[float, object], dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for layer in layers:
            factors = {role: tensor for role, tensor in tensors_of(layer).items() if role != "magnitude"}
            for role, tensor in factors.items():
                self._alike[layer.scale, tuple(x.shape for x in factors.values())][role].append(tensor)

    def __call__(self) -> None:
        for (scale, _), factors in self._alike.items():
            stacked = {role: torch.stack(tensors) for role, tensors in factors.items()}
            shrink = (self._limit / (scale * _norms(**stacked))).clamp(max=1) ** (1 / len(factors))
            for role, tensor in stacked.items():
                torch._foreach_copy_(factors[role], (tensor * shrink.view(-1, *[1] * (tensor.ndim - 1))).unbind())


def _norms(down: Tensor, up: Tensor | None = None, outer: Tensor | None = None) -> Tensor:
    """Of each layer's product, without forming it."""
    down = down.flatten(2)
    squares = down.square() if up is None else (up.flatten(2).mT @ up.flatten(2)) * (down @ down.mT)
    norms = squares.sum(dim=(1, 2)).clamp(min=0).sqrt()
    return norms if outer is None else norms * outer.square().sum(dim=(1, 2)).sqrt()
