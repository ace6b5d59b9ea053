"""Named tensors, and how they reach a file."""

import errno
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

Tensors = Mapping[str, Tensor]


def save_tensors(tensors: Tensors, path: Path, metadata: Mapping[str, str] | None = None) -> None:
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors makes its files private, so a ComfyUI service could not read them
    try:
        save_file(
            {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()},
            path,
            {"format": "pt", **(metadata or {})},
        )
    except SafetensorError as error:
        raise OSError(errno.EIO, str(error), str(path.parent)) from error
    path.chmod(usual_mode)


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
