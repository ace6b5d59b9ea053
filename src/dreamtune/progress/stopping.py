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
MAX_REQUEST_BYTES = 32  # a file with more in it than `echo` leaves is somebody's notes


def _is_request(file: str) -> bool:
    try:
        return os.path.isfile(file) and os.path.getsize(file) <= MAX_REQUEST_BYTES
    except OSError:
        return False


def _signals_to_handle() -> list[int]:
    if threading.current_thread() is not threading.main_thread():  # only it may handle signals
        return []
    # One that is ignored stays so: nohup is there to outlive the terminal.
    return [number for number in SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]


class Stopped(KeyboardInterrupt):
    """The run ended early because it was asked to. Its message says what was kept."""


class Watch(Reporter):
    """Watches for a request to stop, and passes events on to another reporter.

    A request raises `Stopped` at once, unless `deferring` is set. The trainer sets it when there is work to lose, and
    asks `requested` after each step, so that it can save first.
    """

    def __init__(self, folders: Sequence[Path], reporter: Reporter) -> None:
        self._files = [str(folder / name) for folder in set(folders) for name in NAMES]
        self._reporter = reporter
        self._signalled = False
        self.deferring = False

    def requested(self) -> bool:
        return self._signalled or any(map(_is_request, self._files))

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Within this, signals count as requests. Stop files are removed before and after."""
        earlier_handlers = {number: signal.signal(number, self._handle) for number in _signals_to_handle()}
        self._remove_stop_files()
        try:
            yield
        finally:
            self._remove_stop_files()
            for number, handler in earlier_handlers.items():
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

    def _remove_stop_files(self) -> None:
        for file in filter(_is_request, self._files):
            with suppress(OSError):
                os.remove(file)
