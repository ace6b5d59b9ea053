"""Images side by side: a column for each version of the model, a row for each prompt."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from nicegui import ui

from dreamtune.report.grids import by_prompt
from dreamtune.web.file_routes import image_url
from dreamtune.web.live_run import LiveRun
from dreamtune.web.pages.widgets import box, lazy_image


def image_table(
    run: LiveRun,
    columns: Mapping[int, Sequence[Path]],
    head: Callable[[int], Any],
    foot: Callable[[int], Any] | None = None,
) -> None:
    """A column of images for each key of `columns`. `head` and `foot` build a column's end cells from its key."""

    def cells(build: Callable[[int], Any], classes: str) -> None:
        for version in columns:
            with box(classes):
                build(version)

    with box("scroll"), box("table").style(f"--columns: {len(columns)}"):
        cells(head, "head line")
        grouped = [by_prompt(paths) for paths in columns.values()]
        for prompt in dict.fromkeys(prompt for column in grouped for prompt in column):
            ui.label(prompt).classes("across")
            rows = zip_longest(*(column.get(prompt, []) for column in grouped))
            for path in chain.from_iterable(rows):
                if path:
                    _linked(run, path, prompt)
                else:
                    ui.label("No image").classes("gap hint")
        if foot:
            cells(foot, "foot")


def image_row(run: LiveRun, paths: Sequence[Path]) -> None:
    with box("figures"):
        for prompt, files in by_prompt(paths).items():
            for path in files:
                with box("field"):
                    _linked(run, path, prompt)
                    ui.label(prompt).classes("hint")


def _linked(run: LiveRun, path: Path, prompt: str) -> None:
    with ui.link(target=image_url(run, path), new_tab=True).classes("generated"):
        lazy_image(image_url(run, path), prompt)
