"""A diffusers pipeline folder."""

import json
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from dreamtune.files import read_text
from dreamtune.hub.repository import INDEX, MODULAR_INDEX
from dreamtune.models.source import Source
from dreamtune.models.sources.parts import FolderPart, Part
from dreamtune.tensors.named import Tensors, save_tensors

PATH_KEYS = ("_name_or_path", "name_or_path", "special_tokens_map_file")
# By family. The files of a processor that was fetched by itself may name only its tokenizer's class.
PROCESSORS = {"qwen_image_edit": "Qwen2VLProcessor", "qwen_image_21": "Qwen3VLProcessor"}


def write_pipeline(
    folder: Path, source: Source, weights: Callable[[str], Tensors], copied_parts: Collection[str] = ()
) -> None:
    for part in source.networks:
        if part in copied_parts and _is_plain(source.parts[part]):
            _copy_network(folder / part, source.parts[part])
        else:
            write_network(folder / part, source, part, weights(part))
    for part in source.tokenizers:
        (folder / part).mkdir()
        for path in source.parts[part].paths():
            (folder / part / path.name).write_bytes(shareable_text(path).encode())
    _write_config(folder / "scheduler" / "scheduler_config.json", source.scheduler)
    _write_config(folder / INDEX, index_without_extras(source))
    if source.family.is_modular:
        _write_config(folder / MODULAR_INDEX, _modular_index(source))


def _modular_index(source: Source) -> dict[str, Any]:
    """The content of modular_model_index.json. It names no repository, so no part can come from the base's."""
    index: dict[str, Any] = {"_blocks_class_name": source.family.blocks_class}
    for part, entry in index_without_extras(source).items():
        if not isinstance(entry, list):
            index[part] = entry
        elif part in (*source.parts, "scheduler"):
            index[part] = [*entry, {"pretrained_model_name_or_path": None, "subfolder": part, "type_hint": entry}]
    return index


def _is_plain(part: Part) -> bool:
    """Whether diffusers would load copies of its files without being told of a variant, and without unpickling."""
    return isinstance(part, FolderPart) and all(file.path.suffixes == [".safetensors"] for file in part.weight_files())


def _copy_network(folder: Path, part: Part) -> None:
    _write_config(folder / "config.json", part.config)
    for path in part.paths():
        if path.name != "config.json":
            shutil.copyfile(path, folder / path.name)


def write_network(folder: Path, source: Source, part: str, weights: Tensors) -> None:
    """Writes one network's folder: its config and its weights."""
    config = dict(source.config(part))
    class_name = source.family.class_name(part)
    if source.family.networks[part].startswith("transformers:"):
        file = "model.safetensors"
        dtype = str(next(iter(weights.values())).dtype).removeprefix("torch.")
        config.pop("torch_dtype", None)
        model_type = resolve_name(source.family.networks[part]).config_class.model_type
        config |= {"model_type": model_type, "architectures": [class_name], "dtype": dtype}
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
    if source.family.name in PROCESSORS:
        index["processor"] = ["transformers", PROCESSORS[source.family.name]]
    if source.distilled:  # some show it only by a name, which the copy will not have
        index["is_distilled"] = True
    return index


def shareable(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config without the paths that the libraries note down as they save."""
    return {
        key: shareable(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in PATH_KEYS
    }


def shareable_text(path: Path) -> str:
    """The text of a tokenizer's file, without any such paths."""
    text = read_text(path)
    if path.name == "tokenizer_config.json":
        return json.dumps(shareable(json.loads(text)), indent=2)
    return text


def _write_config(path: Path, config: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(shareable(config), indent=2) + "\n", encoding="utf-8")
