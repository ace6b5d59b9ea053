"""A run's page."""

from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote

from nicegui import run as threads
from nicegui import ui

from dreamtune.errors import DreamtuneError
from dreamtune.run.folder import REPORT_FILE
from dreamtune.settings import Settings
from dreamtune.settings.command_line import native_command
from dreamtune.web.files import file_url
from dreamtune.web.library import Library
from dreamtune.web.pages.compare import Compare
from dreamtune.web.pages.downloads import Download
from dreamtune.web.pages.home import description
from dreamtune.web.pages.parts import (
    FIELD,
    Problem,
    Region,
    badge,
    box,
    button,
    card,
    command_box,
    heading,
    link_button,
)
from dreamtune.web.pages.progress import CURVES, Progress
from dreamtune.web.pages.trying import Trying
from dreamtune.web.run import RESULT, Run, State


class RunPage:
    def __init__(self, library: Library, run: Run) -> None:
        self._library, self._run = library, run
        self._download: Download | None = None
        ui.page_title(f"{run.name} · dreamtune")
        with box("line spread"):
            self._title, self._actions = Region(self._draw_title, "titles"), Region(self._draw_actions, "line")
        self._refusal, self._failure, self._unreadable = Problem(), Problem(), Problem()
        with ui.tabs().props("no-caps align=left dense active-color=primary").classes("tabs") as tabs:
            progress, compare, trying, details = map(ui.tab, ("Progress", "Compare", "Try prompts", "Details"))
        with ui.tab_panels(tabs, value=progress, animated=False).classes("panels"):
            with ui.tab_panel(progress):
                self._progress = Progress(run)
            with ui.tab_panel(compare):
                self._compare = Compare(library, run)
            with ui.tab_panel(trying):
                self._trying = Trying(library, run)
            with ui.tab_panel(details):
                self._details, self._log = Region(self._draw_details), Region(_log)
        ui.timer(1, self._refresh)

    async def _refresh(self) -> None:
        run = self._run
        with self._unreadable.catching():
            status, curves = await threads.io_bound(lambda: (run.status(), run.curves(*CURVES)))
            self._failure.text = status.error
            self._title.show(status.state, description(run))
            report = run.folder.path / REPORT_FILE
            self._actions.show(status.state, status.steps, file_url(run, report) if report.exists() else "")
            if self._download:
                self._download.refresh()
            self._progress.show(status, curves)
            self._trying.show(status)
            self._details.show(run.training.plan(), run.options())
            self._log.show(run.training.log())
            self._compare.show(status)

    def _draw_title(self, state: State, about: str) -> None:
        with box("line"):
            heading(self._run.name, 1)
            badge(state)
        ui.label(about).classes("quiet")

    def _draw_actions(self, state: State, steps: int, report_url: str) -> None:
        run, self._download = self._run, None
        if report_url:
            link_button("Report", report_url, "description", target="_blank")
        if state in ("training", "stopping"):
            button("Stop", partial(self._attempt, run.stop), "pause").set_enabled(state == "training")
            return
        if not run.options().get("concepts"):  # the form has room for one set of photos
            link_button("Start another like it", f"/new?like={quote(run.name)}", "content_copy")
        if state == "finished":
            if run.native:
                self._draw_longer(steps)
            self._download = Download(run, RESULT, main=True)
        elif run.native and run.options():
            button("Resume", partial(self._attempt, self._resume), "play_arrow", main=True)
        else:
            ui.label("To resume it, repeat the command that started it.").classes("quiet")

    def _draw_longer(self, steps: int) -> None:
        def go_on() -> None:
            if not 1 <= (more.value or 0) < 10**9:
                raise DreamtuneError("Say how many more steps to train: 1 or more.")
            self._resume(steps + int(more.value or 0))

        with button("Train longer", icon="more_time"), ui.menu(), box("menu line"):
            more = ui.number("More steps", value=max(1, steps // 2), precision=0).props(FIELD)
            button("Go on", partial(self._attempt, go_on), main=True)

    def _resume(self, steps: int | None = None) -> None:
        self._library.check_idle()
        self._run.resume(steps)

    def _attempt(self, action: Callable[[], None]) -> None:
        with self._refusal.catching():
            action()

    def _draw_details(self, plan: dict[str, str], options: dict[str, Any]) -> None:
        with card("This run"):
            with box("facts"):
                for label, text in (plan | {"Output": str(self._run.path)}).items():
                    ui.label(label).classes("quiet")
                    ui.label(text)
            if options and self._run.native:
                with Problem().catching():
                    command_box(native_command(Settings.from_mapping(options | {"output": self._run.path})))


def _log(text: str) -> None:
    if text:
        with card("Log"):
            ui.label(text).classes("log")
