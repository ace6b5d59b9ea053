"""Hugging Face datasets: from the Hub, from `save_to_disk`, or as Parquet files."""

import glob
from functools import partial
from pathlib import Path
from typing import Any

import datasets

from dreamtune.data.captions import CAPTION_COLUMNS, as_captions, caption_column, find_column
from dreamtune.data.examples import Entry
from dreamtune.errors import DreamtuneError, first_line
from dreamtune.runtime.libraries import offline
from dreamtune.settings import Settings


def dataset_entries(settings: Settings) -> list[Entry]:
    dataset = _load(settings.data, settings.dataset_config)
    column = _image_column(dataset, settings)
    # Left encoded, so that these images go through the same decoder as files do.
    images = dataset.select_columns(column).cast_column(column, datasets.Image(decode=False))
    uncaptioned = not settings.caption_column and not find_column(dataset.column_names, CAPTION_COLUMNS)
    if settings.ignore_captions or (uncaptioned and settings.prompt):
        captions: list[tuple[str, ...]] = [()] * len(dataset)
    else:
        texts = dataset[caption_column(settings.data, dataset.column_names, settings.caption_column)]
        captions = [as_captions(text) for text in texts[:]]
    return [
        Entry(f"{settings.data}, row {row}", partial(_read, images, column, row), texts)
        for row, texts in enumerate(captions)
    ]


def _load(data: str, config: str | None) -> Any:
    path = Path(data)
    try:
        if not path.exists():
            return datasets.load_dataset(data, config, split="train")
        with offline():
            if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
                saved = datasets.load_from_disk(data)
                return saved["train"] if isinstance(saved, datasets.DatasetDict) else saved
            if path.is_file() or glob.has_magic(data):  # the library reads brackets in a folder's name as a pattern
                return datasets.load_dataset("parquet", data_files=_train_shards(path), split="train")
            return datasets.load_dataset(data, config, split="train")
    except Exception as error:  # the library raises a dozen unrelated kinds
        problem = (
            "cannot be read as a dataset" if path.exists() else "is not a folder here, and the Hub did not supply it"
        )
        raise DreamtuneError(f"{data} {problem}: {first_line(error)}") from error


def _train_shards(path: Path) -> list[str]:
    shards = [path] if path.is_file() else sorted(path.rglob("*.parquet"))
    shards = [shard for shard in shards if "train" in str(shard.relative_to(path))] or shards
    if len({shard.parent for shard in shards}) != 1:
        raise ValueError("give the one folder that holds its Parquet files, or take the brackets out of the path")
    return [glob.escape(str(shard)) for shard in shards]


def _image_column(dataset: Any, settings: Settings) -> str:
    pictures = [name for name, kind in dataset.features.items() if isinstance(kind, datasets.Image)]
    wanted = [settings.image_column] if settings.image_column else pictures if len(pictures) == 1 else ["image"]
    column = find_column(pictures, wanted)
    if column is None:
        raise DreamtuneError(
            f"Choose the images of {settings.data} with --image-column. "
            f"Its columns that hold images: {', '.join(pictures) or 'none'}."
        )
    return column


def _read(images: Any, column: str, row: int) -> bytes:
    image = images[row][column]
    if image["bytes"]:
        return bytes(image["bytes"])
    with datasets.utils.file_utils.xopen(image["path"], "rb") as file:  # the path may lead into an archive
        return bytes(file.read())
