"""Checkpoints side by side, with their scores."""

from pathlib import Path
from typing import Any

from nicegui import ui

from dreamtune.data.sheets import spaced
from dreamtune.evaluation.table import absences, table
from dreamtune.web.library import Library
from dreamtune.web.pages.downloads import Download
from dreamtune.web.pages.parts import FIELD, JobLine, Problem, Region, box, button, card
from dreamtune.web.pages.pictures import picture_table, step_name
from dreamtune.web.run import Run, Status

LEGEND = (
    "Likeness, DINO and CLIP-I say how like your photos the pictures are, and CLIP-T how well they follow a prompt. "
    "Low diversity or high nearness is a sign of copying."
)


class Compare:
    def __init__(self, library: Library, run: Run) -> None:
        self._library, self._run, self._downloads = library, run, list[Download]()
        self._status, self._suggested = Status("stopped"), list[int]()
        with card(
            "Compare checkpoints", "The last is not always the best: in time, a model starts to copy its photos."
        ):
            with box("line top-aligned"):
                self._chosen = ui.select([], label="Checkpoints", value=[], multiple=True, on_change=self._redraw)
                self._chosen.props(f"{FIELD} use-chips").classes("grow")
                self._button = button("Score checkpoints", self._score, "insights")
            self._problem, self._job, self._table = Problem(), JobLine(run.scoring, self._button), Region(self._draw)

    def show(self, status: Status) -> None:
        self._status = status
        best = (self._run.folder.scores() or {}).get("recommended")
        usual = {best, *spaced(status.checkpoints, 4)}
        suggested = [step for step in status.checkpoints if step in usual]
        names = {step: step_name(step) for step in status.checkpoints}
        if names != self._chosen.options or suggested != self._suggested:
            own_choice = [step for step in self._chosen.value if step in names]
            self._chosen.set_options(names, value=suggested if self._chosen.value == self._suggested else own_choice)
            self._suggested = suggested
        self._button.visible = bool(names)
        self._job.refresh()
        self._redraw()
        for download in self._downloads:
            download.refresh()

    def _redraw(self) -> None:
        folder, scores = self._run.folder, self._run.folder.scores() or {}
        # A run without previews has the pictures that scoring drew.
        pictures = self._status.previews or {
            row["step"]: [folder.path / names[0] for names in row["pictures"]] for row in scores.get("checkpoints", [])
        }
        self._table.show({step: pictures.get(step, []) for step in sorted(self._chosen.value)}, scores)

    def _score(self) -> None:
        with self._problem.catching():
            self._library.check_idle()
            self._run.score()
        self.show(self._status)

    def _draw(self, columns: dict[int, list[Path]], scores: dict[str, Any]) -> None:
        def head(step: int) -> None:
            ui.label(step_name(step))
            if step == scores.get("recommended"):
                ui.label("Recommended").classes("badge finished")

        def foot(step: int) -> None:
            for title, cell in [*zip(titles, cells.get(step, []), strict=False)][1:]:
                if cell != "-":
                    with box("line spread"):
                        ui.label(title).classes("quiet")
                        ui.label(cell)
            self._downloads.append(Download(self._run, step))

        self._downloads = []
        titles, cells = table(scores) if scores else ([], {})
        if not columns:
            ui.label("Checkpoints appear here as training saves them.").classes("empty")
            return
        picture_table(self._run, columns, head, foot)
        if scores:
            advice = f"Recommended: step {scores['recommended']:,}. {scores['rule']}"
            ui.label("\n\n".join([advice, LEGEND, *absences(scores)])).classes("note")
