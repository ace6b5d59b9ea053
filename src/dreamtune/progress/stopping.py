"""Requests to stop a run: Ctrl-C, SIGTERM, or a file named STOP in its folder (Windows has no SIGTERM)."""

import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from dreamtune.progress.reporter import Reporter

NAMES = ("STOP", "stop", "STOP.txt", "stop.txt")  # Explorer's "New text document" adds the extension
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK", "SIGHUP") if hasattr(signal, name)]


def _is_request(file: str) -> bool:
    """A file with more in it than `echo` leaves is somebody's notes."""
    try:
        return os.path.isfile(file) and os.path.getsize(file) <= 32
    except OSError:
        return False


class Stopped(KeyboardInterrupt):
    """The run ended early because it was asked to. Its message says what was kept."""


class Watch(Reporter):
    """Passes events on. Until `deferring`, there is nothing to save, so a request stops the run at once."""

    def __init__(self, folders: Sequence[Path], reporter: Reporter) -> None:
        self._files = [str(folder / name) for folder in set(folders) for name in NAMES]
        self._reporter, self._signalled, self.deferring = reporter, False, False

    def requested(self) -> bool:
        return self._signalled or any(map(_is_request, self._files))

    @contextmanager
    def listening(self) -> Iterator[None]:
        main = threading.current_thread() is threading.main_thread()  # only it may handle signals
        # One that is ignored stays so: nohup is there to outlive the terminal.
        wanted = [number for number in SIGNALS if main and signal.getsignal(number) not in (signal.SIG_IGN, None)]
        before = {number: signal.signal(number, self._handle) for number in wanted}
        self._clear()
        try:
            yield
        finally:
            self._clear()
            for number, handler in before.items():
                signal.signal(number, handler)

    def plan(self, rows: Mapping[str, str]) -> None:
        self._reporter.plan(rows)

    def say(self, message: str) -> None:
        with suppress(OSError):  # a closed terminal or pipe must not cost the run
            self._reporter.say(message)

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        with suppress(OSError):
            self._reporter.progress(task, done, total, detail)
        if not self.deferring and self.requested():
            raise Stopped("Stopped before training began.")

    def _handle(self, number: int, _: object) -> None:
        if not self.deferring:
            raise Stopped("Stopped before training began.")
        if self._signalled and number == signal.SIGINT:
            raise Stopped("Stopped without saving. The same command continues from the last checkpoint.")
        self._signalled = True

    def _clear(self) -> None:
        for file in filter(_is_request, self._files):
            with suppress(OSError):
                os.remove(file)
