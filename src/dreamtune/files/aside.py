"""Moving files out of the way, so that none is overwritten and no set of them is left half moved."""

import errno
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from dreamtune.files.writing import rename, replacing


def move(source: Path, target: Path) -> None:
    """Moves a file or a folder, also to another drive. It replaces a file that is at the target."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with replacing(target) as draft:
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
