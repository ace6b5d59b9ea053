"""Names for content."""

import hashlib
import json
from pathlib import Path

from dreamtune.files.paths import cache_root
from dreamtune.files.writing import replacing


def digest(*parts: object) -> str:
    """Returns the SHA-256 of the parts as JSON. Runs store it, so it must never change."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """Returns the SHA-256 of the content. Weights run to gigabytes, so it is cached until the file is touched."""
    note = _note_of(path)
    if not note.exists():
        with path.open("rb") as file, replacing(note, shared=True) as draft:
            draft.write_text(hashlib.file_digest(file, "sha256").hexdigest(), encoding="ascii")
    return note.read_text(encoding="ascii")


def note_digest(path: Path, sha256: str) -> None:
    """Tells `file_digest` the SHA-256 of a file as it is now, so that it need not read it."""
    with replacing(_note_of(path), shared=True) as draft:
        draft.write_text(sha256, encoding="ascii")


def _note_of(path: Path) -> Path:
    status = path.stat()
    stamp = digest(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return cache_root() / "digests" / stamp
