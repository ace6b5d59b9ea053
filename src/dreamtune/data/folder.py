"""Finds the images in a folder, and the caption that belongs to each."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

from dreamtune.data.captions import READERS, TABLES, as_captions, read_table
from dreamtune.data.examples import Entry, Skipped
from dreamtune.data.images import EXTENSIONS, read_image
from dreamtune.errors import DreamtuneError
from dreamtune.files import read_text
from dreamtune.settings import Concept

LITTER = re.compile(
    r"\..*|~\$.*|__macosx|__pycache__|@eadir|@recycle|#recycle|#snapshot|\$recycle\.bin|system volume information"
    r"|(eh)?thumbs\.db|desktop\.ini|icon\r|.*:zone\.identifier",
    re.IGNORECASE,
)
SPLITS = {"train", "test", "val", "valid", "validation"}
SIDE_CARS = (".txt", ".caption")
MASK_LABEL = "-masklabel"  # as OneTrainer names them
MOST_SIDE_CAR_BYTES = 10**6
EVERYTHING = Concept()


class Folder:
    """A listing, looked up as Windows and macOS would: whatever the case, slash or Unicode form."""

    def __init__(self, root: Path, concept: Concept = EVERYTHING) -> None:
        self.root, self._concept = root, concept
        self._skipped: dict[Path, Skipped] = {}
        self.files = sorted(self._walk(root, frozenset()), key=lambda path: (_plain(path), path))
        self._by_name = defaultdict(list)
        for path in self.files:
            self._by_name[_plain(path)].append(path)
        self._uses: Counter[Path] = Counter()
        wanted = list(self._wanted())
        kinds = {_suffix(kind) for kind in concept.extension} or EXTENSIONS
        self.images = [path for path in wanted if path.suffix.casefold() in kinds and not self._is_mask(path)]
        self._tables = [concept.metadata] if concept.metadata else [p for p in wanted if p.name.casefold() in TABLES]

    def entries(self) -> list[Entry]:
        self._uses.update(self.images)
        return [self._entry(path) for path in self.images]

    def captioned_entries(self) -> list[Entry]:
        from_tables, alone, entries = self.table_captions, self._concept.metadata, []
        for image in sorted(from_tables) if alone else self.images:
            found = {*from_tables.get(image, []), *(() if alone else self._side_car_captions(image))}
            if len(found) > 1:
                texts = " and ".join(repr(" | ".join(captions)) for captions in sorted(found))
                self._skip(image, f"its captions disagree: {texts}", broken=True)
            else:
                self._uses[image] += 1
                entries.append(self._entry(image, *found))
        return entries

    def skipped(self) -> list[Skipped]:
        """Every file that the entries asked for so far do not use."""
        for path in self.files:
            if path not in self._uses and path not in self._skipped:
                self._skip(path, self._why_unused(path))
        return [self._skipped[path] for path in sorted(self._skipped)]

    def shared_side_cars(self) -> list[Path]:
        return [path for path, uses in self._uses.items() if uses > 1]

    def stray_captions(self) -> list[Path]:
        """Unused files that look as if they were meant to caption these images."""
        unused = [path for path in self.files if path not in self._uses and path not in self._skipped]
        side_cars = [path for path in unused if path.suffix.casefold() in SIDE_CARS]
        tables = [path for path in unused if _is_table(path) and re.match("(?i)metadata|caption", path.name)]
        return tables + side_cars * (len(side_cars) >= max(3, len(self.images) / 2))

    def _entry(self, image: Path, captions: tuple[str, ...] = ()) -> Entry:
        mask = self._mask(image) if self._concept.mask == "files" else None
        return Entry(str(image), partial(read_image, image), captions, partial(read_image, mask) if mask else None)

    def _is_mask(self, path: Path) -> bool:
        inside = self._concept.mask_dir and path.absolute().is_relative_to(self._concept.mask_dir.absolute())
        return bool(inside) or path.stem.casefold().endswith(MASK_LABEL)

    def _mask(self, image: Path) -> Path | None:
        masks = self._masks
        stems = [masks.root / image.relative_to(self.root).with_suffix("")] * (masks is not self)
        stems += [Path(f"{stem}{MASK_LABEL}") for stem in stems or [image.with_suffix("")]]
        names = (Path(f"{stem}{suffix}") for stem in stems for suffix in (".png", *sorted(EXTENSIONS)))
        if found := next(filter(None, map(masks._find, names)), None):
            self._uses[found] = 1
        return found

    @cached_property
    def _masks(self) -> "Folder":
        if (folder := self._concept.mask_dir) and not folder.is_dir():
            raise DreamtuneError(f"There is no folder of masks {folder.absolute()}.")
        return Folder(folder) if folder else self

    def _walk(self, folder: Path, above: frozenset[Path]) -> Iterator[Path]:
        """Follows links, but never round in a circle."""
        if (real := folder.resolve()) in above:
            return
        for item in list(os.scandir(folder)):
            if LITTER.fullmatch(item.name):
                self._skip(Path(item), "hidden, or left by the system", litter=True)
            else:
                yield from self._walk(Path(item), above | {real}) if item.is_dir() else [Path(item)]

    def _wanted(self) -> Iterator[Path]:
        root, split = self.root, self._concept.dataset_split
        if not (has_splits := (root / split).is_dir()) and split != "train":
            raise DreamtuneError(f"{root} has no subfolder for the split {split}.")
        for path in self.files:
            if has_splits and path.parts[len(root.parts)].casefold() in SPLITS - {split}:
                self._skip(path, f"outside the {split} split")
            elif self._concept.skip_subfolders and path.parent != root:
                self._skip(path, "in a subfolder")
            else:
                yield path

    def _why_unused(self, path: Path) -> str:
        suffix = path.suffix.casefold()
        if suffix in EXTENSIONS and self._is_mask(path):
            return "the mask of no image" if self._concept.mask == "files" else "a mask, used only with --mask files"
        if suffix in EXTENSIONS:
            return "not named in the table" if self._concept.metadata else "not of a chosen --extension"
        if suffix in SIDE_CARS or _is_table(path):
            if self._concept.ignore_captions:
                return "captions are being ignored"
            return "a table is read only if --metadata names it" if _is_table(path) else "the caption of no image"
        return "not a kind of image that dreamtune reads"

    def _skip(self, path: Path, reason: str, *, broken: bool = False, litter: bool = False) -> None:
        self._skipped[path] = Skipped(str(path), reason.removeprefix(str(path)).lstrip(":, "), broken, litter)

    def _find(self, path: Path) -> Path | None:
        matches = self._by_name.get(_plain(path), [])
        return path if path in matches else next(iter(matches), None)

    def side_cars(self, image: Path) -> list[Path]:
        """The chosen extension is a preference: an image that lacks it still gets the caption it has."""
        chosen = self._concept.caption_extension
        found: list[Path] = []
        # Notepad adds .txt to a name that Explorer already shows without it.
        for suffixes in ([_suffix(chosen)] if chosen else [], (*SIDE_CARS, ".txt.txt")):
            names = [stem + suffix for stem in (image.stem, image.name) for suffix in suffixes]
            found = found or [path for name in names if (path := self._find(image.with_name(name)))]
        return found

    def _side_car_captions(self, image: Path) -> Iterator[tuple[str, ...]]:
        for path in self.side_cars(image):
            self._uses[path] += 1
            try:
                yield as_captions(read_text(path, MOST_SIDE_CAR_BYTES))
            except (DreamtuneError, OSError) as error:
                self._skip(path, str(error), broken=True)

    @cached_property
    def table_captions(self) -> dict[Path, list[tuple[str, ...]]]:
        concept, captions = self._concept, defaultdict(list)
        if concept.caption_column and not self._tables:
            raise DreamtuneError(f"--caption-column needs one of {', '.join(TABLES)} in {self.root}.")
        for table in self._tables:
            self._uses[table] += 1
            try:
                rows = read_table(table, concept)
            except DreamtuneError as error:
                self._skip(table, str(error), broken=True)
                continue
            for name, texts in rows:
                path = (self.root if concept.metadata else table.parent) / name.replace("\\", "/")
                if (image := self._find(path)) and image.suffix.casefold() in EXTENSIONS:
                    captions[image].append(texts)
                else:
                    self._skip(path, f"{table.name} names it, but there is no such image", broken=True)
        return captions


def _is_table(path: Path) -> bool:
    return bool({suffix.casefold() for suffix in path.suffixes} & {*READERS, ".xlsx", ".tsv"})


def _suffix(extension: str) -> str:
    return "." + extension.lstrip(".").casefold()


def _plain(path: Path) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path.as_posix())).casefold()
