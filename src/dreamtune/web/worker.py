"""The process behind a `Job`: `python -m dreamtune.web.worker FOLDER`."""

import sys
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import dreamtune
from dreamtune.errors import DreamtuneError, first_line
from dreamtune.progress.console import ConsoleReporter
from dreamtune.web.jobs import CALLS, LOG, PLAN, PROGRESS, Job, read_note, write_note

NOTE_EVERY_SECONDS = 0.5


class JobReporter(ConsoleReporter):
    """The console is the job's log. The page is told the plan, and what is being done now."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self._noted = folder, 0.0

    def plan(self, rows: Mapping[str, str]) -> None:
        super().plan(rows)
        self._note("Loading the base model. The first time, that is a long download")
        write_note(self._folder / PLAN, rows)

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        super().progress(task, done, total, detail)
        if done == total:
            self._note("Working")
        elif not done or time.monotonic() - self._noted > NOTE_EVERY_SECONDS:
            self._note(f"{task}: {done:,} of {total:,}")

    def _note(self, activity: str) -> None:
        self._noted = time.monotonic()
        with suppress(OSError):
            write_note(self._folder / PROGRESS, {"activity": activity})


def work(folder: Path) -> str:
    """Returns what went wrong, if anything did."""
    try:
        for options in read_note(folder / CALLS)["calls"]:
            getattr(dreamtune, folder.name)(**options, reporter=JobReporter(folder))
    except KeyboardInterrupt as stop:
        print(stop)
    except DreamtuneError as error:
        return str(error)
    except Exception as error:
        traceback.print_exc()
        return f"Something unforeseen went wrong: {first_line(error)}\nThe details are in {folder / LOG}."
    return ""


if __name__ == "__main__":
    job = Job(Path(sys.argv[1]))
    job.conclude(work(job.folder))
