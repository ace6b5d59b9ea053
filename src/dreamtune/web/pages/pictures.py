"""Pictures side by side: a column for each version of the model, a row for each prompt."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nicegui import ui

from dreamtune.web.files import file_url
from dreamtune.web.pages.parts import box, picture
from dreamtune.web.run import Run, prompt_of


def step_name(step: int) -> str:
    return f"Step {step:,}" if step else "Before"


def spread(steps: Sequence[int], most: int) -> list[int]:
    """Evenly spaced, with the first and the last."""
    return sorted({steps[round(place * (len(steps) - 1) / (most - 1))] for place in range(most)}) if steps else []


def picture_table(
    run: Run,
    columns: Mapping[int, Sequence[Path]],
    head: Callable[[int], Any],
    foot: Callable[[int], Any] | None = None,
) -> None:
    def cells(draw: Callable[[int], Any], classes: str) -> None:
        for version in columns:
            with box(classes):
                draw(version)

    with box("scroll"), box("table").style(f"--columns: {len(columns)}"):
        cells(head, "head line")
        above = None
        for row in range(max(map(len, columns.values()))):
            paths = [column[row] if column[row:] else None for column in columns.values()]
            prompt = prompt_of([*filter(None, paths)][-1])
            if prompt != above:
                ui.label(above := prompt).classes("across")
            for path in paths:
                if path:
                    _linked(run, path, prompt)
                else:
                    ui.label("No picture").classes("gap hint")
        if foot:
            cells(foot, "foot")


def picture_row(run: Run, paths: Sequence[Path]) -> None:
    with box("figures"):
        for path, prompt in zip(paths, map(prompt_of, paths), strict=True):
            with box("field"):
                _linked(run, path, prompt)
                ui.label(prompt).classes("hint")


def _linked(run: Run, path: Path, prompt: str) -> None:
    with ui.link(target=file_url(run, path), new_tab=True).classes("drawn"):
        picture(file_url(run, path), prompt)
