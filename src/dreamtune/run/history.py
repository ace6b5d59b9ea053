"""A run's metrics.jsonl, followed as it grows and thinned for charts."""

import json
import math
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

RECENT_STEPS = 50


class History:
    """The rows that `refresh` has read so far."""

    last: dict[str, Any] | None  # the newest row
    _bytes_read: int
    _last_line: bytes

    def __init__(self, path: Path) -> None:
        self._path = path
        self._forget()

    def refresh(self) -> bool:
        """Reads the whole lines that are new. Returns whether anything changed."""
        try:
            with self._path.open("rb") as file:
                # Resuming cuts the file back, and it may have grown past its old length since.
                file.seek(self._bytes_read - len(self._last_line))
                rewritten = file.read(len(self._last_line)) != self._last_line
                if rewritten:
                    self._forget()
                    file.seek(0)
                lines = [line for line in file.read().splitlines(keepends=True) if line.endswith(b"\n")]
        except FileNotFoundError:
            had_rows = self._bytes_read > 0
            self._forget()
            return had_rows
        except PermissionError:  # Windows, while the file is being replaced
            return False
        for line in lines:
            self._bytes_read += len(line)
            self._last_line = line
            with suppress(ValueError, TypeError, KeyError):  # a power cut can leave a line of anything
                self._add(json.loads(line.decode()))
        return rewritten or bool(lines)

    @property
    def seconds_a_step(self) -> float | None:
        """The median of the newest steps, or None before the first."""
        recent = self._values["seconds"][-RECENT_STEPS:]
        return median(recent) if recent else None

    def curve(self, key: str, most: int = 400) -> list[tuple[int, float]]:
        """At most `most` points: the mean of each stretch of the rows that have the key, at its last step."""
        steps = self._steps[key]
        values = self._values[key]
        points = min(most, len(steps))
        edges = [len(steps) * (point + 1) // points for point in range(points)]
        return [(steps[end - 1], fmean(values[start:end])) for start, end in pairwise([0, *edges])]

    def _add(self, row: dict[str, Any]) -> None:
        step = int(row["step"])
        self.last = row
        for key, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self._steps[key].append(step)
                self._values[key].append(value)

    def _forget(self) -> None:
        self.last = None
        self._bytes_read = 0
        self._last_line = b""
        self._steps: dict[str, list[int]] = defaultdict(list)
        self._values: dict[str, list[float]] = defaultdict(list)
