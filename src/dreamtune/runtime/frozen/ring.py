"""Streams weights from system memory through a small stretch of the device's, behind the computation.

Python runs ahead of a card. So an upload that is queued on a stream of its own, as Python reaches a layer, takes place
while the card still computes earlier layers. The order of the layers need not be known, and nothing is copied back.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dreamtune.runtime.device import Runtime
from dreamtune.runtime.frozen.formats import Packed
from dreamtune.runtime.modules import ALIGNMENT


def room_for(packed: Packed) -> int:
    """Returns the bytes that `views_in` needs for these tensors."""
    return sum(math.ceil(tensor.nbytes / ALIGNMENT) * ALIGNMENT for tensor in packed)


def views_in(memory: Tensor, packed: Packed) -> Packed:
    """Returns views of flat bytes, end to end, with the shapes and types of these tensors."""
    views = []
    start = 0
    for tensor in packed:
        views.append(memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape))
        start += room_for((tensor,))
    return tuple(views)


@dataclass
class _Upload:
    span: slice  # of the ring's bytes
    packed: Packed  # on the device
    arrived: Any  # an event of the side stream
    used: Any  # an event that follows the last kernel that reads it


class Ring:
    """Each upload takes the bytes after the last one's, and so replaces the oldest.

    Only a twin of the ring is pinned, and uploads pass through that. Windows lets at most half of its RAM be pinned.
    """

    def __init__(self, size: int, runtime: Runtime) -> None:
        self._runtime = runtime
        with torch.inference_mode(False):  # or nothing could be written to them outside that mode
            self._memory = torch.empty(size, dtype=torch.uint8, device=runtime.device)
            self._pinned = torch.empty(size, dtype=torch.uint8, pin_memory=runtime.can.queued_copies)
        self._side_stream = runtime.module.Stream(runtime.device)
        # Queued kernels may still use these bytes, for the tensor that last had them.
        self._side_stream.wait_stream(runtime.module.current_stream(runtime.device))
        self._uploads: dict[Hashable, _Upload] = {}
        self._end = 0

    @contextmanager
    def holding(self, key: Hashable, read: Callable[[], Packed]) -> Iterator[Packed]:
        """Yields the tensors on the device, for the kernels that are queued within this. It must not be nested.

        `read` returns them on the host. It is not called if those of this key are still in the ring.
        """
        if self._runtime.can.graphs and self._runtime.module.is_current_stream_capturing():
            raise RuntimeError("a graph cannot hold streamed weights")  # it would replay whatever lay in the ring
        if key not in self._uploads:
            self._uploads[key] = self._upload(read())
        upload = self._uploads[key]
        stream = self._runtime.module.current_stream(self._runtime.device)
        upload.arrived.wait(stream)  # this also lets the allocator reuse the ring as soon as it is dropped
        try:
            yield upload.packed
        finally:
            upload.used.record(stream)

    def _upload(self, packed: Packed) -> _Upload:
        module = self._runtime.module
        span = self._take(room_for(packed))
        for staged, tensor in zip(views_in(self._pinned[span], packed), packed, strict=True):
            staged.copy_(tensor)
        upload = _Upload(span, views_in(self._memory[span], packed), module.Event(), module.Event())
        with module.stream(self._side_stream):
            self._memory[span].copy_(self._pinned[span], non_blocking=self._runtime.can.queued_copies)
        upload.arrived.record(self._side_stream)
        return upload

    def _take(self, size: int) -> slice:
        """Returns the next bytes, once the host may write their twin. The side stream will wait until they are free."""
        if size > len(self._memory):
            raise ValueError(f"{size:,} bytes cannot pass through a ring of {len(self._memory):,}.")
        start = self._end if self._end + size <= len(self._memory) else 0
        self._end = start + size
        for key, earlier in list(self._uploads.items()):
            if earlier.span.start < self._end and start < earlier.span.stop:
                earlier.arrived.synchronize()
                earlier.used.wait(self._side_stream)
                del self._uploads[key]
        return slice(start, self._end)
