"""Buttons that hand over a run's weights."""

from pathlib import Path

from dreamtune.formats.names import EMBEDDING_FILE
from dreamtune.report.usage import embedding_name
from dreamtune.web.files import file_url
from dreamtune.web.jobs import JobState
from dreamtune.web.pages.parts import Problem, Region, busy, button, link_button
from dreamtune.web.run import Run


class Download(Region):
    def __init__(self, run: Run, version: int, *, main: bool = False) -> None:
        super().__init__(self._buttons, "line")
        self._run, self._version, self._main, self._asked = run, version, main, False
        self.refresh()

    def refresh(self) -> None:
        self.show(self._run.files(self._version), self._run.converting.state())

    def _buttons(self, files: list[Path], job: JobState) -> None:
        run = self._run
        for file in files:
            # Other programs know these by their names.
            embedding = file.name == EMBEDDING_FILE
            stem = embedding_name(run.options().get("token", run.name)) if embedding else run.name
            name = f"{stem}-{self._version}{file.suffix}" if self._version else stem + file.suffix
            text = "Download embedding" if embedding else "Download"
            link_button(text, file_url(run, file), "download", main=self._main, download=name)
        if not files and job.running:
            busy("Making the file")
        elif not files and run.options().get("method") == "full":
            button("Make a single file", self._convert, "inventory_2", main=self._main)
            self._problem = Problem(job.error if self._asked else "")

    def _convert(self) -> None:
        self._asked = True
        with self._problem.catching():
            if not self._run.converting.state().running:
                self._run.convert(self._version)
        self.refresh()
