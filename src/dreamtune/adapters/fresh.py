"""Which layers get an adapter, and the values that it starts with."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.families.loading import TEXT_MODEL
from dreamtune.families.registry import Model
from dreamtune.families.source import Source
from dreamtune.formats.lora.layers import KronLayer, Layer, Lora, LoraLayer, Place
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
    layers = chosen_layers(model.source, settings, model.network)
    return {place: _fresh(module.weight, settings, generator) for place, module in layers}


def chosen_layers(source: Source, settings: Resolved, network: Callable[[str], Any]) -> list[tuple[Place, Any]]:
    def candidates(part: str) -> Iterator[tuple[Place, Any]]:
        for path, module in network(part).named_modules():
            if re.search(f"({PATTERNS[settings.layers]})$", path):
                yield (part, path.removeprefix(TEXT_MODEL)), module

    parts = source.trained_parts(settings)
    named = {".".join(place): (place, module) for part in parts for place, module in candidates(part)}
    for pattern in (*settings.only_layers, *settings.skip_layers):
        if not any(re.search(pattern, name) for name in named):
            raise DreamtuneError(
                f"None of the {settings.layers} layers matches {pattern!r}. One is named {min(named)}."
            )
    chosen = [
        found
        for name, found in named.items()
        if any(re.search(pattern, name) for pattern in settings.only_layers or [""])
        and not any(re.search(pattern, name) for pattern in settings.skip_layers)
    ]
    if bare := set(parts) - {place[0] for place, _ in chosen}:
        raise DreamtuneError(f"--only-layers and --skip-layers leave nothing of the {min(bare)} to train.")
    return chosen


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
