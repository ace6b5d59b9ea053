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

LITTER = {"__macosx", "@eadir", "#recycle", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"}
HELD_OUT_SPLITS = {"test", "val", "valid", "validation"}
SIDE_CARS = (".txt", ".caption")


class Folder:
    """A listing, looked up as Windows and macOS would: whatever the case, slash or Unicode form."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = sorted(_walk(root, frozenset()), key=lambda path: (_plain(path), path))
        held_out = HELD_OUT_SPLITS if (root / "train").is_dir() else set()
        wanted = [path for path in self.files if path.relative_to(root).parts[0].casefold() not in held_out]
        self.images = [path for path in wanted if path.suffix.casefold() in EXTENSIONS]
        self.tables = [path for path in wanted if path.name.casefold() in TABLES]
        self._used = {*self.images, *self.tables}
        self._by_name = defaultdict(list)
        for path in self.files:
            self._by_name[_plain(path)].append(path)

    def entries(self) -> list[Entry]:
        return [Entry(str(path), path.read_bytes) for path in self.images]

    def captioned_entries(self, column: str | None) -> list[Entry]:
        from_tables = self._table_captions(column)
        entries = []
        for image in self.images:
            found = {*self._side_car_captions(image), *from_tables.get(image, [])}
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

    def _side_car_captions(self, image: Path) -> Iterator[tuple[str, ...]]:
        for stem in (image.stem, image.name):
            for suffix in SIDE_CARS:
                if side_car := self._find(image.with_name(stem + suffix)):
                    self._used.add(side_car)
                    yield as_captions(read_text(side_car))

    def _table_captions(self, column: str | None) -> dict[Path, list[tuple[str, ...]]]:
        if column and not self.tables:
            raise DreamtuneError(f"--caption-column needs one of {', '.join(TABLES)} in {self.root}.")
        captions, images = defaultdict(list), set(self.images)
        for table in self.tables:
            missing = []
            for name, texts in read_table(table, column):
                image = self._find(table.parent / name.replace("\\", "/"))
                if image is None or image not in images:
                    missing.append(name)
                else:
                    captions[image].append(texts)
            if missing:
                raise DreamtuneError(f"{table} names {counted(len(missing), 'missing image')}:{listed(missing)}")
        return captions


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
