"""Files that were dropped on the page. Nothing is ever overwritten."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from dreamtune.data.examples import Entry
from dreamtune.data.folder import Folder
from dreamtune.data.images import EXTENSIONS
from dreamtune.data.side_cars import CAPTION_SUFFIXES, split_side_car_name
from dreamtune.files import replacing
from dreamtune.files.paths import first_free, numbered, plain_or_numbered
from dreamtune.settings.recipes import folder_name
from dreamtune.web.album import problem_with

REMOVED = ".removed"  # hidden, so training passes over it


def split_name(name: str) -> tuple[str, str]:
    """A stem that is safe on any system, and the rest. a.jpg, a.txt and a.jpg.txt all have the stem a."""
    path = Path(re.split(r"[/\\]", name)[-1])
    stem, rest = split_side_car_name(path)
    return folder_name(stem.lstrip("~$")), rest.casefold()


def store(folder: Path, stem: str, arrived: Sequence[tuple[str, bytes]]) -> list[str]:
    """Takes the suffix and content of each file of one stem, so that renaming parts no photo from its caption.

    Returns what it refused, and why.
    """
    files = dict(arrived)
    if len(files) < len(arrived):  # names that differed only in what had to go
        return [refusal for file in arrived for refusal in store(folder, stem, [file])]
    refused = {suffix: why for suffix, content in files.items() if (why := _why_refused(suffix, content))}
    taken = {suffix: content for suffix, content in files.items() if suffix not in refused}
    name = first_free(plain_or_numbered(folder / stem), lambda path: _fits(folder, path.name, taken)).name
    if name != stem and not taken.keys() & EXTENSIONS:
        refused, taken = refused | dict.fromkeys(taken, "that photo has another caption already"), {}
    for suffix, content in taken.items():
        with replacing(folder / f"{name}{suffix}") as draft:
            draft.write_bytes(content)
    return [f"{stem}{suffix}: {reason}" for suffix, reason in refused.items()]


def remove(image: Path) -> None:
    """Sets it aside with its caption."""
    folder = Folder(image.parent)
    aside = first_free(numbered(image.parent / REMOVED / "previous"))
    aside.mkdir(parents=True)
    others = {file for other in folder.images if other != image for file in folder.side_cars(other)}
    for file in {image, *folder.side_cars(image)} - others:
        file.rename(aside / file.name)


def _why_refused(suffix: str, content: bytes) -> str:
    if suffix in EXTENSIONS:
        return problem_with(Entry("", lambda: content))
    return "" if suffix.endswith(CAPTION_SUFFIXES) else "neither a photo nor a .txt caption"


def _fits(folder: Path, stem: str, files: Mapping[str, bytes]) -> bool:
    """The same file may come again. Another photo of the same stem may not, as the two would share a caption."""
    there = {suffix: path for suffix in {*files, *EXTENSIONS} if (path := folder / f"{stem}{suffix}").exists()}
    if files.keys() & EXTENSIONS and there.keys() - files.keys():
        return False
    return all(there[suffix].read_bytes() == files[suffix] for suffix in there.keys() & files.keys())
