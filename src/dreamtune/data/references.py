"""Finds the "before" of each image of an edit, in folders of references."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from dreamtune.data.images import EXTENSIONS
from dreamtune.data.listing import Listing, lookup_key
from dreamtune.errors import DreamtuneError


class ReferenceFolders:
    """Each folder repeats the names and subfolders of the images below `root`, with any extensions."""

    def __init__(self, folders: Sequence[Path], root: Path) -> None:
        self._folders = folders
        self._root = root
        for folder in folders:
            if not folder.is_dir():
                raise DreamtuneError(f"There is no folder of references {folder.absolute()}.")
            if folder.samefile(root):
                raise DreamtuneError(f"{folder} is the data itself. --references takes the images before the edit.")
        self._is_one = cache(lambda path: any(folder.samefile(path) for folder in folders))
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for folder in folders:
            for file in Listing(folder).files:
                if file.suffix.casefold() in EXTENSIONS and file not in self._by_stem[_stem_key(file)]:
                    self._by_stem[_stem_key(file)].append(file)

    def hold(self, file: Path) -> bool:
        """Whether a file below the root lies in one of the folders, and so is no data."""
        if not self._folders:
            return False
        return any(self._is_one(self._root / parent) for parent in file.relative_to(self._root).parents)

    def of(self, image: Path, images: Listing) -> list[Path]:
        """Returns the image's reference in each folder. Refuses a missing or an ambiguous one."""
        return [self._partner(image, folder, images) for folder in self._folders]

    def unpaired(self, images: Sequence[Path]) -> list[Path]:
        """Returns the references that have the name of none of these images."""
        paired = {_stem_key(folder / image.relative_to(self._root)) for folder in self._folders for image in images}
        files = [file for stem, files in self._by_stem.items() if stem not in paired for file in files]
        root = self._root.resolve()
        # The data may itself lie in a folder of references.
        around_data = [folder for folder in self._folders if root.is_relative_to(folder.resolve())]
        return [file for file in files if not (around_data and file.resolve().is_relative_to(root))]

    def _partner(self, image: Path, folder: Path, images: Listing) -> Path:
        place = folder / image.relative_to(self._root)
        # Where the data has both a.jpg and a.png, each takes the reference of its own extension.
        candidates = [
            file
            for file in self._by_stem.get(_stem_key(place), [])
            if images.find(image.with_suffix(file.suffix)) in (image, None)
        ]
        if not candidates:
            raise DreamtuneError(f"it has no reference: there is no image {place.with_suffix('')}.*")
        if len(candidates) > 1:
            raise DreamtuneError(f"its reference could be {' or '.join(map(str, candidates))}. Keep one")
        return candidates[0]


def _stem_key(path: Path) -> str:
    return lookup_key(path.with_suffix(""))
