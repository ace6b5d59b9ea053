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
    status = path.stat()
    stamp = digest(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    note = cache_root() / "digests" / stamp
    if not note.exists():
        with path.open("rb") as file, replacing(note, shared=True) as draft:
            draft.write_text(hashlib.file_digest(file, "sha256").hexdigest(), encoding="ascii")
    return note.read_text(encoding="ascii")
