"""Dropout and a limit on norms, in forms that a captured step can take."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from dreamtune.adapters.lora import DROPOUT_MASK
from dreamtune.adapters.pack import Pack
from dreamtune.formats.lora.layers import Layer, factors_of
from dreamtune.settings import Resolved

PERIOD = 31  # tokens after which an image's dropout repeats; a prime, so that it does not line up in columns


def dropout_masks(packs: Mapping[str, Pack], settings: Resolved, rng: np.random.Generator) -> dict[str, Tensor]:
    """One sample's mask for each network, of shape (period, sum of its layers' ranks), scaled to keep the mean.

    Like the noise they are made outside the step, so that recomputing or resuming cannot change them.
    """

    def survivors(rate: float, *shape: int) -> np.ndarray:
        return rng.random(shape, dtype=np.float32) >= rate

    period = PERIOD if settings.dropout else 1
    survival = (1 - settings.dropout) * (1 - settings.rank_dropout)  # as in kohya, a dropped module is not made up for
    masks = {}
    for part, pack in packs.items():
        mask = survivors(settings.dropout, period, sum(pack.ranks))
        mask &= survivors(settings.rank_dropout, sum(pack.ranks))
        mask &= survivors(settings.module_dropout, len(pack.ranks)).repeat(pack.ranks)
        masks[DROPOUT_MASK + part] = torch.from_numpy(mask) / survival
    return masks


class NormLimit:
    """Shrinks a layer's factors alike, wherever the Frobenius norm of its change has passed the limit."""

    def __init__(self, layers: Iterable[Layer], limit: float) -> None:
        self._limit = limit
        # Layers of one scale and the same shapes are handled together: their factors, by role.
        self._batches: dict[tuple[float, object], dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for layer in layers:
            factors = factors_of(layer)
            shapes = tuple(tensor.shape for tensor in factors.values())
            for role, tensor in factors.items():
                self._batches[layer.scale, shapes][role].append(tensor)

    def __call__(self) -> None:
        for (scale, _), factors in self._batches.items():
            stacked = {role: torch.stack(tensors) for role, tensors in factors.items()}
            ratios = (self._limit / (scale * _norms(**stacked))).clamp(max=1)
            shares = ratios ** (1 / len(factors))
            for role, tensor in stacked.items():
                shrunk = tensor.flatten(1) * shares[:, None]
                torch._foreach_copy_(factors[role], shrunk.view_as(tensor).unbind())


def _norms(down: Tensor, up: Tensor | None = None, outer: Tensor | None = None) -> Tensor:
    """The norm of each layer's product, of shape (layers,), from its stacked factors. No product is formed."""
    down = down.flatten(2)
    squares = down.square() if up is None else (up.flatten(2).mT @ up.flatten(2)) * (down @ down.mT)
    norms = squares.sum(dim=(1, 2)).clamp(min=0).sqrt()
    return norms if outer is None else norms * outer.square().sum(dim=(1, 2)).sqrt()
