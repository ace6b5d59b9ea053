"""Shows a command's events in a terminal, a notebook or a log."""

import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from dreamtune.distributed.rank import Rank
from dreamtune.errors import DreamtuneError, in_plain_words
from dreamtune.progress.reporter import Reporter

LOG_EVERY_SECONDS = 15

# torch, the Hugging Face libraries and the progress bar keep state for the whole process, and a memory plan counts on
# all that is free. So commands in several threads take turns.
_turn = threading.RLock()


class ConsoleReporter(Reporter):
    def __init__(self) -> None:
        # Prompts and paths are plain text: "[red]" and ":dog:" must print as typed.
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._task = ""
        self._began_at = 0.0
        self._logged_at = 0.0
        self._done_at_start = 0  # more than 0 in a resumed run

    def plan(self, rows: Mapping[str, str]) -> None:
        for label, text in rows.items():
            self.say(f"{label:>10}  {text}")

    def say(self, message: str) -> None:
        encoding = self._console.encoding
        printable = message.encode(encoding, "backslashreplace").decode(encoding)
        self._console.print(printable)

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        now = time.monotonic()
        if task != self._task:
            self._start(task, done, now)
        parts = [f"{done:,}/{total:,}", detail, self._timing(done, total, now)]
        line = ", ".join(part for part in parts if part)
        if done == total:
            self.close()
            self.say(f"{task}: {line}")
        elif self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, line=line)
        elif now - self._logged_at >= LOG_EVERY_SECONDS:
            self._logged_at = now
            self.say(f"{task}: {line}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
        self._task = ""

    def _start(self, task: str, done: int, now: float) -> None:
        self.close()
        self._task = task
        self._done_at_start = done
        self._began_at = now
        self._logged_at = now
        if self._console.is_interactive or self._console.is_jupyter:
            columns = [TextColumn(task), BarColumn(bar_width=24), TextColumn("{task.fields[line]}")]
            self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
            self._bar.add_task(task, line="")
            self._bar.start()

    def _timing(self, done: int, total: int, now: float) -> str:
        """Says how long the task took or has left. Empty while there is nothing to go by."""
        elapsed = now - self._began_at
        if done == total:
            return f"took {timedelta(seconds=round(elapsed))}"
        if done == self._done_at_start:
            return ""
        seconds_each = elapsed / (done - self._done_at_start)
        remaining = timedelta(seconds=round(seconds_each * (total - done)))
        return f"{remaining} left"


@contextmanager
def reporting(reporter: Reporter | None, *, computes: bool = True) -> Iterator[Reporter]:
    """Frames a command. Yields the console unless another reporter is given, and puts the system's errors plainly.

    One that `computes` waits for those of other threads, and finds torch as a new process would.
    """
    if reporter is None:
        reporter = ConsoleReporter() if Rank.launched().is_main else Reporter()
    with ExitStack() as stack:
        if computes:
            stack.enter_context(_in_turn(reporter))
            stack.enter_context(_torch_defaults())
        try:
            yield stack.enter_context(closing(reporter))
        except Exception as error:
            if message := in_plain_words(error):
                raise DreamtuneError(message) from error
            raise


@contextmanager
def _in_turn(reporter: Reporter) -> Iterator[None]:
    """Waits until no other thread's command computes, and keeps the others waiting."""
    if not _turn.acquire(blocking=False):
        reporter.say("Waiting for the dreamtune call in another thread to end.")
        while not _turn.acquire(timeout=1):  # on Windows, Ctrl-C cannot break a wait that has no limit
            pass
    try:
        yield
    finally:
        _turn.release()


@contextmanager
def _torch_defaults() -> Iterator[None]:
    """Sets aside the caller's `no_grad`, `inference_mode`, autocast, default device and default dtype."""
    with ExitStack() as stack:
        if "torch" in sys.modules:  # or else the caller has changed nothing, and the import takes seconds
            import torch

            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
            for device_type in {"cpu", accelerator.type}:
                if torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
            if torch.get_default_device().type != "cpu":  # only then, as it slows every operation
                stack.enter_context(torch.device("cpu"))
            if (dtype := torch.get_default_dtype()) != torch.float32:
                stack.callback(torch.set_default_dtype, dtype)
                torch.set_default_dtype(torch.float32)
        yield
