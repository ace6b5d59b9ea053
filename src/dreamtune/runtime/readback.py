"""Reads small results from the device without making it wait."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor

from dreamtune.runtime.abilities import abilities

Tag = TypeVar("Tag")

LAG = 2  # results left in flight, so that the device always has the next step queued


class Readback(Generic[Tag]):
    """A queue of results on their way to the host, each with a tag of the caller's."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Tag, Tensor, torch.Event | None]] = deque()

    def put(self, tag: Tag, values: Tensor) -> None:
        """Starts copying a one-dimensional tensor to the host."""
        queued = abilities(values.device).queued_copies
        copy = values.to("cpu", non_blocking=queued, copy=True)
        copied = None
        if queued:
            copied = torch.Event(values.device)
            copied.record()
        self._pending.append((tag, copy, copied))

    def take(self, *, everything: bool = False) -> Iterator[tuple[Tag, list[float]]]:
        """Yields the tags and values, oldest first. Unless `everything` is asked for, the newest stay in flight."""
        while self._pending:
            tag, copy, copied = self._pending[0]
            in_flight = copied is not None and len(self._pending) <= LAG
            if in_flight and not everything:
                return
            self._pending.popleft()
            if copied is not None:
                copied.synchronize()
            yield tag, copy.tolist()
