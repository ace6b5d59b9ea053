"""What a command tells whoever is watching."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from dreamtune.errors import first_line

T = TypeVar("T")


class Reporter:
    """Hears everything and shows nothing. Subclass it to follow a run, or pass it as it is for silence."""

    def plan(self, rows: Mapping[str, str]) -> None:
        """What is about to be done, as labelled lines."""

    def say(self, message: str) -> None:
        """Something the user should know."""

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        """Called when a task starts, and then as it advances until `done` equals `total`."""

    def close(self) -> None:
        """The command has ended, perhaps in the middle of a task."""

    def track(self, task: str, items: Iterable[T], total: int) -> Iterator[T]:
        """Yields the items, and reports progress once each has been dealt with."""
        if total:
            self.progress(task, 0, total)
        for done, item in enumerate(items, 1):
            yield item
            self.progress(task, done, total)


@contextmanager
def only_warning(consequence: str, reporter: Reporter) -> Iterator[None]:
    """Turns any error into a message that begins with its consequence."""
    try:
        yield
    except Exception as error:
        reporter.say(f"{consequence}: {first_line(error)}")
