"""Named tensors, and how they reach a file."""

import errno
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dreamtune.errors import DreamtuneError
from dreamtune.runtime.weight_files import WeightFile

Tensors = Mapping[str, Tensor]


def save_tensors(
    tensors: Tensors, path: Path, metadata: Mapping[str, str] | None = None, *, verify: bool = True
) -> None:
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors makes its files private, so a ComfyUI service could not read them
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(plain, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        raise OSError(errno.EIO, f"{error}; the disk may be full", path.name) from error
    path.chmod(usual_mode)
    if verify:
        _read_back(path, plain)


def save_pickle(content: list[Tensor] | dict[str, Any], path: Path) -> None:
    """For the formats that other programs fixed as pickles. It holds only tensors and plain values."""
    # A view would take the whole of its storage along.
    compact = tree_map_only(Tensor, lambda t: t.detach().cpu().clone(memory_format=torch.contiguous_format), content)
    with path.open("wb") as file:
        try:
            torch.save(compact, file)
        except RuntimeError as error:
            raise OSError(errno.EIO, "Not written whole; the disk may be full", path.name) from error
    listed = isinstance(compact, list)
    _read_back(path, {str(i): t for i, t in enumerate(compact)} if listed else compact.get("state_dict", compact))


def checksum(tensors: Tensors) -> str:
    value = 0
    for name in sorted(tensors):
        content = tensors[name].detach().cpu().reshape(-1).contiguous().view(torch.uint8)
        value = zlib.crc32(content.numpy().data, zlib.crc32(name.encode(), value))
    return f"{value:08x}"


def _read_back(path: Path, tensors: Tensors) -> None:
    try:
        same = checksum(WeightFile(path).tensors()) == checksum(tensors)
    except DreamtuneError:
        same = False
    if not same:
        raise OSError(errno.EIO, "It reads back differently from what was written; the drive may be failing", path.name)


def stack(rows: list[Tensors]) -> dict[str, Tensor]:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def unstack(batch: Tensors) -> list[dict[str, Tensor]]:
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def under(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def prefixed(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


@torch.no_grad()
def overwrite(targets: Tensors, sources: Tensors) -> None:
    """In place, because optimizers and captured graphs hold on to the targets' addresses."""
    for name, target in targets.items():
        target.copy_(sources[name])
