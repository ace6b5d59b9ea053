"""Finds tensors in a file and reads them with plain reads, so that nothing is memory-mapped.

safetensors and torch map a file copy-on-write, for which Windows sets aside its whole size in RAM and page file.
safetensors' `pread` backend is no way out: it maps the whole file too, while it parses the header.
"""

import json
import math
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# safetensors' name of each type: torch's name, and the bytes of one number.
TYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "I64": ("int64", 8),
    "I32": ("int32", 4),
    "I16": ("int16", 2),
    "I8": ("int8", 1),
    "U64": ("uint64", 8),
    "U32": ("uint32", 4),
    "U16": ("uint16", 2),
    "U8": ("uint8", 1),
    "BOOL": ("bool", 1),
}


@dataclass(frozen=True)
class Extent:
    """Where a tensor lies in its file."""

    type_name: str  # as torch has it
    shape: tuple[int, ...]
    start: int  # in bytes
    strides: tuple[int, ...] | None = None  # only a pickle has tensors that are not contiguous

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        dtype: torch.dtype = getattr(torch, self.type_name)
        return dtype

    def read(self, path: Path) -> "Tensor":
        """The tensor, in memory of its own. Raises ValueError if the file has become too short for it."""
        import torch

        if self.strides is None:
            tensor = torch.empty(self.shape, dtype=self.dtype)
        else:
            tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype)
        content = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().data
        with path.open("rb") as file:
            file.seek(self.start)
            if file.readinto(content) != content.nbytes:
                raise ValueError("it ends in the middle of a tensor")
        return tensor


def read_metadata(path: Path) -> dict[str, str]:
    """A safetensors file's metadata. Empty if there is no such file, or it is of another kind or damaged."""
    try:
        return read_header(path)[1]
    except (OSError, ValueError):
        return {}


def read_header(path: Path) -> tuple[dict[str, Extent], dict[str, str]]:
    """A safetensors file's tensors by name, and its metadata. Raises ValueError unless they fill the file exactly."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise ValueError("it has no safetensors header")
        text = file.read(length)
    extents = {}
    filled = 0
    try:
        header = json.loads(text)
        metadata = {key: str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            type_name, itemsize = TYPES[entry["dtype"]]
            shape = tuple(entry["shape"])
            end = filled + itemsize * math.prod(shape)
            if entry["data_offsets"] != [filled, end] or not all(type(side) is int and side >= 0 for side in shape):
                raise ValueError(f"its header misplaces {name}")
            extents[name] = Extent(type_name, shape, 8 + length + filled)
            filled = end
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"its header is not understood ({error})") from error
    if 8 + length + filled != size:
        raise ValueError(f"it has {size:,} bytes, and its header says {8 + length + filled:,}")
    return dict(sorted(extents.items())), metadata


def pickled_extents(path: Path, placeholders: dict[str, "Tensor"]) -> dict[str, Extent] | None:
    """Where the tensors lie that `torch.load` put on the meta device. None if they cannot be read in place."""
    starts = _record_starts(path)
    extents = {}
    for name, tensor in placeholders.items():
        # torch works this out from how it writes archives, which is wrong for one that was zipped again.
        storage_start = tensor.untyped_storage()._checkpoint_offset
        if storage_start is None or storage_start not in starts:
            return None
        start = storage_start + int(tensor.storage_offset()) * tensor.itemsize
        extents[name] = Extent(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), start, tensor.stride())
    return extents


def _record_starts(path: Path) -> set[int]:
    """The byte at which the content of each uncompressed member of a zip archive begins."""
    local_header = struct.Struct("<26xHH")  # it ends with the lengths of a name and of padding, which follow it
    starts = set()
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset)
                lengths = local_header.unpack(file.read(local_header.size))
                starts.add(file.tell() + sum(lengths))
    return starts
