"""Moving files out of the way, so that none is overwritten and no set of them is left half moved."""

import errno
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from dreamtune.files import writing


def numbered(path: Path, first: int = 1) -> Iterator[Path]:
    """Yields NAME-1, NAME-2 and so on, each with the path's extension."""
    return (path.with_stem(f"{path.stem}-{number}") for number in count(first))


def first_free(paths: Iterable[Path]) -> Path:
    """The first of these paths at which there is nothing."""
    return next(path for path in paths if not os.path.lexists(path))


def nearest_folder(path: Path) -> Path:
    """The path if it is a folder, or else the closest one above it. What is written at the path lands on its drive."""
    return next(folder for folder in (path, *path.parents) if os.path.isdir(folder))


def move(source: Path, target: Path) -> None:
    """Moves a file or a folder, also to another drive. It replaces a file that is at the target."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        for pause in writing.PATIENCE:
            with suppress(PermissionError):
                return os.replace(source, target)
            time.sleep(pause)
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with writing.replacing(target) as draft:
            (shutil.copytree if source.is_dir() else shutil.copy2)(source, draft)
        (shutil.rmtree if source.is_dir() else os.unlink)(source)


def move_all(targets: Mapping[Path, Path]) -> None:
    """Moves each file to its target. If one cannot be moved, those before it go back."""
    moved: list[Path] = []
    try:
        for source, target in targets.items():
            move(source, target)
            moved.append(source)
    except OSError:
        for source in reversed(moved):
            move(targets[source], source)
        raise
