"""A run's metrics.jsonl, followed as it grows and thinned for drawing."""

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
    """Empty until `refresh` is called."""

    last: dict[str, Any] | None  # the newest row
    _read: int  # bytes
    _last_line: bytes

    def __init__(self, path: Path) -> None:
        self._path = path
        self._forget()

    def refresh(self) -> bool:
        """Reads the whole lines that are new. Returns whether anything changed."""
        try:
            with self._path.open("rb") as file:
                # Resuming cuts the file back, and it may have grown past its old length since.
                file.seek(self._read - len(self._last_line))
                if rewritten := file.read(len(self._last_line)) != self._last_line:
                    self._forget()
                    file.seek(0)
                lines = [line for line in file.read().splitlines(keepends=True) if line.endswith(b"\n")]
        except FileNotFoundError:
            rewritten, lines = self._read > 0, []
            self._forget()
        except PermissionError:  # Windows, while the file is being replaced
            return False
        for line in lines:
            self._read, self._last_line = self._read + len(line), line
            with suppress(ValueError, TypeError, KeyError):  # a power cut can leave a line of anything
                self._add(json.loads(line.decode()))
        return rewritten or bool(lines)

    @property
    def seconds_a_step(self) -> float | None:
        recent = self._values["seconds"][-RECENT_STEPS:]
        return median(recent) if recent else None

    def curve(self, key: str, most: int = 400) -> list[tuple[int, float]]:
        """At most `most` points: the mean of each stretch of the rows that have the key, at its last step."""
        steps, values = self._steps[key], self._values[key]
        points = min(most, len(steps))
        edges = [len(steps) * (point + 1) // points for point in range(points)]
        return [(steps[end - 1], fmean(values[start:end])) for start, end in pairwise([0, *edges])]

    def _add(self, row: dict[str, Any]) -> None:
        step, self.last = int(row["step"]), row
        for key, value in row.items():
            if isinstance(value, int | float) and math.isfinite(value):
                self._steps[key].append(step)
                self._values[key].append(value)

    def _forget(self) -> None:
        self.last = None
        self._read, self._last_line = 0, b""
        self._steps: dict[str, list[int]] = defaultdict(list)
        self._values: dict[str, list[float]] = defaultdict(list)
