"""Named tensors, and how they reach a file."""

import errno
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dreamtune.errors import DreamtuneError
from dreamtune.runtime.lazy_tensors import LazyTensors
from dreamtune.runtime.weight_files import WeightFile

Tensors = Mapping[str, Tensor]

CHECKSUM = "dreamtune.checksum"
TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
}


def save_tensors(
    tensors: Tensors, path: Path, metadata: Mapping[str, str] | None = None, *, verify: bool = True
) -> None:
    """Writes safetensors one tensor at a time. The library would first gather a copy of them all in system memory.

    The header also gets their `checksum`.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {}), CHECKSUM: "0" * 8}}
    order, end = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)), 0  # widest first, to stay aligned
    for name in order:
        tensor, start, end = tensors[name], end, end + tensors[name].nbytes
        header[name] = {"dtype": TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}

    def encoded() -> bytes:
        text = json.dumps(header, separators=(",", ":")).encode()
        return (len(text) + -len(text) % 8).to_bytes(8, "little") + text + b" " * (-len(text) % 8)

    total = 0
    with path.open("wb") as file:
        file.write(encoded())
        for name in order:
            file.write(content := _bytes(tensors[name]))
            total += _crc(name, content)
        header["__metadata__"][CHECKSUM] = f"{total % 2**32:08x}"
        file.seek(0)
        file.write(encoded())
    if verify:
        _read_back(path, header["__metadata__"][CHECKSUM])


def save_pickle(content: list[Tensor] | dict[str, Any], path: Path) -> None:
    """For the formats that other programs fixed as pickles. It holds only tensors and plain values."""
    # A view would take the whole of its storage along.
    compact = tree_map_only(Tensor, lambda t: t.detach().cpu().clone(memory_format=torch.contiguous_format), content)
    with path.open("wb") as file:
        try:
            torch.save(compact, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch trips over the failed write as it closes the archive
                raise error.__context__ from None
            raise OSError(errno.EIO, "Not written whole; the disk may be full", str(path)) from error
    listed = isinstance(compact, list)
    _read_back(
        path, checksum({str(i): t for i, t in enumerate(compact)} if listed else compact.get("state_dict", compact))
    )


def checksum(tensors: Tensors) -> str:
    return f"{sum(_crc(name, _bytes(tensor)) for name, tensor in tensors.items()) % 2**32:08x}"


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().cpu().view(-1).view(torch.uint8).numpy().data


def _crc(name: str, content: memoryview) -> int:
    return zlib.crc32(content, zlib.crc32(name.encode()))


def _read_back(path: Path, expected: str) -> None:
    try:
        same = checksum(WeightFile(path).tensors()) == expected
    except DreamtuneError:
        same = False
    if not same:
        reason = "It reads back differently from what was written; the drive may be failing"
        raise OSError(errno.EIO, reason, str(path))


def stack(rows: list[Tensors]) -> dict[str, Tensor]:
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def unstack(batch: Tensors) -> list[dict[str, Tensor]]:
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def under(prefix: str, tensors: Tensors) -> Tensors:
    """Those whose names begin with the prefix, without it. None of them is read yet."""
    names = [name.removeprefix(prefix) for name in tensors if name.startswith(prefix)]
    return LazyTensors(names, lambda name: tensors[prefix + name])


def prefixed(prefix: str, tensors: Tensors) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


@torch.no_grad()
def overwrite(targets: Tensors, sources: Tensors) -> None:
    """In place, because optimizers and captured graphs hold on to the targets' addresses."""
    for name, target in targets.items():
        target.copy_(sources[name])


def as_pixels(image: Image.Image) -> Tensor:
    """An RGB image as a VAE takes it: a batch of one, from -1 to 1."""
    return torch.from_numpy(np.asarray(image, dtype=np.float32) / 127.5 - 1)[None].permute(0, 3, 1, 2)
