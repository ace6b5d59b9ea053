"""Checkpoints side by side, with their scores."""

from pathlib import Path
from typing import Any

from nicegui import ui

from dreamtune.web.library import Library
from dreamtune.web.pages.downloads import Download
from dreamtune.web.pages.parts import FIELD, Problem, Region, box, button, card, job_line
from dreamtune.web.pages.pictures import picture_table, spread, step_name
from dreamtune.web.run import Run, Status

SCORES = {
    "dino": ("Likeness", "How like your photos its pictures are (DINO). Higher is better."),
    "clip_i": ("Kinship", "How like your photos they are in kind (CLIP-I). Higher is better."),
    "clip_t": ("Follows prompts", "How well they match their prompts (CLIP-T). Higher is better."),
    "diversity": ("Variety", "How much its pictures differ from each other. Higher is better."),
    "nearness": ("Copying", "How near its pictures come to one of your photos. Lower is better."),
}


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
            self._problem, self._job, self._table = Problem(), Region(job_line), Region(self._draw)

    def show(self, status: Status) -> None:
        self._status, job = status, self._run.scoring.state()
        best = (self._run.folder.scores() or {}).get("recommended")
        usual = {best, *spread(status.checkpoints, 4)}
        suggested = [step for step in status.checkpoints if step in usual]
        names = {step: step_name(step) for step in status.checkpoints}
        if names != self._chosen.options or suggested != self._suggested:
            own_choice = [step for step in self._chosen.value if step in names]
            self._chosen.set_options(names, value=suggested if self._chosen.value == self._suggested else own_choice)
            self._suggested = suggested
        self._button.enabled = bool(names) and not job.running
        self._job.show(job)
        self._redraw()
        for download in self._downloads:
            download.refresh()

    def _redraw(self) -> None:
        columns = {step: self._status.previews.get(step, []) for step in sorted(self._chosen.value)}
        self._table.show(columns, self._run.folder.scores() or {})

    def _score(self) -> None:
        with self._problem.catching():
            self._library.check_idle()
            self._run.scoring.start([{"run": self._run.path}])
        self.show(self._status)

    def _draw(self, columns: dict[int, list[Path]], scores: dict[str, Any]) -> None:
        def head(step: int) -> None:
            ui.label(step_name(step))
            if step == scores.get("recommended"):
                ui.label("Recommended").classes("badge finished")

        def foot(step: int) -> None:
            row: dict[str, Any] = next((row for row in scores.get("checkpoints", []) if row["step"] == step), {})
            for key, (name, about) in SCORES.items():
                if row.get(key) is not None:
                    with box("line spread").tooltip(about):
                        ui.label(name).classes("quiet")
                        ui.label(f"{row[key]:.3f}")
            self._downloads.append(Download(self._run, step))

        self._downloads = []
        if not columns:
            ui.label("Checkpoints appear here as training saves them.").classes("empty")
            return
        picture_table(self._run, columns, head, foot)
        if scores:
            lacking = [f"{SCORES.get(key, [key])[0]} is missing: {why}" for key, why in scores["missing"].items()]
            ui.label("\n".join([scores["rule"], *lacking])).classes("note")
