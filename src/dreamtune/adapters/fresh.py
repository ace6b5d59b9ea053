"""Which layers get an adapter, and the values that it starts with."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.formats.lora.layers import KronLayer, Layer, LayerId, Lora, LoraLayer
from dreamtune.models.model import Model
from dreamtune.models.source import Source
from dreamtune.models.sources.loading import TEXT_MODEL, skeleton
from dreamtune.settings import Layers, Resolved

TEXT_ATTENTION = r"|self_attn\.([qkv]|out)_proj"
ATTENTION = r"attn\d\.(to_[qkv]|to_out\.0)" + TEXT_ATTENTION
GEGLU = r"|ff\.net\.0\.proj"
TRANSFORMER = ATTENTION + GEGLU + r"|ff\.net\.2|attentions\.\d+\.proj_(in|out)|mlp\.fc\d"
PATTERNS: dict[Layers, str] = {
    "cross-attention": r"attn2\.(to_[qkv]|to_out\.0)" + TEXT_ATTENTION,
    "attention": ATTENTION,
    "attention-geglu": ATTENTION + GEGLU,
    "transformer": TRANSFORMER,
    "all": TRANSFORMER + r"|resnets\.\d+\.(conv\d|conv_shortcut|time_emb_proj)|samplers\.0\.conv",
}


def fresh_lora(model: Model, settings: Resolved) -> Lora:
    """It changes nothing yet."""
    generator = torch.Generator().manual_seed(settings.seed)
    parts = model.source.trained_parts(settings)
    layers = [layer for part in parts for layer in _candidates(part, model.network(part), settings.layers)]
    return {place: _fresh(module.weight, settings, generator) for place, module in layers if _chosen(place, settings)}


def holds(layers: Layers, path: str) -> bool:
    """Whether the layer at this path of a network is in the set."""
    return bool(re.search(f"({PATTERNS[layers]})$", path))


def check_patterns(source: Source, settings: Resolved) -> None:
    """Refuses a pattern that matches nothing, and patterns that leave a trained network no layer."""
    trained = _places(source, source.trained_parts(settings), settings.layers)
    # Skipping the text encoder's layers may be the very reason that it is not trained.
    skippable = trained + _places(source, source.text_encoders, settings.layers)
    for patterns, places in ((settings.only_layers, trained), (settings.skip_layers, skippable)):
        for pattern in patterns:
            if not any(_matches(place, [pattern]) for place in places):
                example = ".".join(min(trained))
                raise DreamtuneError(
                    f"None of the {settings.layers} layers matches {pattern!r}. One is named {example}."
                )
    if bare := bare_parts(source, settings):
        raise DreamtuneError(f"--only-layers and --skip-layers leave nothing of the {min(bare)} to train.")


def bare_parts(source: Source, settings: Resolved) -> set[str]:
    """The trained networks of which --only-layers and --skip-layers leave nothing."""
    parts = source.trained_parts(settings)
    return set(parts) - {place[0] for place in _places(source, parts, settings.layers) if _chosen(place, settings)}


def _places(source: Source, parts: Sequence[str], layers: Layers) -> list[LayerId]:
    """Found without loading a weight."""
    return [place for part in parts for place, _ in _candidates(part, skeleton(part, source.config(part)), layers)]


def _candidates(part: str, network: Any, layers: Layers) -> Iterator[tuple[LayerId, Any]]:
    for path, module in network.named_modules():
        if holds(layers, path):
            yield (part, path.removeprefix(TEXT_MODEL)), module


def _chosen(place: LayerId, settings: Resolved) -> bool:
    return _matches(place, settings.only_layers or [""]) and not _matches(place, settings.skip_layers)


def _matches(place: LayerId, patterns: Sequence[str]) -> bool:
    return any(re.search(pattern, ".".join(place)) for pattern in patterns)


def _fresh(weight: Tensor, settings: Resolved, generator: torch.Generator) -> Layer:
    def uniform(rows: int, columns: int) -> Tensor:
        return (2 * torch.rand(rows, columns, generator=generator) - 1) / math.sqrt(columns)

    rank, alpha = settings.rank or 1, settings.alpha or 1.0
    (outputs, inputs), kernel = weight.shape[:2], math.prod(weight.shape[2:])
    if kernel > 1:
        rank, alpha = (own := settings.conv_rank or rank), settings.conv_alpha or alpha * own / rank
    if settings.method == "lokr":  # as LyCORIS starts it
        (rows, outputs), (columns, inputs) = (_factors(side, settings.lokr_factor) for side in (outputs, inputs))
        if rank >= max(outputs, inputs) / 2:
            return KronLayer(uniform(rows, columns), torch.zeros(outputs, inputs * kernel), None, alpha)
        return KronLayer(uniform(rows, columns), torch.zeros(rank, inputs * kernel), uniform(outputs, rank), alpha)
    if settings.lora_init == "normal":
        down = torch.randn(rank, inputs * kernel, generator=generator) / rank
    else:
        down = uniform(rank, inputs * kernel)
    magnitude = weight.flatten(1).float().norm(dim=1).cpu() if settings.method == "dora" else None
    return LoraLayer(down, torch.zeros(outputs, rank), alpha, magnitude)


def _factors(side: int, most: int | None) -> tuple[int, int]:
    """The outer and the inner side, the smaller first."""
    limit = most if most and side % most == 0 else min(most or side, math.isqrt(side))
    factor = max(number for number in range(1, limit + 1) if side % number == 0)
    return min(factor, side // factor), max(factor, side // factor)
