"""The list of runs."""

from datetime import datetime
from pathlib import Path

from nicegui import run as threads
from nicegui import ui

from dreamtune.web.files import file_url, run_url
from dreamtune.web.library import Library
from dreamtune.web.pages.parts import Region, badge, box, heading, link_button, picture, progress_words
from dreamtune.web.presets import BASES, short_name
from dreamtune.web.run import Run, Status


class Home:
    def __init__(self, library: Library) -> None:
        self._library, self._cards = library, list[Region]()
        self._region = Region(self._draw)
        ui.timer(2, self._refresh)

    async def _refresh(self) -> None:
        found = await threads.io_bound(lambda: {run: run.status() for run in self._library.runs()})
        self._region.show(list(found))
        for region, (run, status) in zip(self._cards, found.items(), strict=True):
            region.show(run, status)

    def _draw(self, runs: list[Run]) -> None:
        self._cards = []
        if not runs:
            _welcome()
            return
        with box("line spread"):
            heading("Your models", 1)
            link_button("New model", "/new", "add", main=True)
        with box("runs"):
            for run in runs:
                with ui.link(target=run_url(run)).classes("card run"):
                    self._cards.append(Region(_summary, ""))


def _welcome() -> None:
    with box("card welcome stack"):
        ui.icon("auto_awesome")
        heading("Teach Stable Diffusion something new", 1)
        ui.label("A few photos of a person, a pet, an object or a style are enough. They stay on this computer.")
        link_button("Train your first model", "/new", "add", main=True)


def _summary(run: Run, status: Status) -> None:
    with box("cover"):
        if status.previews:
            picture(file_url(run, status.previews[max(status.previews)][0]), "Its latest preview")
        else:
            ui.icon("image")
    with box("titles"):
        with box("line spread"):
            ui.label(run.name).classes("strong")
            badge(status.state)
        ui.label(status.error.partition("\n")[0] or status.activity or progress_words(status)).classes("brief")
        ui.label(description(run)).classes("hint")


def description(run: Run) -> str:
    model = short_name(run.options().get("model", ""))
    when = run.changed and f"{datetime.fromtimestamp(run.changed):%d %b %Y, %H:%M}".lstrip("0")
    return " · ".join(filter(None, [BASES[model].title if model in BASES else Path(model).name, when or ""]))
