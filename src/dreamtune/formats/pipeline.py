"""A diffusers pipeline folder."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dreamtune.families.sd import load_network
from dreamtune.families.source import INDEX, Source
from dreamtune.files import replacing
from dreamtune.runtime.tensors import save_tensors


def write_pipeline(target: Path, source: Source, trained: Mapping[str, nn.Module]) -> None:
    """The base model with the trained networks in it, all in fp32."""
    copied = (*source.tokenizers, "scheduler")
    with replacing(target) as draft:
        for part in source.networks:
            network = trained[part] if part in trained else load_network(source, part, torch.float32)
            _write_network(draft / part, network, source.config(part))
        for part in copied:
            (draft / part).mkdir()
            for path in source.paths(part):
                shutil.copyfile(path, draft / part / path.name)
        index = source.read_json(INDEX)
        # A safety checker and its helper play no part in training, so they were never downloaded.
        left_out = {part for part, value in index.items() if isinstance(value, list)} - {*source.networks, *copied}
        index |= {part: [None, None] for part in left_out}
        if "safety_checker" in index:
            index["requires_safety_checker"] = False
        _write_config(draft / INDEX, index)


def _write_network(folder: Path, network: nn.Module, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True)
    weights, file = network.state_dict(), "diffusion_pytorch_model.safetensors"
    if folder.name.startswith("text_encoder"):
        # transformers 5 drops this level in memory, but every other reader expects it.
        level = "" if hasattr(network, "text_model") else "text_model."
        weights, file = {level + name: tensor for name, tensor in weights.items()}, "model.safetensors"
        config = config | {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
    save_tensors(weights, folder / file)
    _write_config(folder / "config.json", config)


def _write_config(path: Path, config: dict[str, Any]) -> None:
    shareable = {key: value for key, value in config.items() if key != "_name_or_path"}
    path.write_text(json.dumps(shareable, indent=2) + "\n", encoding="utf-8")
