"""Grids of images by prompt and step, thinned and shrunk so that the page stays small."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from dreamtune.data.sheets import spaced
from dreamtune.data.threads import in_threads
from dreamtune.run.folder import RunFolder

MAX_STEPS = 8
MAX_ROWS = 8
THUMBNAIL_SIZE = (256, 256)


@dataclass(frozen=True)
class Grid:
    steps: list[int]
    rows: list[tuple[str, list[str]]]  # a prompt, and its image at each step; "" where there is none


def preview_grid(run: RunFolder) -> Grid:
    previews = run.previews()
    return _grid({step: by_prompt(previews[step]) for step in spaced(list(previews), MAX_STEPS)})


def evaluation_grid(run: RunFolder, scores: Mapping[str, Any]) -> Grid:
    files = scored_images(run, scores)
    steps = set(files)
    if len(steps) > MAX_STEPS:
        steps = {scores["recommended"], *spaced(list(files), MAX_STEPS - 1)}
    return _grid({step: dict(zip(scores["prompts"], files[step], strict=True)) for step in sorted(steps)})


def scored_images(run: RunFolder, scores: Mapping[str, Any]) -> dict[int, list[list[Path]]]:
    """The files that scores.json names, by step and then by prompt. Step 0 is the base model."""
    files = {}
    for step_scores in (scores["base"], *scores["checkpoints"]):
        files[step_scores["step"]] = [[run.path / name for name in names] for names in step_scores["pictures"]]
    return files


def by_prompt(files: Sequence[Path]) -> dict[str, list[Path]]:
    """The readable images, grouped by the prompt that each records. A run may have gone on with other prompts."""
    groups: dict[str, list[Path]] = {}
    for path in files:
        prompt = _prompt(path)
        if prompt is not None:
            groups.setdefault(prompt, []).append(path)
    return groups


def data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"


def _grid(files: Mapping[int, Mapping[str, Sequence[Path]]]) -> Grid:
    """A grid with a column for each step and a row for each image of a prompt. `files` are by step and prompt."""
    rows: dict[tuple[str, int], dict[int, Path]] = {}  # by prompt and index within it, then by step
    for step, files_by_prompt in files.items():
        for prompt, paths in files_by_prompt.items():
            for index, path in enumerate(paths):
                rows.setdefault((prompt, index), {})[step] = path
    # Every prompt's first image is shown before any prompt's second.
    shown = sorted(rows, key=lambda key: key[1])[:MAX_ROWS]
    grid = Grid(list(files), [])
    for (prompt, index), paths_by_step in rows.items():
        if (prompt, index) in shown:
            thumbnails = in_threads(_thumbnail, [paths_by_step.get(step) for step in grid.steps])
            grid.rows.append((prompt, list(thumbnails)))
    return grid


def _prompt(path: Path) -> str | None:
    try:
        with Image.open(path) as image:
            return str(image.info.get("parameters", "")).partition("\nNegative prompt:")[0]
    except OSError:
        return None


def _thumbnail(path: Path | None) -> str:
    """The image as a small data URL, or "" if it is absent or unreadable."""
    if not path:
        return ""
    jpeg = BytesIO()
    try:
        with Image.open(path) as image:
            image.thumbnail(THUMBNAIL_SIZE)
            image.convert("RGB").save(jpeg, "JPEG", quality=80, subsampling=0)
    except OSError:
        return ""
    return data_url(jpeg.getvalue())
