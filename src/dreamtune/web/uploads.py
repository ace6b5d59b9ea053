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
    """Writes the files of one stem, each given as suffix and content, and returns a line for each that it refused.

    They come together, so that renaming parts no photo from its caption.
    """
    files = dict(arrived)
    if len(files) < len(arrived):  # names that differed only in what had to go
        return [refusal for file in arrived for refusal in store(folder, stem, [file])]
    refusals = {}
    accepted = {}
    for suffix, content in files.items():
        if reason := _why_refused(suffix, content):
            refusals[suffix] = reason
        else:
            accepted[suffix] = content
    free_stem = first_free(plain_or_numbered(folder / stem), lambda path: _fits(folder, path.name, accepted)).name
    if free_stem == stem or _has_photo(accepted):
        for suffix, content in accepted.items():
            with replacing(folder / f"{free_stem}{suffix}") as draft:
                draft.write_bytes(content)
    else:
        refusals |= dict.fromkeys(accepted, "that photo has another caption already")
    return [f"{stem}{suffix}: {reason}" for suffix, reason in refusals.items()]


def remove(image: Path) -> None:
    """Moves the image and its caption to a hidden folder."""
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


def _has_photo(files: Mapping[str, bytes]) -> bool:
    return any(suffix in EXTENSIONS for suffix in files)


def _fits(folder: Path, stem: str, files: Mapping[str, bytes]) -> bool:
    """Whether the files, by suffix, can be written under this stem.

    The same file may come again. Another photo of the same stem may not, as the two would share a caption.
    """
    for suffix in {*files, *EXTENSIONS}:
        path = folder / f"{stem}{suffix}"
        if not path.exists():
            continue
        if suffix in files and path.read_bytes() != files[suffix]:
            return False
        if suffix not in files and _has_photo(files):
            return False
    return True
