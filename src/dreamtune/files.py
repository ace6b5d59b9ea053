"""Reading and writing files safely."""

import hashlib
import json
import os
import re
import shutil
import tomllib
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
import webencodings

from dreamtune.errors import DreamtuneError

T = TypeVar("T")

DRAFT_SUFFIX = ".dreamtune-draft"


def cache_root() -> Path:
    chosen = os.environ.get("DREAMTUNE_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("dreamtune", False)


def read_text(path: Path) -> str:
    """UTF-8, or whatever a byte-order mark declares."""
    try:
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise DreamtuneError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    return text


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return _without_escapes(path, tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        hint = " Put Windows paths in 'single quotes'." if "\\" in text else ""
        raise DreamtuneError(f"{path} is not valid TOML: {error}.{hint}") from error


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return _without_escapes(path, json.loads(text))
    except json.JSONDecodeError as error:
        hint = " Write Windows paths with forward slashes." if "\\" in text else ""
        raise DreamtuneError(f"{path} is not valid JSON: {error}.{hint}") from error


def read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    try:
        content = yaml.safe_load(read_text(path)) or {}
    except yaml.YAMLError as error:
        raise DreamtuneError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise DreamtuneError(f"{path} must hold a YAML mapping.")
    return _without_escapes(path, content)


def _without_escapes(path: Path, content: T) -> T:
    """All three formats read "D:\\new\\toy" without complaint, as a line break and a tab."""
    for item in content.values() if isinstance(content, dict) else content if isinstance(content, list) else ():
        _without_escapes(path, item)
    if isinstance(content, str) and re.match(
        r"(?:[A-Za-z]:|\.{1,2})(?:\\[^\\]*)*[\x00-\x1f]|[\w.-]+[\x08\t\x0c\r]\S*$", content
    ):
        raise DreamtuneError(f"{path}: backslashes were read as escapes in {content!r}. Use forward slashes.")
    return content


def check_format(path: Path, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise DreamtuneError(f"{path} has format {found!r}, which this dreamtune cannot read. Upgrade dreamtune.")


@contextmanager
def replacing(target: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a path at which to write a file or a folder. It becomes `target` only once it is whole."""
    with scratch(target.parent) as draft, scratch(target.parent) as old:
        yield draft
        if durable:
            for path in filter(Path.is_file, [draft, *draft.rglob("*")]):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
        if draft.is_dir() and target.is_dir():
            target.rename(old)
        draft.replace(target)


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """An unused path in the folder. Whatever is left there afterwards is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".{uuid.uuid4().hex[:12]}{DRAFT_SUFFIX}"
    try:
        yield path
    finally:
        remove(path)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def check_writable(folder: Path) -> None:
    try:
        with scratch(folder) as probe:
            probe.touch()
    except OSError as error:
        raise DreamtuneError(f"Cannot write into {folder} as a folder: {error.strerror}.") from error


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    """SHA-256 of the content. Weights run to gigabytes, so the answer is kept until the file is touched."""
    status = path.stat()
    stamp = digest(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    note = cache_root() / "digests" / stamp
    if not note.exists():
        with path.open("rb") as file, replacing(note) as draft:
            draft.write_text(hashlib.file_digest(file, "sha256").hexdigest(), encoding="ascii")
    return note.read_text(encoding="ascii")


def may_be_hub_id(name: str) -> bool:
    """`owner/name`, unless the owner is a folder here, which makes it a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not Path(name).parent.exists()
