"""Room for what would otherwise be overwritten."""

from itertools import count
from pathlib import Path


def fresh_aside(folder: Path) -> Path:
    aside = next(path for number in count(1) if not (path := folder / f"previous-{number}").exists())
    aside.mkdir()
    return aside


def move_into(aside: Path, path: Path, root: Path) -> None:
    target = aside / path.relative_to(root)
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
