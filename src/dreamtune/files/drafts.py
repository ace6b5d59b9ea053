"""Hidden folders for unfinished work. Each is locked while its writer lives, so that others can remove dead ones."""

import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

DRAFT = ".draft-dreamtune-"
LOCK = ".draft-lock"  # inside each draft
ENTRIES_PER_WRITE = 100  # how many of a folder's entries the search for dead drafts may list, on average
MAX_RACES_LOST = 100

_live_drafts: set[str] = set()  # the names of this process's
_writes_until_search: dict[Path, int] = {}  # of the folders that are too large to list at every write


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yields a new hidden folder that holds only its lock, and removes it afterwards."""
    if writes := _writes_until_search.pop(parent, 0):
        _writes_until_search[parent] = writes - 1
    else:
        remove_drafts(parent)
    for races_lost in count():
        with ExitStack() as stack:
            folder = parent / f"{DRAFT}{uuid.uuid4().hex[:8]}"
            _live_drafts.add(folder.name)
            stack.callback(_live_drafts.discard, folder.name)
            folder.mkdir(parents=True)
            try:
                lock = _locked(folder, strictly=False)
            except OSError:  # before it was locked, another process may have taken it for dead
                shutil.rmtree(folder, ignore_errors=True)
                if races_lost == MAX_RACES_LOST:
                    raise
                continue
            stack.callback(_remove_draft, folder, lock)
            yield folder
            return


def remove_drafts(folder: Path) -> None:
    """Removes the folder's drafts whose writers have died."""
    try:
        names = os.listdir(folder)
    except OSError:
        return
    drafts = [folder / name for name in names if name.startswith(DRAFT) and name not in _live_drafts]
    for draft in drafts:
        with suppress(OSError):  # it is in use, has just gone, or is another user's
            if not draft.is_symlink():
                _remove_draft(draft, _locked(draft, strictly=True))
    if writes := len(names) // ENTRIES_PER_WRITE:
        _writes_until_search[folder] = writes


def _locked(draft: Path, *, strictly: bool) -> BinaryIO:
    """Returns the draft's lock file, held until it is closed. Raises OSError if it is taken or gone.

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
