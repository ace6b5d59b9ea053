"""LoRA through peft: adding it to a model, and moving it to and from a file's layers."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from dreamtune.errors import DreamtuneError
from dreamtune.families.registry import Model
from dreamtune.formats.kohya import LoraLayer, layer_name
from dreamtune.runtime.libraries import quiet
from dreamtune.settings import Layers

ADAPTER = "default"
ATTENTION = r"attn\d\.(to_[qkv]|to_out\.0)|self_attn\.([qkv]|out)_proj"
PATTERNS: dict[Layers, str] = {
    "attention": ATTENTION,
    "transformer": ATTENTION + r"|ff\.net\.(0\.proj|2)|attentions\.\d+\.proj_(in|out)|mlp\.fc\d",
}


def add_lora(model: Model, parts: tuple[str, ...], layers: Layers, rank: int, alpha: float, seed: int) -> None:
    """`down` starts normal with deviation 1 / rank and `up` at zero, as in diffusers' recipes."""
    generator = torch.Generator().manual_seed(seed)
    for part in parts:
        paths = [path for path, _ in model.network(part).named_modules() if re.search(f"({PATTERNS[layers]})$", path)]
        for layer in _inject(model.network(part), dict.fromkeys(paths, (rank, alpha))).values():
            down, up = _matrices(layer)
            down.data.copy_(torch.randn(down.shape, generator=generator) / rank)
            up.data.zero_()


def apply_lora(model: Model, layers: Mapping[str, LoraLayer], strength: float = 1.0) -> None:
    """Adds a file's layers to the model. Every one of them must find its place."""
    left = dict(layers)
    for part in ("unet", *model.source.text_encoders):
        network = model.network(part)
        names = {path: layer_name(model.source, part, path) for path, _ in network.named_modules()}
        stored = {path: left.pop(name) for path, name in names.items() if name in left}
        sizes = {path: (len(layer.down), layer.alpha * strength) for path, layer in stored.items()}
        for path, layer in _inject(network, sizes).items():
            for matrix, values in zip(_matrices(layer), (stored[path].down, stored[path].up), strict=True):
                if matrix.numel() != values.numel():
                    raise DreamtuneError(f"The LoRA was made for another model: {names[path]} has another width.")
                matrix.data.copy_(values.view(matrix.shape))
    if left:
        raise DreamtuneError(f"The LoRA was made for another model: this one has no layer {next(iter(left))}.")


def lora_layers(model: Model) -> dict[str, LoraLayer]:
    return {
        layer_name(model.source, part, path): LoraLayer(*_matrices(layer), layer.lora_alpha[ADAPTER])
        for part, network in model.loaded.items()
        for path, layer in _adapted(network)
    }


def _inject(network: nn.Module, sizes: Mapping[str, tuple[int, float]]) -> dict[str, Any]:
    """`sizes` gives the rank and alpha at each module path."""
    if not sizes:
        return {}
    rank, alpha = next(iter(sizes.values()))
    with quiet(), torch.random.fork_rng(devices=[]):  # peft draws from the caller's generator
        from peft import LoraConfig, inject_adapter_in_model

        config = LoraConfig(
            r=rank,
            lora_alpha=alpha,
            target_modules=list(sizes),
            rank_pattern={path: size[0] for path, size in sizes.items() if size[0] != rank},
            alpha_pattern={path: size[1] for path, size in sizes.items() if size[1] != alpha},
        )
        inject_adapter_in_model(config, network, ADAPTER)
    adapted = dict(_adapted(network))
    for layer in adapted.values():
        layer.lora_A.float()
        layer.lora_B.float()
        layer.cast_input_dtype_enabled = False  # it would widen each input to fp32, for autocast to narrow again
    return adapted


def _adapted(network: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((path, module) for path, module in network.named_modules() if hasattr(module, "lora_A"))


def _matrices(layer: Any) -> tuple[nn.Parameter, nn.Parameter]:
    return layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
