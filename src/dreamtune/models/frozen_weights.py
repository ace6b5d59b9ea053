"""Decides the format and the place of each frozen linear layer of a network, and loads it so."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from dreamtune.data.cache import Cache
from dreamtune.errors import DreamtuneError
from dreamtune.files import digest
from dreamtune.models.family import Family
from dreamtune.models.memory_plan import Storage
from dreamtune.progress.reporter import Reporter
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.frozen.formats import EXACT, FORMATS, Format, Packed, can_quantise, outline
from dreamtune.runtime.frozen.layer import FrozenLinear
from dreamtune.runtime.frozen.ring import Ring, room_for, views_in
from dreamtune.runtime.modules import new_block
from dreamtune.tensors.named import Tensors

CACHE_FOLDER = "quantised-v1"  # raise it when a format would pack the same weight otherwise
CACHE_BYTES = 30e9  # the largest model in int8, and a smaller one
SPARE_DISK_BYTES = 10 * 10**9  # that caching leaves for checkpoints
IN_A_BLOCK = re.compile(r"(blocks|layers|refiner)\.(\w+\.)?\d+\.")  # the layers outside are few, and suffer most
LAYERS_IN_RING = 2  # at least: one in use, and one on its way


@dataclass(frozen=True)
class Placed:
    """How one linear layer's weight is kept."""

    format: Format
    room: int  # in bytes
    streamed: bool


def linear_shapes(network: nn.Module) -> dict[str, torch.Size]:
    """Returns the shape of each linear layer's weight, by its path."""
    return {path: module.weight.shape for path, module in network.named_modules() if type(module) is nn.Linear}


def kept_shapes(shapes: Mapping[str, torch.Size], family: Family, storage: Storage) -> dict[str, torch.Size]:
    """Returns those of a denoiser's linear layers that `arrange` has to place. The others take no memory."""
    if not storage.modulation_ahead:
        return dict(shapes)
    return {path: shape for path, shape in shapes.items() if not family.is_modulation(path)}


def is_quantised(path: str, shape: torch.Size) -> bool:
    """Returns whether --quantize applies to this linear layer."""
    return bool(IN_A_BLOCK.search(path)) and can_quantise(shape)


def arrange(shapes: Mapping[str, torch.Size], dtype: torch.dtype, storage: Storage) -> dict[str, Placed]:
    """Returns how each of these linear layers is kept, by its path.

    The streamed ones are spread evenly over the network, so that their uploads hide behind the others' work too.
    """
    formats = {path: _format_of(path, shape, storage) for path, shape in shapes.items()}
    kept_as = dict.fromkeys(shapes, EXACT) if storage.from_files else formats
    rooms = {path: room_for(outline(kept_as[path], shape, dtype)) for path, shape in shapes.items()}
    may_stream = {path: room for path, room in rooms.items() if LAYERS_IN_RING * room <= storage.ring}
    excess = max(0, sum(rooms.values()) - storage.resident)
    streamable = sum(may_stream.values())
    streamed = set()
    passed = 0
    moved = 0
    for path, room in may_stream.items():
        passed += room
        if moved * streamable < excess * passed:
            streamed.add(path)
            moved += room
    return {path: Placed(formats[path], rooms[path], path in streamed) for path in shapes}


def _format_of(path: str, shape: torch.Size, storage: Storage) -> Format:
    if storage.quantize == "none" or not is_quantised(path, shape):
        return EXACT
    return FORMATS[storage.exceptions.get(path, storage.quantize)]


def freeze(
    network: nn.Module,
    weights: Tensors,
    storage: Storage,
    dtype: torch.dtype,
    runtime: Runtime,
    identify: Callable[[], str],
    reporter: Reporter,
) -> None:
    """Replaces the linear layers of a network that has no weights yet with frozen ones, which have theirs.

    One weight at a time is read. `identify` returns a digest of them all, under which quantised ones are cached.
    """
    shapes = linear_shapes(network)
    placed = arrange(shapes, dtype, storage)
    ring = Ring(storage.ring, runtime) if any(each.streamed for each in placed.values()) else None
    resident = {path: each.room for path, each in placed.items() if not each.streamed}
    places: dict[str, Tensor] = {}
    if runtime.can.weights_in_one_block and not storage.from_files:
        total = sum(resident.values())
        block = new_block(total, torch.uint8, runtime.device)[:total]
        places = dict(zip(resident, block.split(list(resident.values())), strict=True))
    like = torch.empty(0, dtype=dtype, device=runtime.device)
    task = "Loading" if storage.quantize == "none" else f"Loading in {storage.quantize}"

    with Cache(CACHE_BYTES, CACHE_FOLDER) as cache:
        for path, each in reporter.track(task, placed.items(), len(placed)):
            read_exact = partial(weights.__getitem__, f"{path}.weight")
            packed: Packed | None = None
            if not storage.from_files:
                if each.format is EXACT:
                    packed = (read_exact(),)
                else:
                    key = digest(identify(), path, each.format.storage, dtype, runtime.device.type)
                    packed = _quantised(read_exact, each, runtime.device, cache, key)
                if not each.streamed:
                    packed = _on_device(packed, runtime.device, places.get(path))
            linear = network.get_submodule(path)
            layer = FrozenLinear(linear, read_exact, each.format, packed, like, ring if each.streamed else None)  # type: ignore[arg-type]
            network.set_submodule(path, layer)


def _quantised(
    read_exact: Callable[[], Tensor], placed: Placed, device: torch.device, cache: Cache, key: str
) -> Packed:
    """Returns the packed weight on the host, from the cache if it is there."""
    if not cache.claim([key]):
        cached = cache.get(key)
        return tuple(cached[name] for name in sorted(cached))
    packed = tuple(tensor.cpu() for tensor in placed.format.pack(read_exact().to(device)))
    with suppress(DreamtuneError, OSError):  # a full drive only makes the next start slower
        cache.make_room("Quantising", placed.room + SPARE_DISK_BYTES)
        cache.put(key, {str(index): tensor for index, tensor in enumerate(packed)})
    return packed


def _on_device(packed: Packed, device: torch.device, place: Tensor | None) -> Packed:
    if place is None:
        return tuple(tensor.to(device) for tensor in packed)
    return tuple(view.copy_(tensor) for view, tensor in zip(views_in(place, packed), packed, strict=True))
