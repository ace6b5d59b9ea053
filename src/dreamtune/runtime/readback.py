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
    def __init__(self) -> None:
        self._pending: deque[tuple[Tag, Tensor, torch.Event | None]] = deque()

    def put(self, tag: Tag, values: Tensor) -> None:
        queued = abilities(values.device).queued_copies
        copy, copied = values.to("cpu", non_blocking=queued, copy=True), None
        if queued:
            copied = torch.Event(values.device)
            copied.record()
        self._pending.append((tag, copy, copied))

    def take(self, *, everything: bool = False) -> Iterator[tuple[Tag, list[float]]]:
        while self._pending and (everything or len(self._pending) > LAG or self._pending[0][2] is None):
            tag, copy, copied = self._pending.popleft()
            if copied is not None:
                copied.synchronize()
            yield tag, copy.tolist()
