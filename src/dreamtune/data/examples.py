"""An image with its captions: as it was found, and once it is known to decode."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from PIL import UnidentifiedImageError

from dreamtune.data.images import Size, decode
from dreamtune.errors import DreamtuneError, counted, first_line, listed
from dreamtune.events import Reporter

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    read: Callable[[], bytes]
    captions: tuple[str, ...] = ()  # with several, training picks one each time


@dataclass(frozen=True, eq=False)
class Example:
    entry: Entry
    digest: str
    size: Size

    def read(self) -> bytes:
        content = self.entry.read()
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise DreamtuneError(f"{self.entry.name} changed while it was being read. Run the command again.")
        return content


def inspect(entries: Sequence[Entry], reporter: Reporter, task: str = "Reading images") -> list[Example]:
    """Decodes everything once, so that all broken files are named together and before a model loads."""
    results = list(reporter.track(task, in_threads(_inspect, entries), len(entries)))
    if broken := [result for result in results if isinstance(result, str)]:
        raise DreamtuneError(f"{counted(len(broken), 'image')} cannot be read:{listed(broken, most=len(broken))}")
    return [result for result in results if isinstance(result, Example)]


def _inspect(entry: Entry) -> Example | str:
    try:
        content = entry.read()
        return Example(entry, hashlib.sha256(content).hexdigest(), decode(content, short_side=1)[1])
    except UnidentifiedImageError:
        return f"{entry.name}: not a picture in any known format"
    except Exception as error:  # each decoder has failures of its own
        return f"{entry.name}: {first_line(error)}"


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` on every core, a bounded way ahead of its consumer. Threads, so nothing is ever pickled."""
    workers = min(os.cpu_count() or 1, 16)
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
