"""A run's page."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from nicegui import run as threads
from nicegui import ui

from dreamtune.errors import DreamtuneError
from dreamtune.run.folder import RunFolder
from dreamtune.run.scores import read_scores
from dreamtune.settings import Settings
from dreamtune.settings.command_line import native_command
from dreamtune.web.file_routes import report_url
from dreamtune.web.library import Library
from dreamtune.web.live_run import GONE, LiveRun, LiveStatus
from dreamtune.web.offers import RESULT, Offer, offer
from dreamtune.web.pages.compare import Compare
from dreamtune.web.pages.downloads import Download
from dreamtune.web.pages.home import description
from dreamtune.web.pages.progress import Progress
from dreamtune.web.pages.trying import Trying
from dreamtune.web.pages.widgets import (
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
    result_words,
    state_word,
)
from dreamtune.web.tried import TriedImages, tries

MAX_TRIES = 10


@dataclass(frozen=True)
class RunView:
    """All that the page shows of a run at one moment. It is read in a thread, as there may be much."""

    status: LiveStatus
    about: str
    recorded: bool  # there is something to report on
    checkpoints: list[int]
    previews: dict[int, list[Path]]
    curves: dict[str, list[tuple[int, float]]]
    scores: dict[str, Any]
    tries: list[list[TriedImages]]

    @classmethod
    def of(cls, run: LiveRun) -> "RunView":
        status = run.status()
        folder = run.folder
        return cls(
            status,
            description(run, status),
            bool(folder.record()),
            folder.checkpoint_steps(),
            folder.previews(),
            run.loss_curves(),
            read_scores(folder) or {},
            tries(folder, MAX_TRIES),
        )


class RunPage:
    def __init__(self, library: Library, run: LiveRun) -> None:
        self._library = library
        self._run = run
        self._name = run.key  # until the run has been read
        with box("line spread"):
            self._title = Region(_title, "titles")
            self._actions = Region(self._build_actions, "line")
        self._unreadable = Problem()
        with box("stack") as self._body:
            self._refusal = Problem()
            self._failure = Problem()
            with box("card result line spread") as self._result:
                self._result_words = ui.label().classes("strong")
                self._download = Download(run, RESULT, main=True)
            self._result.visible = False
            self._build_tabs()
        ui.timer(1, self._refresh)

    def _build_tabs(self) -> None:
        with ui.tabs().props("no-caps align=left dense active-color=primary").classes("tabs") as tabs:
            progress, compare, trying, details = map(ui.tab, ("Progress", "Compare", "Try prompts", "Details"))
        with ui.tab_panels(tabs, value=progress, animated=False).classes("panels"):
            with ui.tab_panel(progress):
                self._progress = Progress(self._run)
            with ui.tab_panel(compare):
                self._compare = Compare(self._library, self._run)
            with ui.tab_panel(trying):
                self._trying = Trying(self._library, self._run)
            with ui.tab_panel(details):
                self._details = Region(self._build_details)
                self._log = Region(_log)

    async def _refresh(self) -> None:
        run = self._run
        listed = await threads.io_bound(self._library.find, run.key)
        if not listed:
            self._show_trouble("gone", GONE)
        elif listed.folder != run.folder:  # a command has moved it out of its output folder
            ui.navigate.reload()
        else:
            try:
                with run.reading():
                    self._show(await threads.io_bound(RunView.of, run))
                    versions = [RESULT, *self._compare.steps]
                    self._show_offers(await threads.io_bound(_offers, run.folder, versions))
            except DreamtuneError as error:
                self._show_trouble("unreadable", str(error))

    def _show(self, view: RunView) -> None:
        run = self._run
        status = view.status
        self._name = status.name
        self._title.show(status.name, state_word(status), view.about)
        # A job that has let go of the folder may still be writing its report.
        idle = not run.training.state().running
        has_report = view.recorded and not status.starting
        self._actions.show(state_word(status), status.steps, has_report, status.stoppable, idle)
        self._failure.text = status.reason
        self._result_words.text = result_words(status)
        self._result.visible = bool(status.result)
        self._progress.show(status, view.previews, view.curves)
        self._trying.show(status, view.checkpoints, view.tries)
        self._details.show(run.training.plan(), run.options(), run.folder)
        self._log.show(run.training.log())
        self._compare.show(status, view.checkpoints, view.previews, view.scores)

    def _show_offers(self, offers: dict[int, Offer]) -> None:
        self._download.refresh(offers[RESULT])
        self._compare.show_offers(offers)
        self._unreadable.text = ""
        self._actions.visible = True
        self._body.visible = True

    def _show_trouble(self, word: str, problem: str) -> None:
        self._title.show(self._name, word, "")
        self._unreadable.text = problem
        self._actions.visible = False
        self._body.visible = False

    def _build_actions(self, state: str, steps: int, has_report: bool, stoppable: bool, idle: bool) -> None:
        run = self._run
        if has_report:
            link_button("Report", report_url(run), "description", target="_blank")
        if stoppable:
            button("Stop", self._stop, "pause").set_enabled(state != "stopping")
            return
        if not run.options().get("concepts"):  # the form has room for one set of photos
            link_button("Start another like it", f"/new?like={quote(run.key)}", "content_copy")
        if state == "scoring" or not idle:
            return
        if state == "finished":
            if run.folder.native:
                self._build_longer(steps)
        elif run.folder.native and run.options():
            button("Resume", partial(self._attempt, self._resume), "play_arrow", main=True)
        else:
            ui.label("To resume it, repeat the command that started it.").classes("quiet")

    def _build_longer(self, steps: int) -> None:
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

    async def _stop(self) -> None:
        with self._refusal.catching():
            await threads.io_bound(self._run.stop)

    def _attempt(self, action: Callable[[], None]) -> None:
        with self._refusal.catching():
            action()

    def _build_details(self, plan: dict[str, str], options: dict[str, Any], folder: RunFolder) -> None:
        places = {"Output": str(folder.output)}
        if not folder.native:
            places["Run folder"] = str(folder.path)
        with card("This run"):
            with box("facts"):
                for label, text in (plan | places).items():
                    ui.label(label).classes("quiet")
                    ui.label(text)
            if options and folder.native:
                with Problem().catching():
                    command_box(native_command(Settings.from_mapping(options | {"output": folder.path})))


def _offers(folder: RunFolder, versions: list[int]) -> dict[int, Offer]:
    return {version: offer(folder, version) for version in versions}


def _title(name: str, state: str, about: str) -> None:
    ui.page_title(f"{name} · dreamtune")
    with box("line"):
        heading(name, 1)
        badge(state)
    ui.label(about).classes("quiet")


def _log(text: str) -> None:
    if text:
        with card("Log"):
            ui.label(text).classes("log")
