"""Paths: as people type them, and where there is room for one more."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path

import platformdirs

from dreamtune.files.text import check_utf8


def user_path(typed: str | Path) -> Path:
    """Returns the path that the user means. Stray spaces, either slash and either Unicode form all work.

    A path that exists is taken as it is.
    """
    expanded = os.path.expanduser(typed)
    if os.path.exists(expanded):
        return Path(expanded)
    tidied = os.path.expanduser(str(typed).strip().replace("\\", "/"))
    path = Path()
    for name in Path(tidied).parts:
        forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        path /= next((form for form in forms if os.path.exists(path / form)), name)
    return path


def cache_root() -> Path:
    chosen = os.environ.get("DREAMTUNE_CACHE")
    root = user_path(chosen).absolute() if chosen else platformdirs.user_cache_path("dreamtune", False)
    check_utf8("The cache's folder, which DREAMTUNE_CACHE sets,", str(root))
    return root


def may_be_hub_id(name: str) -> bool:
    """Whether it looks like `owner/name`. If the owner is a folder here, it is a mistyped path instead."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)) and not Path(name).parent.exists()


def nearest_folder(path: Path) -> Path:
    """Returns the path if it is a folder, or else the closest one above. What is written there lands on its drive."""
    return next(folder for folder in (path, *path.parents) if os.path.isdir(folder))


def numbered(path: Path) -> Iterator[Path]:
    """Yields NAME-1, NAME-2 and so on, each with the path's extension."""
    return (path.with_stem(f"{path.stem}-{number}") for number in count(1))


def plain_or_numbered(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yields NAME, NAME-2, NAME-3 and so on, each followed by `suffix`. A dot in the name starts no extension."""
    yield path.with_name(path.name + suffix)
    for number in count(2):
        yield path.with_name(f"{path.name}-{number}{suffix}")


def is_vacant(path: Path) -> bool:
    """Whether nothing is at the path, not even a broken link."""
    return not os.path.lexists(path)


def first_free(paths: Iterable[Path], is_free: Callable[[Path], bool] = is_vacant) -> Path:
    """Returns the first of these paths that is free: by default, at which there is nothing."""
    return next(filter(is_free, paths))
