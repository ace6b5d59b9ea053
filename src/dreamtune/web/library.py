"""The folder of runs."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from itertools import count
from pathlib import Path
from typing import Any

from dreamtune.errors import DreamtuneError
from dreamtune.run.destination import check_inputs_are_safe
from dreamtune.run.folder import FAILURE_FILE, RunFolder
from dreamtune.settings import Settings
from dreamtune.settings.recipes import folder_name
from dreamtune.web.jobs import write_note
from dreamtune.web.run import JOBS, Run

UPLOADS = "dropped-photos"


class Library:
    def __init__(self, root: Path) -> None:
        self.root, self.uploads = root, root / UPLOADS
        self._known: dict[Path, Run] = {}  # kept, so that each reads its metrics only once

    def runs(self) -> list[Run]:
        """Newest first."""
        return sorted(filter(None, map(self._run, self.root.glob("*"))), key=lambda run: -run.changed)

    def find(self, name: str) -> Run | None:
        """Looked up in the listing, so that no name leads anywhere else."""
        return next((self._run(path) for path in self.root.glob("*") if path.name == name), None)

    def free_name(self, wanted: str) -> str:
        stem = folder_name(wanted)[:50]
        names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
        return next(name for name in names if not (self.root / name).exists())

    def new_upload_folder(self) -> Path:
        return next(path for n in count(1) if not (path := self.uploads / f"{date.today()}-{n}").exists())

    def settings(self, options: Mapping[str, Any]) -> Settings:
        """Those of a new run, if nothing speaks against them yet."""
        output = self.root / folder_name(options["name"])
        settings = Settings.from_mapping({**options, "output": output})
        if output.exists() or output == self.uploads:
            raise DreamtuneError(f"There already is something called {output.name}. Choose another --name.")
        check_inputs_are_safe(settings, None)
        return settings

    def start(self, form: Mapping[str, Any]) -> Run:
        """The whole form is kept with the run, to fill in the next one from."""
        run = Run(self.root / folder_name(form["options"]["name"]))
        self.settings(form["options"])
        self.check_idle()
        write_note(run.form_file, form)
        run.training.start([form["options"] | {"output": run.path}])
        return run

    def withdraw(self, run: Run) -> None:
        """Frees the name of a run that was refused before it wrote anything."""
        shutil.rmtree(run.path / JOBS, ignore_errors=True)
        with suppress(OSError):
            run.path.rmdir()

    def check_idle(self) -> None:
        """A second model on the card would take the memory that the first has planned with."""
        for run in self.runs():
            jobs = (run.training, run.sampling, run.scoring)
            if any(job.state().running for job in jobs) or run.folder.busy():
                raise DreamtuneError(f"{run.name} is at work, and two jobs would not fit. Wait for it, or stop it.")

    def _run(self, path: Path) -> Run | None:
        with suppress(OSError):
            folder = RunFolder.within(path)
            if folder or (path / JOBS).exists() or (path / FAILURE_FILE).exists() or RunFolder(path).busy():
                if path not in self._known or (folder and self._known[path].folder != folder):
                    self._known[path] = Run(path)
                return self._known[path]
        return None
