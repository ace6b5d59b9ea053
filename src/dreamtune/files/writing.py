"""Writing that either happens whole or not at all."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dreamtune.errors import DISK_FULL, DreamtuneError
from dreamtune.files.drafts import DRAFT, draft_folder
from dreamtune.files.paths import first_free, numbered

PATIENCE = (0.05, 0.2, 0.5, 1)  # seconds between tries: virus scanners and indexers let go quickly


@contextmanager
def naming(place: Path) -> Iterator[None]:
    """Makes the error of a failed write name this place, in place of nothing or of a draft that nobody will find."""
    try:
        yield
    except OSError as error:
        names = [str(name) for name in (error.filename, error.filename2) if name]
        unnamed_write = not names and error.errno in (*DISK_FULL, errno.EFBIG, errno.EIO)
        if unnamed_write or any(DRAFT in name for name in names):
            error.filename = str(place)
            del error.filename2
        raise


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """Yields an empty new folder. It is removed afterwards or, if the process is killed, by the next to write here."""
    with naming(parent), draft_folder(parent) as folder:
        content = folder / "content"
        content.mkdir()
        yield content


@contextmanager
def replacing(
    target: Path, workspace: Path | None = None, *, durable: bool = True, shared: bool = False
) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder. It becomes `target` only once it is whole.

    `workspace` must be on the same drive. `shared` says that whoever else writes `target` writes the same.
    """
    with naming(target), draft_folder(workspace or target.parent) as folder:
        draft = folder / target.name
        yield draft
        if durable:
            make_lasting(draft)
        target.parent.mkdir(parents=True, exist_ok=True)
        if draft.is_dir() and target.is_dir():
            target.rmdir()  # only an empty folder gives way, and on Windows not by itself
        written_by_another = shared and target.exists()
        try:
            rename(draft, target, patient=not written_by_another)
        except PermissionError:
            if not target.exists():
                raise
            if not shared:
                other = draft.rename(first_free(numbered(target)))
                raise DreamtuneError(f"{target} is open in another program. The new one is {other}.") from None


def make_lasting(path: Path) -> list[Path]:
    """Waits until the file, or every file in the folder, would outlast a power cut. Returns those files."""
    files = [file for file in (path, *path.rglob("*")) if file.is_file()]
    for file in files:
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
    return files


def rename(source: Path, target: Path, *, patient: bool = True) -> None:
    """Renames the source, replacing any file at the target.

    On Windows that fails while another program has either of them open. `patient` tries again for a moment.
    """
    pauses = PATIENCE if patient else ()
    for pause in pauses:
        with suppress(PermissionError):
            os.replace(source, target)
            return
        time.sleep(pause)
    os.replace(source, target)


def check_writable(folder: Path) -> None:
    try:
        with scratch(folder) as probe:
            (probe / "probe").write_bytes(b"dreamtune")
    except OSError as error:
        raise DreamtuneError(f"Cannot write into {folder} as a folder: {error.strerror}.") from error
