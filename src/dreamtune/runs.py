"""A run folder: what is in it, whose it is, and who may write to it."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dreamtune.errors import DreamtuneError
from dreamtune.events import Reporter
from dreamtune.files import check_format, check_writable, read_json, remove_drafts
from dreamtune.files.records import read_record, write_record
from dreamtune.layout import Files, Format
from dreamtune.settings import Resolved
from dreamtune.settings.file import FORMAT_1_DEFAULTS, SETTINGS_FILE, read_settings, write_settings

FORMAT, SCORES_FORMAT = 2, 1
EMBEDDING_FILE = "embedding.safetensors"
LORA_FILE, MODEL_FOLDER, STATE_FILE = "lora.safetensors", "model", "state.safetensors"
IDENTITY_FILE, METRICS_FILE, FAILURE_FILE, LOCK_FILE = "run.json", "metrics.jsonl", "failure.txt", ".lock"
CHECKPOINTS, SAMPLES, LOGS, PUBLISHED_FILE = "checkpoints", "samples", "logs", "published.json"
EVALUATION, SCORES_FILE, REPORT_FILE, SHEET_FILE = "evaluation", "scores.json", "report.html", "dataset.jpg"
NESTED = ".dreamtune"  # the run folder inside a replaced tool's output folder
# The identity comes last, so that a move which was cut short is finished by the next attempt.
CONTENTS = (
    *(LORA_FILE, EMBEDDING_FILE, MODEL_FOLDER, CHECKPOINTS, SAMPLES, LOGS),
    *(EVALUATION, SCORES_FILE, REPORT_FILE, SHEET_FILE, PUBLISHED_FILE, METRICS_FILE, SETTINGS_FILE, IDENTITY_FILE),
)


def result_files(settings: Resolved) -> Files:
    if settings.method == "full":
        return {MODEL_FOLDER: "pipeline"}
    files: dict[str, Format] = {LORA_FILE: "kohya"} if settings.has_adapter else {}
    return files | {EMBEDDING_FILE: "embedding"} if settings.token else files


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def within(cls, folder: Path) -> "RunFolder | None":
        """The folder itself, or the one run that a replaced tool's output folder holds."""
        for pattern in (IDENTITY_FILE, f"{NESTED}/{IDENTITY_FILE}", f"{NESTED}/*/{IDENTITY_FILE}"):
            if len(found := list(folder.glob(pattern))) == 1:
                return cls(found[0].parent)
        return None

    @property
    def visible_folder(self) -> Path:
        return next((folder.parent for folder in (self.path, self.path.parent) if folder.name == NESTED), self.path)

    def settings(self) -> Resolved:
        return Resolved.from_mapping(read_settings(self.path / SETTINGS_FILE))

    def identity(self) -> dict[str, Any]:
        """Digests of the data and the base model, and the settings that shape the maths."""
        stored = self._stored_identity()
        cut = {"max_tokens": FORMAT_1_DEFAULTS["max_tokens"]} if stored.pop("format", None) == 1 else {}
        return cut | stored

    def earlier_defaults(self) -> dict[str, Any]:
        """Those that have changed since the run began."""
        return FORMAT_1_DEFAULTS if self._stored_identity().get("format") == 1 else {}

    def differences(self, identity: Mapping[str, Any], may_differ: Collection[str]) -> list[str]:
        stored = self.identity()
        return [name for name in sorted({*stored, *identity} - {*may_differ}) if stored.get(name) != identity.get(name)]

    def _stored_identity(self) -> dict[str, Any]:
        stored = read_record(file := self.path / IDENTITY_FILE)
        check_format(file, stored.get("format", FORMAT), FORMAT)
        return stored

    def checkpoint(self, step: int) -> Path:
        return self.path / CHECKPOINTS / f"step-{step:06d}"

    def checkpoint_steps(self) -> list[int]:
        names = (state.parent.name for state in self.path.glob(f"{CHECKPOINTS}/step-*/{STATE_FILE}"))
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d{6,})", name)))

    def previews(self) -> dict[int, list[Path]]:
        """By step, each step's in the order in which they were drawn."""
        matches = (re.fullmatch(r"step-(\d+)-(\d+)\.png", path.name) for path in self.path.glob(f"{SAMPLES}/step-*"))
        found: dict[int, list[Path]] = {}
        for step, _, name in sorted((int(match[1]), int(match[2]), match[0]) for match in matches if match):
            found.setdefault(step, []).append(self.path / SAMPLES / name)
        return found

    def scores(self) -> dict[str, Any] | None:
        """What `evaluate` last found, if it has run."""
        stored = read_record(file := self.path / SCORES_FILE)
        check_format(file, stored.get("format", SCORES_FORMAT), SCORES_FORMAT)
        return stored or None

    def write_scores(self, scores: Mapping[str, Any]) -> None:
        write_record(self.path / SCORES_FILE, {"format": SCORES_FORMAT, **scores})

    @contextmanager
    def locked(self, advice: str = "Give this one its own --output.") -> Iterator[None]:
        check_writable(self.path)
        try:
            lock = FileLock(self.path / LOCK_FILE).acquire(timeout=0.5)  # `busy` takes it for an instant
        except Timeout as error:
            raise DreamtuneError(f"Another run is writing to {self.path}. {advice}") from error
        with lock:
            remove_drafts(self.path)
            remove_drafts(self.path / SAMPLES)
            yield

    def busy(self) -> bool:
        """Whether some process holds the folder now."""
        try:
            if (self.path / LOCK_FILE).exists():
                with FileLock(self.path / LOCK_FILE, timeout=0):
                    pass
        except OSError as error:  # a folder that may only be read is nobody's
            return isinstance(error, Timeout)
        return False

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Leaves the reason in the folder, where it outlives the terminal, until the next attempt."""
        note = self.path / FAILURE_FILE
        note.unlink(missing_ok=True)
        try:
            yield
        except Exception as error:
            with suppress(OSError):  # the reason may be a full disk
                note.write_text(str(error) or type(error).__name__, encoding="utf-8", errors="replace")
            raise

    def claim(
        self,
        settings: Resolved,
        identity: Mapping[str, Any],
        root: Path,
        reporter: Reporter,
        may_differ: Collection[str],
    ) -> None:
        """Makes the folder this run's. What an earlier try at the same run left stays; anything else moves aside.

        `root` is where the run's published files lie.
        """
        steps, before = self.checkpoint_steps(), self._planned_steps()
        if reason := self._why_not_continued(settings, identity, may_differ):
            if settings.resume and steps:
                raise DreamtuneError(f"The run in {self.path} cannot be resumed: {reason}.")
            if aside := self._move_aside(root):
                reporter.say(f"The output folder holds earlier work, and {reason}. It moves to {aside}.")
        elif steps and settings.schedule != "constant" and before != settings.steps:
            reporter.say(
                f"From here on, the learning rate follows a schedule of {settings.steps:,} steps, not {before:,}."
            )
        if settings.resume and not steps:
            reporter.say(f"There is nothing to resume in {root}, so training starts from the beginning.")
        version = self._stored_identity().get("format", FORMAT)  # a run that goes on keeps its own
        write_record(self.path / IDENTITY_FILE, {"format": version, **identity})
        write_settings(self.path / SETTINGS_FILE, settings)

    def published(self) -> dict[str, list[str]]:
        """Each path that the run wrote for a replaced tool, with the files that it wrote inside if it is a folder."""
        record = self.path / PUBLISHED_FILE
        return dict(read_json(record, 10**9)) if record.exists() else {}

    def _why_not_continued(self, settings: Resolved, identity: Mapping[str, Any], may_differ: Collection[str]) -> str:
        reached = max(self.checkpoint_steps(), default=0)
        if changed := self.differences(identity, may_differ):
            return f"it differs in {', '.join(changed)}" if self.identity() else "it is no dreamtune run"
        has_result = any(
            (self.path / name).exists() for name in (LORA_FILE, EMBEDDING_FILE, MODEL_FOLDER, PUBLISHED_FILE)
        )
        if has_result and not reached:
            return "it has no checkpoint to go on from"
        # A result may have outlived the checkpoint that went with it.
        unsaved = has_result and self._logged_steps() > settings.steps
        return f"it went past step {settings.steps:,}" if reached > settings.steps or unsaved else ""

    def _logged_steps(self) -> int:
        log = self.path / METRICS_FILE
        return log.read_bytes().count(b"\n") if log.exists() else 0

    def finished(self) -> bool:
        return self._planned_steps() in self.checkpoint_steps()

    def _planned_steps(self) -> int:
        """0 if the settings are not there to say."""
        try:
            return int(read_settings(self.path / SETTINGS_FILE).get("steps", 0))
        except (DreamtuneError, OSError):
            return 0

    def _move_aside(self, root: Path) -> Path | None:
        # In a folder that never was a run, the user's own checkpoints/, samples/ and logs/ are in nobody's way.
        spared = () if self.identity() or self.checkpoint_steps() else (CHECKPOINTS, SAMPLES, LOGS, EVALUATION)
        own = [self.path / name for name in CONTENTS if name not in spared]
        present = [path for path in [*(root / name for name in self.published()), *own] if path.exists()]
        if not present:
            return None
        aside = fresh_aside(root)
        for path in filter(Path.exists, present):  # one may have gone along with its folder
            move_into(aside, path, root)
        return aside


def move_into(aside: Path, path: Path, root: Path) -> None:
    target = aside / path.relative_to(root)
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)


def fresh_aside(folder: Path) -> Path:
    """A new folder for what would otherwise be overwritten."""
    aside = next(path for number in count(1) if not (path := folder / f"previous-{number}").exists())
    aside.mkdir()
    return aside
