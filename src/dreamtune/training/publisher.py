"""Writes a layout's files. It replaces or deletes only what this run wrote; anything else in the way moves aside."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dreamtune.events import Reporter
from dreamtune.files import read_text, remove, replacing, scratch
from dreamtune.layout import Files, Layout
from dreamtune.runs import PUBLISHED_FILE, fresh_aside
from dreamtune.sampling import Picture
from dreamtune.settings import Resolved
from dreamtune.training.exports import Snapshot


class Publisher:
    def __init__(self, layout: Layout, settings: Resolved, reporter: Reporter) -> None:
        self.layout, self._settings, self._reporter = layout, settings, reporter
        self._record = settings.output / PUBLISHED_FILE
        self._ours: set[str] = set(json.loads(read_text(self._record))) if self._record.exists() else set()
        self._aside: Path | None = None
        for template, text in layout.texts.items():
            self._write_text(template, 0, text)

    def due(self, step: int, *, checkpoint: bool) -> Files:
        last, files = step == self._settings.steps, dict(self.layout.on_checkpoint if checkpoint else {})
        for series in self.layout.series:
            if series.due(step, self._settings.steps):
                files |= series.files
        return files | dict(self.layout.result if last else {})

    def publish(self, snapshot: Snapshot, files: Files) -> None:
        layout, step = self.layout, snapshot.step
        for template, kind in files.items():
            path = self.path(template, step)
            write = partial(snapshot.write, kind=kind, suffix=path.suffix, dtype=layout.dtype, extra=layout.metadata)
            if template != ".":
                self._place(path, write)
                continue
            with scratch(layout.root) as draft:
                write(draft)
                for item in sorted(draft.iterdir(), key=Path.is_file):  # the index, which makes it a model, comes last
                    self._place(layout.root / item.name, item.rename)
        for template, text in layout.beside.items():
            self._write_text(template, step, text)
        for series in layout.series:
            steps = [
                old for old in range(series.every, step + 1, series.every) if series.due(old, self._settings.steps)
            ]
            stale, kept = (
                {self.path(template, old) for old in some for template in series.files}
                for some in ((steps[: -series.keep], steps[-series.keep :]) if series.keep else ([], []))
            )
            for path in stale - kept:  # a name that holds only the epoch may serve several steps
                if self._name(path) in self._ours:
                    remove(path)

    def preview(self, picture: Picture, step: int, index: int) -> None:
        if self.layout.preview:
            path = self.path(self.layout.preview, step, index)
            self._place(path, partial(picture.write, suffix=path.suffix))

    def results(self) -> list[Path]:
        return [self.path(template, self._settings.steps) for template in self.layout.result]

    def path(self, template: str, step: int, index: int = 0) -> Path:
        epoch, epochs = (max(0, step - back) // self.layout.steps_per_epoch for back in (1, 0))
        name = self._settings.name
        return self.layout.root / template.format(step=step, epoch=epoch, epochs=epochs, index=index, name=name)

    def _write_text(self, template: str, step: int, text: str) -> None:
        self._place(self.path(template, step), lambda draft: draft.write_text(text, encoding="utf-8"))

    def _place(self, path: Path, write: Callable[[Path], object]) -> None:
        with replacing(path) as draft:
            write(draft)
            if self._name(path) not in self._ours:
                self._move_aside(path)
                self._ours.add(self._name(path))
                with replacing(self._record) as record:
                    record.write_text(json.dumps(sorted(self._ours), indent=0), encoding="utf-8")

    def _move_aside(self, path: Path) -> None:
        if path.exists():
            if not self._aside:
                self._aside = fresh_aside(self.layout.root)
                self._reporter.say(f"Files from another run are in the way. They move to {self._aside}.")
            (self._aside / self._name(path)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(self._aside / self._name(path))

    def _name(self, path: Path) -> str:
        return path.relative_to(self.layout.root).as_posix()
