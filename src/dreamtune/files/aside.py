"""Getting files out of the way: moving them, so that no set of them is left half moved, and removing them."""

import errno
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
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
        _copy_and_remove(source, target)


def _copy_and_remove(source: Path, target: Path) -> None:
    if source.is_dir():
        with replacing(target) as draft:
            shutil.copytree(source, draft)
        shutil.rmtree(source)
    else:
        with replacing(target) as draft:
            shutil.copy2(source, draft)
        os.unlink(source)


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


def remove_files(root: Path, names: Iterable[Path | str]) -> None:
    """Removes these files, then the folders that this leaves empty. One that Windows will not let go stays."""
    for name in names:
        path = root / name
        with suppress(FileNotFoundError, PermissionError):
            path.unlink()
        for folder in path.parents:
            if folder.is_relative_to(root):
                with suppress(OSError):
                    folder.rmdir()
