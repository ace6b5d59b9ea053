"""A run folder: what is in it, whose it is, and who may write to it."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dreamtune.errors import DreamtuneError
from dreamtune.files import check_format, check_writable, read_json, remove_drafts
from dreamtune.files.records import read_record, write_record
from dreamtune.formats.names import EMBEDDING_FILE, LORA_FILE, MODEL_FOLDER, STATE_FILE, Format
from dreamtune.run.layout import Files
from dreamtune.settings import Resolved
from dreamtune.settings.file import EARLIER_DEFAULTS, SETTINGS_FILE, read_settings, write_settings

FORMAT = 3
SCORES_FORMAT = 1
IDENTITY_FILE, METRICS_FILE, FAILURE_FILE, LOCK_FILE = "run.json", "metrics.jsonl", "dreamtune-failure.txt", ".lock"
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


def shaping_values(settings: Resolved) -> dict[str, Any]:
    """The settings that shape the maths, with each concept's."""
    values = settings.shaping() | {"total_batch": settings.total_batch}
    if settings.concepts:
        values["concepts"] = [concept.shaping() for concept in settings.each_concept()]
    return values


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
        version = stored.pop("format", None)
        if version == FORMAT:
            return dict(stored.get("inputs", {})) | shaping_values(Resolved.from_mapping(stored.get("settings", {})))
        # Earlier formats hold just this, without the options at their neutral values.
        if version == 1:
            return {"max_tokens": EARLIER_DEFAULTS[1]["max_tokens"]} | stored
        return stored

    def defaults(self) -> dict[str, Any]:
        """What the run took for the options that its first command left open."""
        stored = self._stored_identity()
        return dict(EARLIER_DEFAULTS.get(stored.get("format", FORMAT)) or stored.get("defaults", {}))

    def recorded_settings(self) -> dict[str, Any]:
        """Every resolved value, which unlike settings.toml nobody edits. Empty for the earlier formats."""
        return dict(self._stored_identity().get("settings", {}))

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

    def describe(self, settings: Resolved, identity: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        shaping = shaping_values(settings)
        inputs = {name: value for name, value in identity.items() if name not in shaping}
        record = {"format": FORMAT, "inputs": inputs, "settings": settings.every_value(), "defaults": defaults}
        write_record(self.path / IDENTITY_FILE, record)
        write_settings(self.path / SETTINGS_FILE, settings)

    def published(self) -> dict[str, list[str]]:
        """Each path that the run wrote for a replaced tool, with the files that it wrote inside if it is a folder."""
        record = self.path / PUBLISHED_FILE
        return dict(read_json(record, 10**9)) if record.exists() else {}

    def finished(self) -> bool:
        return self.planned_steps() in self.checkpoint_steps()

    def planned_steps(self) -> int:
        """0 if the settings are not there to say."""
        try:
            return int(read_settings(self.path / SETTINGS_FILE).get("steps", 0))
        except (DreamtuneError, OSError):
            return 0
