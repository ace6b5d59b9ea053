"""One run as the page sees it: its state, read from its folder, and what can be done with it."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Literal

from dreamtune.errors import DreamtuneError
from dreamtune.formats.names import MODEL_FOLDER, STATE_FILE
from dreamtune.progress.stopping import NAMES
from dreamtune.run.folder import FAILURE_FILE, METRICS_FILE, SAMPLES, RunFolder
from dreamtune.run.history import History
from dreamtune.settings.file import SETTINGS_FILE, read_settings
from dreamtune.web.jobs import Job, modified, read_note

JOBS, FORM_FILE, TRIED, EXPORTS = ".web", "form.json", "tried", "exports"
RESULT = 0  # in place of a checkpoint's step
State = Literal["training", "stopping", "stopped", "failed", "finished"]


@dataclass(frozen=True)
class Status:
    state: State
    step: int = 0
    steps: int = 0
    seconds_left: float | None = None
    activity: str = ""  # what goes on while no steps are taken
    error: str = ""
    checkpoints: list[int] = field(default_factory=list)
    previews: dict[int, list[Path]] = field(default_factory=dict)


class Run:
    def __init__(self, path: Path) -> None:
        self.path, self.name, self.folder = path, path.name, RunFolder.within(path) or RunFolder(path)
        self.form_file = path / JOBS / FORM_FILE
        self.training, self.sampling, self.scoring, self.converting = (
            Job(path / JOBS / command) for command in ("train", "sample", "evaluate", "convert")
        )
        self._settings_file, self._metrics = self.folder.path / SETTINGS_FILE, self.folder.path / METRICS_FILE
        self._stop_file = self.folder.path / NAMES[0]
        self._history, self._reading = History(self._metrics), threading.Lock()

    @property
    def native(self) -> bool:
        """Otherwise it belongs to an old command, whose result files only that command writes."""
        return self.folder.path == self.path

    @property
    def changed(self) -> float:
        return max(self.training.started, modified(self._settings_file, self._metrics))

    def options(self) -> dict[str, Any]:
        """Its resolved settings or, until there are any, what was asked for."""
        with suppress(DreamtuneError, OSError):
            return read_settings(self._settings_file)
        return dict(read_note(self.form_file).get("options", {}))

    def status(self) -> Status:
        job, checkpoints, previews = self.training.state(), self.folder.checkpoint_steps(), self.folder.previews()
        steps, saved = self.options().get("steps", 0), max(checkpoints, default=0)
        finished, failure = steps in checkpoints, self.folder.path / FAILURE_FILE
        if job.running or (not finished and not self.scoring.state().running and self.folder.busy()):
            with self._reading:
                self._history.refresh()
                step, pace = (self._history.last or {}).get("step", saved), self._history.seconds_a_step
            stepping = self._is_stepping() and step < steps
            left = (steps - step) * pace if stepping and pace else None
            state: State = "stopping" if modified(self._stop_file) > self.training.started else "training"
            return Status(state, step, steps, left, "" if stepping else job.activity, "", checkpoints, previews)
        error = job.error
        if modified(self._settings_file, failure) > self.training.last_heard:  # the command line had it last
            error = failure.read_text(encoding="utf-8", errors="replace") if failure.exists() else ""
        state = "finished" if finished else "failed" if error else "stopped"
        return Status(state, saved, steps, None, "", error, checkpoints, previews)

    def curves(self, *keys: str) -> list[list[tuple[int, float]]]:
        with self._reading:
            self._history.refresh()
            return [self._history.curve(key, most=100) for key in keys]

    def stop(self) -> None:
        if self.training.state().running and not self._is_stepping():
            self.training.kill()  # there is nothing to save yet, and a download would not look for the file
        elif self.folder.busy():
            self._stop_file.touch()

    def resume(self, steps: int | None = None) -> None:
        """With `resume`, training refuses other photos or captions instead of starting afresh on them."""
        before = {"config": self._settings_file} if self._settings_file.exists() else self.options()
        self.training.start([before | {"output": self.path, "resume": True} | ({"steps": steps} if steps else {})])

    def sample(self, versions: Sequence[int], options: Mapping[str, Any]) -> None:
        tried = self.path / SAMPLES / TRIED
        folder = next(path for number in count(1) if not (path := tried / f"{number:04d}").exists())
        shared = self._device() | {**options}
        self.sampling.start([self._source(step) | shared | {"output": folder / str(step)} for step in versions])

    def score(self) -> None:
        self.scoring.start([{"run": self.path} | self._device()])

    def tries(self, most: int) -> list[dict[int, list[Path]]]:
        """What `sample` drew, by version, newest first."""
        folders = sorted(self.path.glob(f"{SAMPLES}/{TRIED}/[0-9]*"), reverse=True)[:most]
        drawn = [{int(v.name): sorted(v.glob("*.png")) for v in f.glob("*") if v.name.isdecimal()} for f in folders]
        return [found for each in drawn if (found := {step: paths for step, paths in each.items() if paths})]

    def files(self, version: int) -> list[Path]:
        """What there is to download. A full fine-tune has nothing until `convert` has made it a single file."""
        folder = self.folder.checkpoint(version) if version else self.folder.path
        if self.options().get("method") != "full":
            return sorted(path for path in folder.glob("*.safetensors") if path.name != STATE_FILE)
        export, made_from = self._export(version), modified(folder / STATE_FILE, folder / MODEL_FOLDER)
        return [export] if modified(export) > made_from else []

    def convert(self, version: int) -> None:
        self._export(version).unlink(missing_ok=True)  # it was made from weights that have since been replaced
        self.converting.start([self._source(version) | {"target": self._export(version), "dtype": "fp16"}])

    def _device(self) -> dict[str, Any]:
        """A run that had to do without the card goes on doing so."""
        return {"device": self.options().get("device", "auto")}

    def _export(self, version: int) -> Path:
        return self.path / EXPORTS / (f"model-{version}.safetensors" if version else "model.safetensors")

    def _source(self, version: int) -> dict[str, Any]:
        return {"source": self.path, "checkpoint": version or None}

    def _is_stepping(self) -> bool:
        """The metrics are written anew just before the first step."""
        return modified(self._metrics) > max(self.training.started, modified(self._settings_file))
