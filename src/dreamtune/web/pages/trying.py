"""Drawing pictures with a run's result or its checkpoints."""

from pathlib import Path

from nicegui import ui

from dreamtune.errors import DreamtuneError
from dreamtune.settings import SampleSettings
from dreamtune.web.library import Library
from dreamtune.web.pages.fields import Form
from dreamtune.web.pages.parts import FIELD, JobLine, Problem, Region, box, button, card
from dreamtune.web.pages.pictures import picture_row, picture_table, step_name
from dreamtune.web.run import RESULT, Run, Status

MOST_SHOWN = 10
MORE_OPTIONS = ("negative_prompt", "count", "seed", "strength", "guidance", "steps", "resolution", "height")


def version_name(version: int) -> str:
    return "The result" if version == RESULT else step_name(version)


class Trying:
    def __init__(self, library: Library, run: Run) -> None:
        self._library, self._run, self._form = library, run, Form(SampleSettings)
        with card("Try prompts", "Choose several checkpoints to see the same picture from each."):
            with box("fields"):
                self._form.add("prompt", "What to draw", "One prompt on each line. Include the trigger word.")
                self._chosen = ui.select([], label="With", value=[], multiple=True).props(f"{FIELD} use-chips")
            with ui.expansion("More options", icon="tune").classes("fold outer"), box("fields"):
                for name in MORE_OPTIONS:
                    self._form.add(name)
            self._problem = Problem()
            with box("line"):
                draw = button("Draw", self._start, "brush", main=True)
            self._job = JobLine(run.sampling, draw)
        self._drawn = Region(self._draw)
        prompts = [*run.options().get("sample_prompt", []), run.options().get("prompt", "")]
        self._form.fill({"prompt": prompts[:1]})

    def show(self, status: Status) -> None:
        versions = [RESULT] * (status.state == "finished") + status.checkpoints[::-1]
        if versions != list(self._chosen.options):
            kept = [version for version in self._chosen.value if version in versions]
            untouched = kept == list(self._chosen.options)[:1]
            names = {version: version_name(version) for version in versions}
            self._chosen.set_options(names, value=versions[:1] if untouched or not kept else kept)
        self._show_job()

    def _show_job(self) -> None:
        self._job.refresh()
        self._drawn.show(self._run.tries(MOST_SHOWN))

    def _start(self) -> None:
        with self._problem.catching():
            if not (options := self._form.values()).get("prompt"):
                raise DreamtuneError("Type what to draw first.")
            if not self._chosen.value:
                raise DreamtuneError(
                    "Choose a checkpoint to draw with. There is one once training has saved or stopped."
                )
            SampleSettings.from_mapping(options | {"source": self._run.path})
            self._library.check_idle()
            self._run.sample(self._chosen.value, options)
        if self._form.blame(self._problem.text):
            self._problem.text = ""
        self._show_job()

    def _draw(self, tries: list[dict[int, list[Path]]]) -> None:
        for drawn in tries:
            columns = dict(sorted(drawn.items(), key=lambda column: (column[0] == RESULT, column[0])))
            with box("card stack"):
                if len(columns) > 1:
                    picture_table(self._run, columns, lambda version: ui.label(version_name(version)))
                else:
                    ui.label(version_name(*columns)).classes("strong")
                    picture_row(self._run, *columns.values())
