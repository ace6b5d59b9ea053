"""diffusers' layout, in the spellings of its scripts of 2023 and of today."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from dreamtune.formats.lora.layers import Lora, LoraLayer, PlainLora, pair_up
from dreamtune.tensors.named import Tensors

FILE = "pytorch_lora_weights.safetensors"
CONFIG = "lora_adapter_metadata"  # the header entry in which diffusers looks for an alpha
KEY = r"(?P<name>.+?)(\.lora\.|_lora\.|\.lora_linear_layer\.|\.lora_)(?P<role>down|up|A|B|magnitude_vector)(\.weight)?"


def to_tensors(lora: PlainLora) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and the metadata that they need."""
    tensors: dict[str, Tensor] = {}
    config: dict[str, Any] = {}
    for part in dict.fromkeys(part for part, _ in lora):
        layers = {path: layer for (owner, path), layer in lora.items() if owner == part}
        level, infix = ("", "lora") if part == "unet" else ("text_model.", "lora_linear_layer")
        for path, layer in layers.items():
            tensors[f"{part}.{level}{path}.{infix}.down.weight"] = layer.down
            tensors[f"{part}.{level}{path}.{infix}.up.weight"] = layer.up
            if layer.magnitude is not None:
                shape = (-1,) if layer.down.ndim == 2 else (1, -1, 1, 1)
                ending = "" if part == "unet" else ".weight"  # diffusers adds it only for the UNet
                tensors[f"{part}.{level}{path}.lora_magnitude_vector{ending}"] = layer.magnitude.view(shape)
        config |= {f"{part}.{key}": value for key, value in _peft_config(layers).items()}
    return tensors, {CONFIG: json.dumps(config)} if any(layer.scale != 1 for layer in lora.values()) else {}


def from_tensors(tensors: Tensors, metadata: Mapping[str, str]) -> Lora:
    config, lora = json.loads(metadata.get(CONFIG, "{}")), {}
    upright = {key: x.flatten() if "magnitude" in key else x for key, x in tensors.items()}
    for name, layer in pair_up(upright, KEY).items():
        match = re.fullmatch(r"(?:base_model\.model\.)?(?:(unet|text_encoder(?:_2)?)\.)?(?:text_model\.)?(.*)", name)
        part, path = (match[1] or "unet", match[2].replace(".processor", "")) if match else ("unet", name)
        path = re.sub(r"to_out$", "to_out.0", path) if part == "unet" else re.sub(r"to_(\w+)$", r"\1_proj", path)
        patterns = config.get(f"{part}.alpha_pattern") or {}
        special = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
        alpha = next(special, config.get(f"{part}.lora_alpha", layer.alpha))
        lora[part, path] = replace(layer, alpha=alpha * layer.rank**0.5 if config.get(f"{part}.use_rslora") else alpha)
    return lora


def _peft_config(layers: Mapping[str, LoraLayer]) -> dict[str, Any]:
    (rank, alpha), _ = Counter((layer.rank, layer.alpha) for layer in layers.values()).most_common(1)[0]
    return {
        "r": rank,
        "lora_alpha": alpha,
        "use_dora": any(layer.magnitude is not None for layer in layers.values()),
        "target_modules": list(layers),
        "rank_pattern": {path: layer.rank for path, layer in layers.items() if layer.rank != rank},
        "alpha_pattern": {path: layer.alpha for path, layer in layers.items() if layer.alpha != alpha},
    }
