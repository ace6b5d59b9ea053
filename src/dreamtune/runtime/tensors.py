"""Named tensors, and how they reach a file."""

import errno
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._pytree import tree_map_only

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


def save_pickle(content: object, path: Path) -> None:
    """For the formats that other programs fixed as pickles. It holds only tensors and plain values."""
    # A view would take the whole of its storage along.
    compact = tree_map_only(Tensor, lambda t: t.detach().cpu().clone(memory_format=torch.contiguous_format), content)
    with path.open("wb") as file:
        try:
            torch.save(compact, file)
        except RuntimeError as error:
            raise OSError(
                errno.EIO, "Could not write the whole file; the disk may be full", str(path.parent)
            ) from error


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
