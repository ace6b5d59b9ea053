"""Whatever the user named as data, as checked examples that each have a caption."""

from dataclasses import dataclass, replace
from pathlib import Path

from dreamtune.data.examples import Entry, Example, inspect
from dreamtune.data.folder import SIDE_CARS, Folder
from dreamtune.data.images import EXTENSIONS
from dreamtune.data.schedule import Stream, generator
from dreamtune.errors import DreamtuneError, counted, listed
from dreamtune.events import Reporter
from dreamtune.files import digest, may_be_hub_id
from dreamtune.settings import Concept
from dreamtune.settings.options import flag

DATASET_SUFFIXES = {".parquet", ".arrow", ".tar"}


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    captioned: int  # how many brought a caption of their own

    def digest(self) -> str:
        return digest([(example.digest, example.entry.captions) for example in self.examples])


def read_dataset(concept: Concept, seed: int, reporter: Reporter) -> Dataset:
    entries = find_entries(concept, seed, reporter)
    captioned = sum(any(entry.captions) for entry in entries)
    if (prompt := concept.prompt) is not None:
        entries = [entry if any(entry.captions) else replace(entry, captions=(prompt,)) for entry in entries]
        if captioned == len(entries):
            reporter.say(f'Every image has a caption of its own, so the prompt "{prompt}" is not used.')
    elif not captioned:
        raise DreamtuneError(f'{concept.data} has no captions. Say what it shows: --prompt "a photo of sks dog"')
    elif bare := [entry.name for entry in entries if not entry.captions]:
        raise DreamtuneError(f"Give --prompt, or a caption for {counted(len(bare), 'image')} with none:{listed(bare)}")
    return Dataset(inspect(entries, reporter), captioned)


def find_entries(concept: Concept, seed: int, reporter: Reporter) -> list[Entry]:
    if not (entries := _find(concept, reporter)):
        kinds = ", ".join(concept.extension or sorted(EXTENSIONS))
        raise DreamtuneError(f"There are no images in {concept.data}. These count as images: {kinds}.")
    chosen = generator(seed, Stream.SUBSET).permutation(len(entries))[: concept.max_images]
    return [entries[index] for index in sorted(chosen)]


def _find(concept: Concept, reporter: Reporter) -> list[Entry]:
    path = Path(concept.data).expanduser()
    if path.is_dir():
        folder = Folder(path / (concept.dataset_dir or ""), concept)
        if folder.images or not any(file.suffix in DATASET_SUFFIXES for file in folder.files):
            return _folder_entries(folder, concept, reporter)
    elif path.exists() and path.suffix != ".parquet":
        raise DreamtuneError(f"{path} is a file. Give the folder that holds the images.")
    elif not path.exists() and not may_be_hub_id(concept.data):
        raise DreamtuneError(f"There is no folder {path.absolute()}.")
    _refuse(concept, ("skip_subfolders", "extension", "caption_extension", "metadata"), "folders of images")
    from dreamtune.data.hugging_face import dataset_entries

    return dataset_entries(concept, reporter)


def _folder_entries(folder: Folder, concept: Concept, reporter: Reporter) -> list[Entry]:
    _refuse(concept, ("dataset_config",), "Hugging Face datasets")
    if concept.image_column not in (None, "image"):  # what the datasets library calls a folder's images
        _refuse(concept, ("image_column",), "Hugging Face datasets")
    entries = folder.entries() if concept.ignore_captions else folder.captioned_entries()
    if unused := [name for name in folder.unused() if not (concept.ignore_captions and name.endswith(SIDE_CARS))]:
        reporter.say(f"Not used as an image or a caption:{listed(unused, most=5)}")
    return entries


def _refuse(concept: Concept, names: tuple[str, ...], kind: str) -> None:
    for name in names:
        if getattr(concept, name):
            raise DreamtuneError(f"{flag(name)} is for {kind}, and {concept.data} is not one.")
