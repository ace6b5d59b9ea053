"""Grids of prompts by step, thinned and shrunk so that the page stays small."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from dreamtune.data.examples import in_threads
from dreamtune.data.sheets import spaced
from dreamtune.run.folder import RunFolder

MOST_STEPS, MOST_ROWS, SIDE = 8, 8, 256


@dataclass(frozen=True)
class Grid:
    steps: list[int]
    rows: list[tuple[str, list[str]]]  # a prompt, and its image at each step; "" where there is none


def preview_grid(run: RunFolder) -> Grid:
    previews = run.previews()
    return _grid({step: by_prompt(previews[step]) for step in spaced(list(previews), MOST_STEPS)})


def by_prompt(pictures: Sequence[Path]) -> dict[str, list[Path]]:
    """A run may be continued with other prompts, so each image is asked for its own."""
    found: dict[str, list[Path]] = {}
    for path in pictures:
        if (prompt := _prompt(path)) is not None:
            found.setdefault(prompt, []).append(path)
    return found


def evaluation_grid(run: RunFolder, scores: Mapping[str, Any]) -> Grid:
    rows = {row["step"]: row["pictures"] for row in (scores["base"], *scores["checkpoints"])}
    steps = rows if len(rows) <= MOST_STEPS else {scores["recommended"], *spaced(list(rows), MOST_STEPS - 1)}
    return _grid(
        {
            step: {
                text: [run.path / x for x in names] for text, names in zip(scores["prompts"], rows[step], strict=True)
            }
            for step in sorted(steps)
        }
    )


def embedded(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"


def _grid(columns: Mapping[int, Mapping[str, Sequence[Path]]]) -> Grid:
    found = [
        {(prompt, index): path for prompt, paths in column.items() for index, path in enumerate(paths)}
        for column in columns.values()
    ]
    cells = list(dict.fromkeys(cell for column in found for cell in column))
    # Every prompt's first image comes before any prompt's second.
    shown = sorted(sorted(cells, key=lambda cell: cell[1])[:MOST_ROWS], key=cells.index)
    rows = [(cell[0], list(in_threads(_thumbnail, [column.get(cell) for column in found]))) for cell in shown]
    return Grid(list(columns), rows)


def _prompt(path: Path) -> str | None:
    try:
        with Image.open(path) as image:
            return str(image.info.get("parameters", "")).partition("\nNegative prompt:")[0]
    except OSError:
        return None


def _thumbnail(path: Path | None) -> str:
    if not path:
        return ""
    try:
        with Image.open(path) as image:
            image.thumbnail((SIDE, SIDE))
            image.convert("RGB").save(jpeg := BytesIO(), "JPEG", quality=80, subsampling=0)
    except OSError:
        return ""
    return embedded(jpeg.getvalue())
