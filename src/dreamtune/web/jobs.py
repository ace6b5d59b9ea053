"""A command in a process of its own. All that is known of it lies in a folder, so any later server can take it up."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from dreamtune.files import replacing

CALLS, PROCESS, PLAN, PROGRESS, OUTCOME, LOG = (
    "calls.json",
    "process.json",
    "plan.json",
    "progress.json",
    "outcome.json",
    "log.txt",
)
LOG_TAIL_BYTES = 20_000
VANISHED = "It ended without a word. The computer may have run out of memory, or been turned off."


def read_note(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write_note(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path, durable=False, shared=True) as draft:
        draft.write_text(json.dumps(content, default=str), encoding="utf-8")


def modified(*paths: Path) -> float:
    """When the newest of them was written; 0 if none exists."""
    times = [0.0]
    for path in paths:
        with suppress(OSError):
            times.append(path.stat().st_mtime)
    return max(times)


@dataclass(frozen=True)
class JobState:
    running: bool = False
    activity: str = ""
    error: str = ""


@dataclass(frozen=True)
class Job:
    folder: Path  # its name is the command's

    def start(self, calls: Sequence[Mapping[str, Any]]) -> None:
        """Runs the command once for each set of options."""
        for name in (PROCESS, PLAN, PROGRESS, OUTCOME):
            (self.folder / name).unlink(missing_ok=True)
        write_note(self.folder / CALLS, {"calls": calls})
        with (self.folder / LOG).open("wb") as log:
            # -P: a stray script in the working folder must not stand in for a library.
            child = _detached(
                [sys.executable, "-P", "-u", "-m", "dreamtune.web.worker", str(self.folder)], log.fileno()
            )
        write_note(self.folder / PROCESS, {"pid": child.pid, "created": psutil.Process(child.pid).create_time()})

    def state(self) -> JobState:
        running = self._process() is not None  # asked first, as the outcome is the last thing that it writes
        if outcome := read_note(self.folder / OUTCOME):
            return JobState(error=outcome["error"])
        if running:
            return JobState(True, read_note(self.folder / PROGRESS).get("activity", "Starting"))
        return JobState(error=VANISHED if self.started else "")

    def kill(self) -> None:
        if process := self._process():
            self.conclude()
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()

    def conclude(self, error: str = "") -> None:
        write_note(self.folder / OUTCOME, {"error": error})

    @property
    def started(self) -> float:
        return modified(self.folder / PROCESS)

    @property
    def last_heard(self) -> float:
        return modified(*(self.folder / name for name in (PROCESS, PROGRESS, OUTCOME, LOG)))

    def plan(self) -> dict[str, str]:
        """Empty until the command has passed the checks that come before a model loads."""
        return read_note(self.folder / PLAN)

    def log(self) -> str:
        with suppress(OSError), (self.folder / LOG).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            # Of a progress bar, only what was drawn last.
            lines = file.read().decode(errors="replace").split("\n")
            return "\n".join(line.rstrip().rpartition("\r")[2] for line in lines).rstrip()
        return ""

    def _process(self) -> psutil.Process | None:
        note = read_note(self.folder / PROCESS)
        with suppress(KeyError, psutil.Error):
            process = psutil.Process(note["pid"])
            # Numbers are reused. The time of birth tells, unless the clock has been set since.
            ours = process.create_time() == note["created"] or str(self.folder) in process.cmdline()
            return process if ours and process.status() != psutil.STATUS_ZOMBIE else None
        return None


def _detached(words: list[str], log: int) -> "subprocess.Popen[Any]":
    """Neither Ctrl-C nor the closing of the server's window reaches it."""
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
    start = partial(subprocess.Popen, words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
    if sys.platform == "win32":
        # A hidden console, not none: the python.exe of a virtual environment starts another, which would open one.
        flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
        with suppress(PermissionError):  # some terminals end all that they started, and not all let it leave
            return start(creationflags=flags | subprocess.CREATE_BREAKAWAY_FROM_JOB)
        return start(creationflags=flags)
    return start(start_new_session=True)
