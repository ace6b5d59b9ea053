"""LoRA through peft: adding it to a model, reading it out, and merging it into weights."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dreamtune.errors import DreamtuneError
from dreamtune.families.loading import TEXT_MODEL
from dreamtune.families.registry import Model
from dreamtune.formats.lora import Lora, LoraLayer
from dreamtune.runtime.libraries import quiet
from dreamtune.runtime.tensors import Tensors
from dreamtune.settings import Layers, Resolved

ADAPTER = "default"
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


def apply_lora(model: Model, lora: Lora, strength: float = 1.0) -> None:
    """Every layer must find its place."""
    for part in dict.fromkeys(part for part, _ in lora):
        modules = dict(model.network(part).named_modules()) if part in model.source.networks else {}
        weights = {path: module.weight for path, module in modules.items() if hasattr(module, "weight")}
        layers = {path: replace(layer, alpha=layer.alpha * strength) for path, layer in _placed(part, lora, weights)}
        _inject(model.network(part), layers)


def merged(part: str, weights: Tensors, lora: Lora, strength: float) -> dict[str, Tensor]:
    result = dict(weights)
    by_module = {name.removesuffix(".weight"): tensor for name, tensor in weights.items()}
    for path, layer in _placed(part, lora, by_module):
        change = (layer.up.flatten(1).float() @ layer.down.flatten(1).float()).view(by_module[path].shape)
        result[f"{path}.weight"] = (by_module[path].float() + strength * layer.scale * change).to(by_module[path].dtype)
    return result


def lora_of(model: Model) -> Lora:
    return {
        (part, path.removeprefix(TEXT_MODEL)): LoraLayer(down.detach(), up.detach(), layer.lora_alpha[ADAPTER])
        for part, network in model.loaded.items()
        for path, layer, down, up in _adapted(network)
    }


def _placed(part: str, lora: Lora, weights: Tensors) -> Iterator[tuple[str, LoraLayer]]:
    """Each of a network's LoRA layers, with the path of the weight that it changes."""
    for (owner, path), layer in lora.items():
        if owner == part:
            found = path if path in weights else TEXT_MODEL + path
            if found not in weights or weights[found].flatten(1).shape != (len(layer.up), layer.down[0].numel()):
                raise DreamtuneError(f"The LoRA was made for another model: it does not fit at {part}.{path}.")
            yield found, layer


def _inject(network: nn.Module, layers: Mapping[str, LoraLayer]) -> None:
    first = next(iter(layers.values()))
    with quiet(), torch.random.fork_rng(devices=[]):  # peft draws from the caller's generator
        from peft import LoraConfig, inject_adapter_in_model

        config = LoraConfig(
            r=first.rank,
            lora_alpha=first.alpha,
            target_modules=list(layers),
            rank_pattern={path: layer.rank for path, layer in layers.items() if layer.rank != first.rank},
            alpha_pattern={path: layer.alpha for path, layer in layers.items() if layer.alpha != first.alpha},
        )
        inject_adapter_in_model(config, network, ADAPTER)
    for path, module, down, up in _adapted(network):
        for matrix, values in ((down, layers[path].down), (up, layers[path].up)):
            matrix.data = values.to(matrix.device, torch.float32, copy=True).view(matrix.shape)
        module.cast_input_dtype_enabled = False  # it would widen each input to fp32, for autocast to narrow again


def _adapted(network: Any) -> Iterator[tuple[str, Any, nn.Parameter, nn.Parameter]]:
    for path, module in network.named_modules():
        if hasattr(module, "lora_A"):
            yield path, module, module.lora_A[ADAPTER].weight, module.lora_B[ADAPTER].weight
