"""A diffusers pipeline folder."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dreamtune.files import read_text
from dreamtune.hub.repository import INDEX
from dreamtune.models.source import Source
from dreamtune.tensors.named import Tensors, save_tensors

PATH_KEYS = ("_name_or_path", "name_or_path", "special_tokens_map_file")


def write_pipeline(folder: Path, source: Source, weights: Callable[[str], Tensors]) -> None:
    for part in source.networks:
        write_network(folder / part, source, part, weights(part))
    for part in source.tokenizers:
        (folder / part).mkdir()
        for path in source.parts[part].paths():
            (folder / part / path.name).write_bytes(shareable_text(path).encode())
    _write_config(folder / "scheduler" / "scheduler_config.json", source.scheduler)
    _write_config(folder / INDEX, index_without_extras(source))


def write_network(folder: Path, source: Source, part: str, weights: Tensors) -> None:
    """Writes one network's folder: its config and its weights."""
    config = dict(source.config(part))
    class_name = source.family.class_name(part)
    if part in source.text_encoders:
        file = "model.safetensors"
        dtype = str(next(iter(weights.values())).dtype).removeprefix("torch.")
        config.pop("torch_dtype", None)
        config |= {"model_type": "clip_text_model", "architectures": [source.family.class_name(part)], "dtype": dtype}
    else:
        file = "diffusion_pytorch_model.safetensors"
        config["_class_name"] = class_name
    _write_config(folder / "config.json", config)
    save_tensors(weights, folder / file)


def index_without_extras(source: Source) -> dict[str, Any]:
    """The content of model_index.json without a safety checker and its helper, which were never downloaded."""
    index = shareable(source.index)
    for part, value in source.index.items():
        is_component = isinstance(value, list) and any(isinstance(entry, str) for entry in value)  # not layer numbers
        if is_component and part not in (*source.parts, "scheduler"):
            index[part] = [None, None]
    if "safety_checker" in index:
        index["requires_safety_checker"] = False
    return index


def shareable(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config without the paths that the libraries note down as they save."""
    return {key: value for key, value in config.items() if key not in PATH_KEYS}


def shareable_text(path: Path) -> str:
    """The text of a tokenizer's file, without any such paths."""
    text = read_text(path)
    if path.name == "tokenizer_config.json":
        return json.dumps(shareable(json.loads(text)), indent=2)
    return text


def _write_config(path: Path, config: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(shareable(config), indent=2) + "\n", encoding="utf-8")
