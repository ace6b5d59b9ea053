"""How many bytes a frozen network takes on the device and in system memory, however its linear layers are kept."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from dreamtune.models.footprint import Footprint
from dreamtune.models.frozen_weights import IN_A_BLOCK, LAYERS_IN_RING, arrange, is_quantised, kept_shapes
from dreamtune.models.memory_plan import MODULATION_WINDOW_BYTES, Storage
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.frozen.formats import EXACT, outline
from dreamtune.runtime.frozen.ring import room_for
from dreamtune.runtime.memory import GIB

NARROW_RING_LAYERS = 3  # one in use, one on its way, and the end of the ring that is too short for a third
WIDE_RING_BLOCKS = 2
SPARE_SHARES = {"int8": 0.1, "nf4": 0.4}  # of the layers' bytes, for those that the self-check keeps truer
QUANTISING_BYTES = 9  # for each value of a weight, beside the weight itself: two copies in fp32, and the codes
# Streaming may fill system memory, but for this much: the driver's kernels, a weight that is being read, the text
# encoders' pinned ring, which PyTorch never gives back, and other programs.
HOST_ALLOWANCE = 2.5 * GIB


def pinned_bytes(ring: int) -> int:
    """Returns what the ring's twin takes. PyTorch rounds pinned memory up to a power of two."""
    return 1 << (ring - 1).bit_length() if ring else 0


@dataclass(frozen=True)
class _Layers:
    """The bytes of a network's linear layers in one format."""

    total: int
    largest: int
    narrow_ring: int
    wide_ring: int  # which still holds a recomputed block when its backward pass begins
    unstreamable: int  # of the layers that are too large for the narrow ring


class Weights:
    """Those of one network. Its layers are looked at only when a storage is not plain, as that takes a while."""

    def __init__(self, footprint: Footprint, part: str, runtime: Runtime) -> None:
        self._footprint = footprint
        self._part = part
        self._dtype = runtime.dtype
        self._plain_bytes = runtime.dtype.itemsize * footprint.parameters(part)
        self._known_layers: dict[Storage, _Layers] = {}

    def on_device(self, storage: Storage) -> float:
        if storage.is_plain and not storage.modulation_ahead:
            return self._plain_bytes
        resident = 0 if storage.from_files else self._total(storage) - self.streamed(storage)
        return self._other_bytes + resident + storage.ring

    def streamed(self, storage: Storage) -> float:
        """Returns the bytes that are uploaded for each forward pass."""
        if storage.from_files:
            return self._total(storage)
        return max(0, self._total(storage) - storage.resident) if storage.ring else 0

    def on_host(self, storage: Storage) -> float:
        """Returns the bytes in system memory, without HOST_ALLOWANCE."""
        window_bytes = MODULATION_WINDOW_BYTES if storage.modulation_ahead else 0
        if not storage.ring:
            return window_bytes
        # Whole layers are streamed, so up to one more than must be.
        kept_bytes = 0 if storage.from_files else self.streamed(storage) + self._layers(storage).largest
        return window_bytes + kept_bytes + pinned_bytes(storage.ring)

    def in_passing(self, storage: Storage) -> int:
        """Returns the bytes that the device takes for a moment, as one layer is read, and perhaps quantised."""
        if storage.quantize != "none":
            return self._largest_quantised * (self._dtype.itemsize + QUANTISING_BYTES)
        if storage.modulation_ahead or storage.from_files:
            return self._layers(Storage()).largest
        return 0

    def product_bytes(self, storage: Storage, images: int) -> int:
        """Returns what one quantised layer's product takes for a moment, beyond its inputs and outputs."""
        if storage.quantize == "none":
            return 0
        unpacked_values = self._largest_quantised
        if storage.quantize == "nf4" and not (storage.spare or storage.exceptions):
            return self._dtype.itemsize * unpacked_values
        # Rotated and rounded copies of the inputs, and the outputs' sums in int32.
        return self._dtype.itemsize * (unpacked_values + 2 * images * self._footprint.widest_product)

    def checking_bytes(self, storage: Storage) -> int:
        """Returns what one layer takes for a moment in the self-check, which holds it unquantised too."""
        unquantised_bytes = self._dtype.itemsize * self._largest_quantised
        return max(self.in_passing(storage), unquantised_bytes + self.product_bytes(storage, 1))

    def uploads_twice(self, storage: Storage) -> bool:
        """Returns whether a recomputed block has left the ring by the time of its backward pass."""
        return storage.ring < self._layers(storage).wide_ring

    def with_spare(self, storage: Storage) -> Storage:
        """Returns the quantised storage with room for the exceptions that the self-check will find."""
        return replace(storage, spare=int(SPARE_SHARES[storage.quantize] * self._layers(storage).total))

    def streaming(self, storage: Storage, device: float, host: float) -> Iterator[Storage]:
        """Yields the storage with each ring, and with as much resident as fits in `device` bytes.

        If that would leave more than `host` bytes in system memory, or if no more can be streamed, it takes more.
        """
        total = self._total(storage)
        layers = self._layers(storage)
        for ring in sorted({layers.narrow_ring, layers.wide_ring}):
            streamed = replace(storage, resident=0, ring=ring)
            room = device - self._other_bytes - ring
            resident = max(room - 1, layers.unstreamable, self.on_host(streamed) - host + 1)
            if resident + ring < total:
                yield replace(streamed, resident=math.floor(resident))

    @cached_property
    def _largest_quantised(self) -> int:
        """The number of values in the largest weight that --quantize applies to."""
        return max((shape.numel() for path, shape in self._shapes.items() if is_quantised(path, shape)), default=0)

    @cached_property
    def _shapes(self) -> dict[str, torch.Size]:
        return self._footprint.linear_shapes(self._part)

    @cached_property
    def _other_bytes(self) -> int:
        """Of the embeddings, convolutions, norms and biases, which always stay on the device as they are."""
        return self._plain_bytes - self._dtype.itemsize * sum(shape.numel() for shape in self._shapes.values())

    def _total(self, storage: Storage) -> int:
        return self._layers(storage).total + storage.spare

    def _layers(self, storage: Storage) -> _Layers:
        formats = Storage(storage.quantize, storage.exceptions, modulation_ahead=storage.modulation_ahead)
        if formats not in self._known_layers:
            self._known_layers[formats] = self._count_layers(formats)
        return self._known_layers[formats]

    def _count_layers(self, storage: Storage) -> _Layers:
        shapes = kept_shapes(self._shapes, self._footprint.source.family, storage)
        rooms = {path: placed.room for path, placed in arrange(shapes, self._dtype, storage).items()}
        blocks: Counter[str] = Counter()
        in_blocks = []
        for path, room in rooms.items():
            if found := IN_A_BLOCK.search(path):
                blocks[path[: found.end()]] += room
                in_blocks.append(path)
        widest = max(in_blocks or rooms, key=lambda path: shapes[path].numel())
        unquantised_bytes = room_for(outline(EXACT, shapes[widest], self._dtype))  # the self-check may keep it so
        narrow_ring = max(NARROW_RING_LAYERS * rooms[widest], LAYERS_IN_RING * unquantised_bytes)
        return _Layers(
            total=sum(rooms.values()),
            largest=max(rooms.values(), default=0),
            narrow_ring=narrow_ring,
            wide_ring=max(narrow_ring, WIDE_RING_BLOCKS * max(blocks.values(), default=0)),
            unstreamable=sum(room for room in rooms.values() if LAYERS_IN_RING * room > narrow_ring),
        )
