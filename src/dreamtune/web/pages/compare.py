"""Checkpoints side by side, with their scores."""

from pathlib import Path
from typing import Any

from nicegui import ui

from dreamtune.data.sheets import spaced
from dreamtune.evaluation.table import LEGEND, NO_SCORE, absences, table
from dreamtune.report.grids import scored_images
from dreamtune.run.scores import recommendation, recommended_step
from dreamtune.web.library import Library
from dreamtune.web.live_run import LiveRun, LiveStatus
from dreamtune.web.offers import Offer
from dreamtune.web.pages.downloads import Download
from dreamtune.web.pages.image_tables import image_table
from dreamtune.web.pages.widgets import FIELD, JobLine, Problem, Region, box, button, card, step_title


class Compare:
    def __init__(self, library: Library, run: LiveRun) -> None:
        self._library = library
        self._run = run
        self._downloads: dict[int, Download] = {}
        self._suggested: list[int] = []
        self._images: dict[int, list[Path]] = {}
        self._scores: dict[str, Any] = {}
        self._best: int | None = None
        self._advice = ""
        with card(
            "Compare checkpoints", "The last is not always the best: in time, a model starts to copy its photos."
        ):
            with box("line top-aligned"):
                self._chosen = ui.select([], label="Checkpoints", value=[], multiple=True, on_change=self._show_chosen)
                self._chosen.props(f"{FIELD} use-chips").classes("grow")
                self._button = button("Score checkpoints", self._score, "insights")
            self._problem = Problem()
            self._job = JobLine(lambda: run.scoring, self._button)
            self._table = Region(self._build)
            self._note = ui.label().classes("note")

    @property
    def steps(self) -> list[int]:
        """The steps of the checkpoints that are on show."""
        return list(self._downloads)

    def show(
        self, status: LiveStatus, checkpoints: list[int], previews: dict[int, list[Path]], scores: dict[str, Any]
    ) -> None:
        self._scores = scores
        self._best = recommended_step(scores, status)
        self._advice = recommendation(scores, status) if scores else ""
        self._images = previews
        if scores and not previews:  # the first image of each prompt that was scored
            files = scored_images(self._run.folder, scores)
            self._images = {step: [paths[0] for paths in by_prompt] for step, by_prompt in files.items()}
        usual = {self._best, *spaced(checkpoints, 4)}
        suggested = [step for step in checkpoints if step in usual]
        names = {step: step_title(step) for step in checkpoints}
        if names != self._chosen.options or suggested != self._suggested:
            chosen = [step for step in self._chosen.value if step in names]
            untouched = self._chosen.value == self._suggested
            self._chosen.set_options(names, value=suggested if untouched else chosen)
            self._suggested = suggested
        self._button.visible = bool(names)
        self._job.refresh()
        self._show_chosen()

    def show_offers(self, offers: dict[int, Offer]) -> None:
        for step in self._downloads.keys() & offers.keys():
            self._downloads[step].refresh(offers[step])

    def _show_chosen(self) -> None:
        columns = {step: self._images.get(step, []) for step in sorted(self._chosen.value)}
        self._table.show(columns, self._scores, self._best)
        self._note.text = "\n\n".join([self._advice, LEGEND, *absences(self._scores)]) if self._scores else ""

    def _score(self) -> None:
        with self._problem.catching():
            self._library.check_idle()
            self._run.score()
        self._job.refresh()

    def _build(self, columns: dict[int, list[Path]], scores: dict[str, Any], best: int | None) -> None:
        def head(step: int) -> None:
            ui.label(step_title(step))
            if step == best:
                ui.label("Recommended").classes("badge finished")

        def foot(step: int) -> None:
            for title, cell in _step_scores(scores, step).items():
                with box("line spread"):
                    ui.label(title).classes("quiet")
                    ui.label(cell)
            self._downloads[step] = Download(self._run, step)

        self._downloads = {}
        if not columns:
            ui.label("Checkpoints appear here as training saves them.").classes("empty")
            return
        image_table(self._run, columns, head, foot)


def _step_scores(scores: dict[str, Any], step: int) -> dict[str, str]:
    """The scores that the step has, as text, by their titles."""
    if not scores:
        return {}
    headings, cells = table(scores)
    if step not in cells:
        return {}
    return {title: cell for title, cell in zip(headings[1:], cells[step][1:], strict=True) if cell != NO_SCORE}
