"""Writes a layout's files. It replaces or deletes only what this run wrote; anything else in the way moves aside."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dreamtune.events import Reporter
from dreamtune.files import InUseError, remove_files, replacing, scratch
from dreamtune.files.aside import fresh_aside, move_into
from dreamtune.run.folder import PUBLISHED_FILE, RunFolder, result_files
from dreamtune.run.layout import Files, Layout, Series
from dreamtune.sampling import Picture
from dreamtune.settings import Resolved
from dreamtune.training.exports import Snapshot


class Publisher:
    def __init__(self, layout: Layout, settings: Resolved, reporter: Reporter) -> None:
        self.layout, self._settings, self._reporter = layout, settings, reporter
        self.results: list[Path] = []
        self._record = settings.output / PUBLISHED_FILE
        self._ours = RunFolder(settings.output).published()
        self._aside: Path | None = None
        for template, text in layout.texts.items():
            self._write_text(template, 0, text)

    def due(self, step: int, *, checkpoint: bool) -> Files:
        files = dict(self.layout.on_checkpoint if checkpoint else {})
        for series in self.layout.series:
            files |= series.files if series.due(step, self._settings.steps) else {}
        return files | dict(self.layout.result if step == self._settings.steps else {})

    def publish(self, snapshot: Snapshot, *, checkpoint: bool) -> None:
        layout, step, full = self.layout, snapshot.step, self._settings.method == "full"
        files, last = self.due(step, checkpoint=checkpoint), step == self._settings.steps
        # The result first, in case the disk fills.
        for template in sorted(files, key=lambda template: template not in layout.result):
            write = partial(snapshot.write, kind=files[template], dtype=layout.dtype, extra=layout.metadata)
            path = self._spread(write) if template == "." else self._place(self._path(template, step), write)
            self.results += [path] * (last and template in layout.result)
        if last and not (full and layout.result):  # a whole model is too large to write twice
            own, folder = result_files(self._settings), self._settings.output
            paths = [self._replace(folder / name, partial(snapshot.write, kind=own[name])) for name in own]
            self.results = self.results or paths
        for template, text in layout.beside.items() if files else ():
            self._write_text(template, step, text)
        for series in layout.series:
            self._prune(series, step)

    def preview(self, picture: Picture, step: int, index: int) -> None:
        if self.layout.preview:
            self._place(self._path(self.layout.preview, step, index), picture.write)

    def _path(self, template: str, step: int, index: int = 0) -> Path:
        epoch, epochs = (max(0, step - back) // self.layout.steps_per_epoch for back in (1, 0))
        name = self._settings.name
        return self.layout.root / template.format(step=step, epoch=epoch, epochs=epochs, index=index, name=name)

    def _prune(self, series: Series, step: int) -> None:
        if series.keep:
            steps = [
                old for old in range(series.every, step + 1, series.every) if series.due(old, self._settings.steps)
            ]
            stale, kept = (
                {self._path(template, old) for old in some for template in series.files}
                for some in (steps[: -series.keep], steps[-series.keep :])
            )
            for path in stale - kept:  # a name that holds only the epoch may serve several steps
                remove_files(path, self._ours.get(self._name(path), []))

    def _write_text(self, template: str, step: int, text: str) -> None:
        self._place(self._path(template, step), lambda draft: draft.write_text(text, encoding="utf-8"))

    def _spread(self, write: Callable[[Path], object]) -> Path:
        with scratch(self._settings.output) as folder:
            write(folder / "content")
            # The index, which makes the folder a model, comes last.
            for item in sorted((folder / "content").iterdir(), key=Path.is_file):
                self._place(self.layout.root / item.name, item.rename)
        return self.layout.root

    def _place(self, path: Path, write: Callable[[Path], object]) -> Path:
        def write_and_claim(draft: Path) -> None:
            write(draft)
            if self._name(path) not in self._ours:
                self._move_aside(path)
                inside = filter(Path.is_file, [draft, *draft.rglob("*")])
                self._ours[self._name(path)] = [file.relative_to(draft).as_posix() for file in inside]
                with replacing(self._record) as record:
                    record.write_text(json.dumps(self._ours), encoding="utf-8")

        return self._replace(path, write_and_claim)

    def _replace(self, path: Path, write: Callable[[Path], object]) -> Path:
        try:
            with replacing(path, self._settings.output) as draft:
                write(draft)
        except InUseError as error:
            self._reporter.say(str(error))
            return error.written
        return path

    def _move_aside(self, path: Path) -> None:
        if path.exists():
            if not self._aside:
                self._aside = fresh_aside(self.layout.root)
                self._reporter.say(f"Files from another run are in the way. They move to {self._aside}.")
            move_into(self._aside, path, self.layout.root)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.layout.root).as_posix()
