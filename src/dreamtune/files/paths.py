"""Paths: as people type them, and where there is room for one more."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import platformdirs

from dreamtune.errors import check_utf8


def user_path(typed: str | Path) -> Path:
    """A path that exists is taken as it is. Otherwise stray spaces, either slash and either Unicode form all work."""
    if os.path.exists(text := os.path.expanduser(typed)):
        return Path(text)
    path = Path()
    for name in Path(os.path.expanduser(str(typed).strip().replace("\\", "/"))).parts:
        forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        path /= next((form for form in forms if os.path.exists(path / form)), name)
    return path


def cache_root() -> Path:
    chosen = os.environ.get("DREAMTUNE_CACHE")
    root = user_path(chosen).absolute() if chosen else platformdirs.user_cache_path("dreamtune", False)
    check_utf8("The cache's folder, which DREAMTUNE_CACHE sets,", str(root))
    return root


def may_be_hub_id(name: str) -> bool:
    """`owner/name`, unless the owner is a folder here, which makes it a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not Path(name).parent.exists()


def numbered(path: Path, first: int = 1) -> Iterator[Path]:
    """Yields NAME-1, NAME-2 and so on, each with the path's extension."""
    return (path.with_stem(f"{path.stem}-{number}") for number in count(first))


def first_free(paths: Iterable[Path]) -> Path:
    """The first of these paths at which there is nothing."""
    return next(path for path in paths if not os.path.lexists(path))


def nearest_folder(path: Path) -> Path:
    """The path if it is a folder, or else the closest one above it. What is written at the path lands on its drive."""
    return next(folder for folder in (path, *path.parents) if os.path.isdir(folder))
