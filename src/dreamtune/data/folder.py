"""Finds the images in a folder, and the caption that belongs to each."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from dreamtune.data.captions import TABLES, as_captions, read_table
from dreamtune.data.examples import Entry
from dreamtune.data.images import EXTENSIONS
from dreamtune.errors import DreamtuneError, counted, listed
from dreamtune.files import read_text
from dreamtune.settings import Concept

LITTER = {"__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"}
SPLITS = {"train", "test", "val", "valid", "validation"}
SIDE_CARS = (".txt", ".caption")
EVERYTHING = Concept()


class Folder:
    """A listing, looked up as Windows and macOS would: whatever the case, slash or Unicode form."""

    def __init__(self, root: Path, concept: Concept = EVERYTHING) -> None:
        self.root, self._concept = root, concept
        self.files = sorted(_walk(root, frozenset()), key=lambda path: (_plain(path), path))
        split = (root / concept.dataset_split).is_dir()
        if not split and concept.dataset_split != "train":
            raise DreamtuneError(f"{root} has no subfolder for the split {concept.dataset_split}.")
        held_out = SPLITS - {concept.dataset_split} if split else set()
        wanted = [
            path
            for path in self.files
            if path.parts[len(root.parts)].casefold() not in held_out
            and (path.parent == root or not concept.skip_subfolders)
        ]
        kinds = {_suffix(kind) for kind in concept.extension} or EXTENSIONS
        self.images = [path for path in wanted if path.suffix.casefold() in kinds]
        self._tables = [concept.metadata] if concept.metadata else [p for p in wanted if p.name.casefold() in TABLES]
        self._used = {*self.images, *self._tables}
        self._by_name = defaultdict(list)
        for path in self.files:
            self._by_name[_plain(path)].append(path)

    def entries(self) -> list[Entry]:
        return [Entry(str(path), path.read_bytes) for path in self.images]

    def captioned_entries(self) -> list[Entry]:
        from_tables, alone, entries = self._table_captions(), self._concept.metadata, []
        if alone:
            self._used -= set(self.images) - set(from_tables)
        for image in sorted(from_tables) if alone else self.images:
            found = {*from_tables.get(image, []), *(() if alone else self._side_car_captions(image))}
            if len(found) > 1:
                texts = [" | ".join(captions) for captions in sorted(found)]
                raise DreamtuneError(f"{image} has captions that disagree. Keep one of them:{listed(texts)}")
            entries.append(Entry(str(image), image.read_bytes, *found))
        return entries

    def unused(self) -> list[str]:
        return [str(path.relative_to(self.root)) for path in self.files if path not in self._used]

    def _find(self, path: Path) -> Path | None:
        matches = self._by_name.get(_plain(path), [])
        return path if path in matches else next(iter(matches), None)

    def _side_car_captions(self, image: Path) -> list[tuple[str, ...]]:
        """The chosen extension is a preference: an image that lacks it still gets the caption it has."""
        chosen = self._concept.caption_extension
        for suffixes in ([_suffix(chosen)] if chosen else [], SIDE_CARS):
            names = [stem + suffix for stem in (image.stem, image.name) for suffix in suffixes]
            if found := [path for name in names if (path := self._find(image.with_name(name)))]:
                self._used.update(found)
                return [as_captions(read_text(path)) for path in found]
        return []

    def _table_captions(self) -> dict[Path, list[tuple[str, ...]]]:
        column = self._concept.caption_column
        if column and not self._tables:
            raise DreamtuneError(f"--caption-column needs one of {', '.join(TABLES)} in {self.root}.")
        captions = defaultdict(list)
        for table in self._tables:
            missing = []
            for name, texts in read_table(table, column):
                image = self._find((self.root if self._concept.metadata else table.parent) / name.replace("\\", "/"))
                if image is None or image.suffix.casefold() not in EXTENSIONS:
                    missing.append(name)
                else:
                    captions[image].append(texts)
            if missing:
                raise DreamtuneError(f"{table} names {counted(len(missing), 'missing image')}:{listed(missing)}")
        self._used |= set(captions)
        return captions


def _suffix(extension: str) -> str:
    return "." + extension.lstrip(".").casefold()


def _plain(path: Path) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path.as_posix())).casefold()


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links, but never round in a circle."""
    real = folder.resolve()
    if real in above:
        return
    for item in list(os.scandir(folder)):
        if not item.name.startswith(".") and item.name.casefold() not in LITTER:
            yield from _walk(Path(item), above | {real}) if item.is_dir() else [Path(item)]
