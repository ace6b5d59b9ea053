"""Writing that either happens whole or not at all, and that deletes nothing of anyone else's."""

import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from dreamtune.errors import DreamtuneError

DRAFT = ".draft-dreamtune-"
PATIENCE = (0.05, 0.2, 0.5, 1)  # seconds between tries: virus scanners and indexers let go quickly


class InUseError(DreamtuneError):
    """Windows would not replace something that another program has open, so it was written under another name."""

    def __init__(self, target: Path, written: Path) -> None:
        super().__init__(f"{target} is open in another program. The new one is {written}.")
        self.written = written


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A new folder that is removed afterwards, or by `remove_drafts` if the process is killed."""
    folder = parent / f"{DRAFT}{uuid.uuid4().hex[:8]}"
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_drafts(parent: Path, older_than_seconds: float = -1) -> None:
    for folder in parent.glob(f"{DRAFT}*"):
        with suppress(FileNotFoundError):
            if older_than_seconds < 0 or time.time() - folder.stat().st_mtime > older_than_seconds:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing(
    target: Path, workspace: Path | None = None, *, durable: bool = True, shared: bool = False
) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder. It becomes `target` only once it is whole.

    `workspace` must be on the same drive. `shared` says that whoever else writes `target` writes the same.
    """
    with scratch(workspace or target.parent) as folder:
        draft = folder / target.name
        yield draft
        if durable:
            for path in filter(Path.is_file, [draft, *draft.rglob("*")]):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        target.parent.mkdir(parents=True, exist_ok=True)
        for pause in (*PATIENCE, None):
            try:
                return _swap_folders(draft, target) if draft.is_dir() and target.is_dir() else os.replace(draft, target)
            except PermissionError:
                if shared and target.exists():
                    return
                if pause is None and not target.exists():
                    raise
                time.sleep(pause or 0)
        names = (target.with_stem(f"{target.stem}-{number}") for number in count(1))
        raise InUseError(target, draft.rename(next(name for name in names if not name.exists())))


def _swap_folders(draft: Path, target: Path) -> None:
    """What only the old folder has was put there by the user, and stays."""
    for path in filter(Path.is_file, target.rglob("*")):
        if not (kept := draft / path.relative_to(target)).exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, kept)
    # Not named as a draft until the new folder is in place: a kill between the two moves must lose nothing.
    old = target.rename(target.with_name(f".{target.name}-{uuid.uuid4().hex[:8]}"))
    try:
        draft.rename(target)
    except OSError:
        old.rename(target)
        raise
    old.rename(draft)


def remove_files(root: Path, names: Iterable[Path | str]) -> None:
    """Removes these files, then the folders that this leaves empty. One that Windows will not let go stays."""
    for path in (root / name for name in names):
        with suppress(FileNotFoundError, PermissionError):
            path.unlink()
        for folder in (folder for folder in path.parents if folder.is_relative_to(root)):
            with suppress(OSError):
                folder.rmdir()


def check_writable(folder: Path) -> None:
    try:
        with scratch(folder) as probe:
            (probe / "probe").write_bytes(b"dreamtune")
    except OSError as error:
        raise DreamtuneError(f"Cannot write into {folder} as a folder: {error.strerror}.") from error
