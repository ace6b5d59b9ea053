"""LoRA: which layers get one, adding it to a model, and merging it into weights."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dreamtune.adapters.pack import Pack
from dreamtune.errors import DreamtuneError
from dreamtune.families.loading import TEXT_MODEL
from dreamtune.families.registry import Model
from dreamtune.formats.lora import Lora, LoraLayer
from dreamtune.runtime.tensors import Tensors
from dreamtune.settings import Layers, Resolved

ATTENTION = r"attn\d\.(to_[qkv]|to_out\.0)|self_attn\.([qkv]|out)_proj"
GEGLU = r"|ff\.net\.0\.proj"
PATTERNS: dict[Layers, str] = {
    "attention": ATTENTION,
    "attention-geglu": ATTENTION + GEGLU,
    "transformer": ATTENTION + GEGLU + r"|ff\.net\.2|attentions\.\d+\.proj_(in|out)|mlp\.fc\d",
}


def fresh_lora(model: Model, settings: Resolved, rank: int, alpha: float) -> Lora:
    """`up` starts at zero. `down` starts as diffusers or as kohya starts it."""
    generator, lora = torch.Generator().manual_seed(settings.seed), {}
    for part in model.source.trained_parts(settings):
        for path, module in model.network(part).named_modules():
            if re.search(f"({PATTERNS[settings.layers]})$", path):
                outputs, inputs = module.weight.shape[:2]
                if settings.lora_init == "normal":
                    down = torch.randn(rank, inputs, generator=generator) / rank
                else:
                    down = (2 * torch.rand(rank, inputs, generator=generator) - 1) / inputs**0.5
                lora[part, path.removeprefix(TEXT_MODEL)] = LoraLayer(down, torch.zeros(outputs, rank), alpha)
    return lora


def apply_lora(model: Model, lora: Lora, strength: float = 1.0, *, trainable: bool = False) -> dict[str, Pack]:
    """Every layer must find its place."""
    packs = {}
    for part in dict.fromkeys(part for part, _ in lora):
        modules = dict(model.network(part).named_modules()) if part in model.source.networks else {}
        weights = {path: module.weight for path, module in modules.items() if hasattr(module, "weight")}
        layers = {path: replace(layer, alpha=layer.alpha * strength) for path, layer in _placed(part, lora, weights)}
        del modules, weights  # or each weight that is joined to its neighbours would be held twice
        packs[part] = Pack(model.network(part), layers, trainable=trainable)
        model.before_pass[part] = packs[part].cast
    return packs


def merged(part: str, weights: Tensors, lora: Lora, strength: float) -> dict[str, Tensor]:
    result = dict(weights)
    by_module = {name.removesuffix(".weight"): tensor for name, tensor in weights.items()}
    for path, layer in _placed(part, lora, by_module):
        change = (layer.up.flatten(1).float() @ layer.down.flatten(1).float()).view(by_module[path].shape)
        result[f"{path}.weight"] = (by_module[path].float() + strength * layer.scale * change).to(by_module[path].dtype)
    return result


def _placed(part: str, lora: Lora, weights: Tensors) -> Iterator[tuple[str, LoraLayer]]:
    """Each of a network's LoRA layers, with the path of the weight that it changes."""
    for (owner, path), layer in lora.items():
        if owner == part:
            found = path if path in weights else TEXT_MODEL + path
            if found not in weights or weights[found].flatten(1).shape != (len(layer.up), layer.down[0].numel()):
                raise DreamtuneError(f"The LoRA was made for another model: it does not fit at {part}.{path}.")
            yield found, layer
