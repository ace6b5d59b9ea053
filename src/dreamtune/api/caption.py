"""`dreamtune caption`."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

from dreamtune.data.captions import as_captions
from dreamtune.data.dataset import refuse_broken
from dreamtune.data.examples import Example, in_threads, inspect
from dreamtune.data.folder import SIDE_CARS, Folder
from dreamtune.data.images import EXTENSIONS, decode, to_srgb
from dreamtune.errors import DreamtuneError
from dreamtune.files import check_writable, remove_drafts, replacing, user_path
from dreamtune.progress.console import reporting
from dreamtune.progress.reporter import Reporter
from dreamtune.progress.wording import counted, listed
from dreamtune.settings import Concept
from dreamtune.settings.caption import CaptionSettings

SHORT_SIDE = 1024  # large JPEGs are decoded at no less than this, which is more than captioners look at


def caption(data: str | Path = "", *, reporter: Reporter | None = None, **options: Any) -> list[Path]:
    """Captions each image that has no caption, and returns the new files. `options` are `CaptionSettings`' fields."""
    with reporting(reporter) as reporter:
        settings = CaptionSettings.from_mapping(options | {"data": data})
        if not (root := user_path(settings.data)).is_dir():
            raise DreamtuneError(f"There is no folder {root.absolute()}.")
        folder = Folder(root, Concept(caption_extension=settings.caption_extension))
        for parent in {image.parent for image in folder.images}:
            remove_drafts(parent)
        examples = _uncaptioned(folder, reporter)
        names = Counter(name for file in folder.files if file.suffix.casefold() in EXTENSIONS for name in _names(file))
        written, left = [], []
        for example, text in zip(examples, _describe(examples, settings, reporter), strict=True):
            # a.txt would caption a.png as well as a.jpg.
            image = Path(example.entry.name)
            path = image.with_name(f"{image.stem if names[_names(image)[0]] == 1 else image.name}.txt")
            if not text.strip() or os.path.lexists(path):
                left.append(f"{image}: {f'{path.name} is in the way' if text.strip() else 'the model said nothing'}")
                continue
            with replacing(path) as draft:
                draft.write_text(as_captions(f"{settings.prefix} {text}")[0] + "\n", encoding="utf-8")
            written.append(path)
        if left:
            reporter.say(f"Not captioned:{listed(left)}")
        had = counted(len(folder.images) - len(examples), "image")
        reporter.say(f"Wrote {counted(len(written), 'caption')}. {had} had one already.")
        return written


def _uncaptioned(folder: Folder, reporter: Reporter) -> list[Example]:
    """An empty caption counts as one. So might any that cannot be read, so those stop the command."""
    entries = folder.captioned_entries()
    if not folder.images:
        raise DreamtuneError(f"There are no images in {folder.root}.")
    if tables := [path for path in folder.stray_captions() if path.suffix.casefold() not in SIDE_CARS]:
        advice = "Train with --metadata to use it, or move it away to have new ones written."
        raise DreamtuneError(f"{tables[0]} seems to hold captions already. {advice}")
    examples, broken = inspect([entry for entry in entries if not entry.captions], reporter, "Reading images")
    refuse_broken([*folder.skipped(), *broken])
    if examples:
        check_writable(folder.root)
    return examples


def _names(image: Path) -> tuple[str, str]:
    """What a side-car's name may begin with."""
    stem, name = (normalize("NFC", str(path)).casefold() for path in (image.with_suffix(""), image))
    return stem, name


def _describe(examples: Sequence[Example], settings: CaptionSettings, reporter: Reporter) -> Iterator[str]:
    if not examples:
        return
    from dreamtune.captioning.captioner import Captioner
    from dreamtune.hub.pretrained import load_pretrained
    from dreamtune.runtime.device import Runtime
    from dreamtune.runtime.memory import memory_advice

    runtime = Runtime.choose(settings)
    with memory_advice("Try a smaller --batch-size. The captions so far are kept."):
        captioner = load_pretrained(settings.model, partial(Captioner, settings=settings, runtime=runtime))
        images = in_threads(lambda example: to_srgb(decode(example.read(), SHORT_SIDE)[0], "white"), examples)
        batches = iter(lambda: list(islice(images, settings.batch_size)), [])
        texts = (text for batch in batches for text in captioner.describe(batch))
        yield from reporter.track("Captioning", texts, len(examples))
