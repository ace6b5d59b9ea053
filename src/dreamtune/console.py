"""Shows a command's events in a terminal, a notebook or a log."""

import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from dreamtune.errors import DreamtuneError
from dreamtune.events import Reporter
from dreamtune.ranks import Place

LOG_EVERY_SECONDS = 15
PAGING_FILE_TOO_SMALL = 1455


class ConsoleReporter(Reporter):
    def __init__(self) -> None:
        # Prompts and paths are plain text: "[red]" and ":dog:" must print as typed.
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._task = ""
        self._began = self._logged = 0.0
        self._done_before = 0

    def plan(self, rows: Mapping[str, str]) -> None:
        for label, text in rows.items():
            self.say(f"{label:>10}  {text}")

    def say(self, message: str) -> None:
        self._console.print(message.encode(self._console.encoding, "backslashreplace").decode(self._console.encoding))

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        now = time.monotonic()
        if task != self._task:
            self._start(task, done, now)
        line = ", ".join(filter(None, [f"{done:,}/{total:,}", detail, self._timing(done, total, now)]))
        if done == total:
            self.close()
            self.say(f"{task}: {line}")
        elif self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, line=line)
        elif now - self._logged >= LOG_EVERY_SECONDS:
            self._logged = now
            self.say(f"{task}: {line}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar, self._task = None, ""

    def _start(self, task: str, done: int, now: float) -> None:
        self.close()
        self._task, self._done_before, self._began, self._logged = task, done, now, now
        if self._console.is_interactive or self._console.is_jupyter:
            columns = TextColumn(task), BarColumn(bar_width=24), TextColumn("{task.fields[line]}")
            self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
            self._bar.add_task(task, line="")
            self._bar.start()

    def _timing(self, done: int, total: int, now: float) -> str:
        elapsed = now - self._began
        if done == total:
            return f"took {timedelta(seconds=round(elapsed))}"
        if done == self._done_before:
            return ""
        return f"{timedelta(seconds=round(elapsed / (done - self._done_before) * (total - done)))} left"


@contextmanager
def reporting(reporter: Reporter | None) -> Iterator[Reporter]:
    """Frames a command: the console unless another reporter is given, and file trouble as a plain message."""
    with closing(reporter or (ConsoleReporter() if Place.launched().leads else Reporter())) as chosen:
        try:
            yield chosen
        except OSError as error:
            if getattr(error, "winerror", None) == PAGING_FILE_TOO_SMALL:
                advice = "Close other programs, or let Windows manage the size of its paging file."
                raise DreamtuneError(f"Windows has run out of memory. {advice}") from error
            raise DreamtuneError(f"{error.filename}: {error.strerror}." if error.filename else str(error)) from error
