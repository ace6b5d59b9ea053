"""A run folder: what is in it, whose it is, and who may write to it."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dreamtune.errors import DreamtuneError
from dreamtune.events import Reporter
from dreamtune.files import check_format, check_writable, read_text, remove_drafts, replacing
from dreamtune.settings import Resolved
from dreamtune.settings.file import read_settings, write_settings

FORMAT = 1
LORA_FILE, MODEL_FOLDER, STATE_FILE = "lora.safetensors", "model", "state.safetensors"
SETTINGS_FILE, IDENTITY_FILE, METRICS_FILE = "settings.toml", "run.json", "metrics.jsonl"
CHECKPOINTS, SAMPLES, LOGS, PUBLISHED_FILE = "checkpoints", "samples", "logs", "published.json"
NESTED = ".dreamtune"  # the run folder inside a replaced tool's output folder
# The identity comes last, so that a move which was cut short is finished by the next attempt.
CONTENTS = (
    LORA_FILE,
    MODEL_FOLDER,
    CHECKPOINTS,
    SAMPLES,
    LOGS,
    PUBLISHED_FILE,
    METRICS_FILE,
    SETTINGS_FILE,
    IDENTITY_FILE,
)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def within(cls, folder: Path) -> "RunFolder | None":
        return next((cls(path) for path in (folder, folder / NESTED) if (path / IDENTITY_FILE).is_file()), None)

    def settings(self) -> Resolved:
        return Resolved.from_mapping(read_settings(self.path / SETTINGS_FILE))

    def identity(self) -> dict[str, Any]:
        """Digests of the data and the base model, and the settings that shape the maths."""
        file = self.path / IDENTITY_FILE
        try:
            stored = dict(json.loads(read_text(file)))
        except (FileNotFoundError, ValueError, TypeError):
            return {}
        check_format(file, stored.pop("format", FORMAT), FORMAT)
        return stored

    def checkpoint(self, step: int) -> Path:
        return self.path / CHECKPOINTS / f"step-{step:06d}"

    def checkpoint_steps(self) -> list[int]:
        names = (state.parent.name for state in self.path.glob(f"{CHECKPOINTS}/step-*/{STATE_FILE}"))
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d{6,})", name)))

    @contextmanager
    def locked(self) -> Iterator[None]:
        check_writable(self.path)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise DreamtuneError(f"Another run is writing to {self.path}. Give this one its own --output.") from error
        with lock:
            remove_drafts(self.path)
            remove_drafts(self.path / SAMPLES)
            yield

    def claim(
        self, settings: Resolved, identity: Mapping[str, Any], reporter: Reporter, may_differ: Collection[str] = ()
    ) -> None:
        """Makes the folder this run's. What an earlier try at the same run left stays; anything else moves aside."""
        stored = self.identity()
        if changed := sorted(
            name for name in {*stored, *identity} - {*may_differ} if stored.get(name) != identity.get(name)
        ):
            if settings.resume and self.checkpoint_steps():
                raise DreamtuneError(f"The run in {self.path} cannot be resumed: it differs in {', '.join(changed)}.")
            if aside := self._move_aside():
                reason = f"another run (it differs in {', '.join(changed)})" if stored else "other files"
                reporter.say(f"The output folder held {reason}. Moved to {aside}.")
        elif (reached := max(self.checkpoint_steps(), default=0)) > settings.steps:
            raise DreamtuneError(
                f"The run in {self.path} is already at step {reached:,}, past the {settings.steps:,} asked for. "
                "Give another --output for a shorter run."
            )
        elif reached and settings.schedule != "constant" and (before := self._planned_steps()) != settings.steps:
            reporter.say(
                f"From here on, the learning rate follows a schedule of {settings.steps:,} steps, not {before:,}."
            )
        with replacing(self.path / IDENTITY_FILE) as draft:
            draft.write_text(json.dumps({"format": FORMAT, **identity}, indent=2) + "\n", encoding="utf-8")
        write_settings(self.path / SETTINGS_FILE, settings)

    def finished(self) -> bool:
        return self._planned_steps() in self.checkpoint_steps()

    def _planned_steps(self) -> int:
        """0 if the settings are not there to say."""
        try:
            return int(read_settings(self.path / SETTINGS_FILE).get("steps", 0))
        except (DreamtuneError, OSError):
            return 0

    def _move_aside(self) -> Path | None:
        present = [self.path / name for name in CONTENTS if (self.path / name).exists()]
        if not present:
            return None
        aside = fresh_aside(self.path)
        for path in present:
            path.rename(aside / path.name)
        return aside


def fresh_aside(folder: Path) -> Path:
    """A new folder for what would otherwise be overwritten."""
    aside = next(path for number in count(1) if not (path := folder / f"previous-{number}").exists())
    aside.mkdir()
    return aside
