"""Writing that either happens whole or not at all, and that deletes nothing of anyone else's."""

import errno
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import tomli_w

from dreamtune.errors import DISK_FULL, DreamtuneError
from dreamtune.files.paths import first_free, numbered

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

DRAFT = ".draft-dreamtune-"
LOCK = ".draft-lock"  # inside each draft, and held for as long as its writer lives
LISTED_A_WRITE = 100  # how many of a folder's entries the search for dead drafts may list, on average, for one write
MOST_RACES_LOST = 100
BY_NUMBER = {r"\b": r"\u0008", r"\t": r"\u0009", r"\n": r"\u000a", r"\f": r"\u000c", r"\r": r"\u000d"}
PATIENCE = (0.05, 0.2, 0.5, 1)  # seconds between tries: virus scanners and indexers let go quickly

_own_drafts: set[str] = set()
_writes_until_search: dict[Path, int] = {}  # of the folders that are too large to list at every write


@contextmanager
def naming(place: Path) -> Iterator[None]:
    """Has a failed write name this place. The system's error names nothing, or a draft that nobody will find."""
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
    with naming(parent), _draft_folder(parent) as folder:
        content = folder / "content"
        content.mkdir()
        yield content


def remove_drafts(folder: Path) -> None:
    """Removes the drafts in it whose writers have died."""
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for draft in (folder / name for name in names if name.startswith(DRAFT) and name not in _own_drafts):
        with suppress(OSError):  # it is in use, has just gone, or is another user's
            if not draft.is_symlink():
                _remove_draft(draft, _locked(draft, strictly=True))
    if writes := len(names) // LISTED_A_WRITE:
        _writes_until_search[folder] = writes


@contextmanager
def _draft_folder(parent: Path) -> Iterator[Path]:
    """Yields a new hidden folder that holds only its lock."""
    if writes := _writes_until_search.pop(parent, 0):
        _writes_until_search[parent] = writes - 1
    else:
        remove_drafts(parent)
    for races_lost in count():
        with ExitStack() as stack:
            folder = parent / f"{DRAFT}{uuid.uuid4().hex[:8]}"
            _own_drafts.add(folder.name)
            stack.callback(_own_drafts.discard, folder.name)
            folder.mkdir(parents=True)
            try:
                lock = _locked(folder, strictly=False)
            except OSError:  # before it was locked, another process may have taken it for dead
                shutil.rmtree(folder, ignore_errors=True)
                if races_lost == MOST_RACES_LOST:
                    raise
                continue
            stack.callback(_remove_draft, folder, lock)
            yield folder
            return


def _locked(draft: Path, *, strictly: bool) -> BinaryIO:
    """The draft's lock file, held until it is closed. Raises OSError if it is taken or gone.

    Some network drives have no locks. There, writing goes on, and no draft is `strictly` known to be dead.
    """
    with ExitStack() as stack:
        lock = stack.enter_context((draft / LOCK).open("ab", buffering=0))
        try:
            if sys.platform == "win32":
                msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if strictly or isinstance(error, BlockingIOError | PermissionError):
                raise
        (draft / LOCK).stat()  # whoever held it last may have removed it
        stack.pop_all()
    return lock


def _remove_draft(draft: Path, lock: BinaryIO) -> None:
    with lock:
        shutil.rmtree(draft, ignore_errors=True)
    # Windows and NFS keep a folder while a file in it is open.
    with suppress(OSError):
        if sys.platform == "win32":
            (draft / LOCK).unlink()
        draft.rmdir()


@contextmanager
def replacing(
    target: Path, workspace: Path | None = None, *, durable: bool = True, shared: bool = False
) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder. It becomes `target` only once it is whole.

    `workspace` must be on the same drive. `shared` says that whoever else writes `target` writes the same.
    """
    with naming(target), _draft_folder(workspace or target.parent) as folder:
        draft = folder / target.name
        yield draft
        if durable:
            make_lasting(draft)
        target.parent.mkdir(parents=True, exist_ok=True)
        if draft.is_dir() and target.is_dir():
            target.rmdir()  # only an empty folder gives way, and on Windows not by itself
        try:
            rename(draft, target, patient=not (shared and target.exists()))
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
    """Replaces a file at the target. On Windows that fails while another program has either of them open."""
    for pause in PATIENCE if patient else ():
        with suppress(PermissionError):
            os.replace(source, target)
            return
        time.sleep(pause)
    os.replace(source, target)


def write_toml(path: Path, values: Mapping[str, Any]) -> None:
    """Spells control characters by number, which `read_toml` never takes for the backslashes of a Windows path."""
    text = re.sub(r"\\.", lambda escape: BY_NUMBER.get(escape[0], escape[0]), tomli_w.dumps(values))
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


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
