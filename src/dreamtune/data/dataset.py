"""Whatever the user named as data, as checked examples that each have a caption."""

from dataclasses import dataclass, replace
from pathlib import Path

from dreamtune.data.examples import Entry, Example, inspect
from dreamtune.data.folder import SIDE_CARS, Folder
from dreamtune.data.images import EXTENSIONS
from dreamtune.errors import DreamtuneError, counted, listed
from dreamtune.events import Reporter
from dreamtune.files import digest, may_be_hub_id
from dreamtune.settings import Settings

DATASET_SUFFIXES = {".parquet", ".arrow"}


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    captioned: int  # how many brought a caption of their own

    def digest(self) -> str:
        return digest([(example.digest, example.entry.captions) for example in self.examples])


def read_dataset(settings: Settings, reporter: Reporter) -> Dataset:
    entries = _find(settings, reporter)
    if not entries:
        kinds = ", ".join(sorted(EXTENSIONS))
        raise DreamtuneError(
            f"There are no images in {settings.data} or its subfolders. These count as images: {kinds}."
        )
    captioned = sum(any(entry.captions) for entry in entries)
    if settings.prompt:
        entries = [entry if any(entry.captions) else replace(entry, captions=(settings.prompt,)) for entry in entries]
        if captioned == len(entries):
            reporter.say("Every image has a caption, so --prompt is not used. --ignore-captions trains on it instead.")
    elif not captioned:
        raise DreamtuneError('The images have no captions. Say what they show: --prompt "a photo of sks dog"')
    elif bare := [entry.name for entry in entries if not entry.captions]:
        raise DreamtuneError(f"Give --prompt, or a caption for {counted(len(bare), 'image')} with none:{listed(bare)}")
    return Dataset(inspect(entries, reporter), captioned)


def _find(settings: Settings, reporter: Reporter) -> list[Entry]:
    path = Path(settings.data)
    if path.is_dir():
        folder = Folder(path)
        if folder.images or not any(file.suffix in DATASET_SUFFIXES for file in folder.files):
            return _folder_entries(folder, settings, reporter)
    elif path.exists() and path.suffix != ".parquet":
        raise DreamtuneError(f"{path} is a file. Give the folder that holds the images.")
    elif not path.exists() and not may_be_hub_id(settings.data):
        raise DreamtuneError(f"There is no folder {path.absolute()}.")
    from dreamtune.data.hugging_face import dataset_entries

    return dataset_entries(settings)


def _folder_entries(folder: Folder, settings: Settings, reporter: Reporter) -> list[Entry]:
    if settings.image_column or settings.dataset_config:
        raise DreamtuneError(
            "--image-column and --dataset-config are for Hugging Face datasets, not folders of images."
        )
    entries = folder.entries() if settings.ignore_captions else folder.captioned_entries(settings.caption_column)
    unused = [name for name in folder.unused() if not (settings.ignore_captions and name.endswith(SIDE_CARS))]
    if unused:
        reporter.say(f"Not used as an image or a caption:{listed(unused, most=5)}")
    return entries
