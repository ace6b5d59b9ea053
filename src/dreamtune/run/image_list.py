"""The list of the images that a run trained on, by which a change in them can be named."""

from collections.abc import Sequence
from pathlib import Path

from dreamtune.data.dataset import Dataset
from dreamtune.files import digest
from dreamtune.files.records import read_versioned, record_text
from dreamtune.progress.wording import listed
from dreamtune.run.folder import RunFolder
from dreamtune.run.ledger import Ledger, read_ledger

FORMAT = 1
IMAGES_FILE = "dreamtune-images.json"
MOST_NAMED = 5

Listing = dict[str, str]  # by an image's name: digests of its content, and of its captions, mask and any references


def data_digest(datasets: Sequence[Dataset]) -> str:
    return digest([dataset.digest() for dataset in datasets])


def record_images(ledger: Ledger, datasets: Sequence[Dataset]) -> None:
    file = ledger.run.path / IMAGES_FILE
    form = data_digest(datasets)
    if not read_ledger(ledger.run).holds(file, None, form):
        text = record_text({"format": FORMAT, "images": _listing(datasets)})
        ledger.write(file, lambda draft: draft.write_text(text, encoding="utf-8"), form=form)


def recorded_images(run: RunFolder) -> Listing | None:
    """The images that the run trained on, or None if it began before these lists were kept."""
    return read_versioned(run.path / IMAGES_FILE, FORMAT).get("images")


def _unknown_images(before: Listing, datasets: Sequence[Dataset]) -> list[str]:
    """The names of the datasets' images whose content is not in `before`, under any name."""
    known = set(map(_content, before.values()))
    return [name for name, digests in _listing(datasets).items() if _content(digests) not in known]


def unknown_pairs(before: Listing, datasets: Sequence[Dataset]) -> list[str]:
    """The names of the datasets' images that `before` does not have with the same references."""
    known = set(map(_pair, before.values()))
    return [name for name, digests in _listing(datasets).items() if _pair(digests) not in known]


def describe_changes(run: RunFolder, datasets: Sequence[Dataset]) -> str:
    """Indented lines, each with an image and how it differs from what the run trained on. Empty if that is unknown."""
    before = recorded_images(run)
    if before is None:
        return ""
    now = _listing(datasets)
    unknown = set(_unknown_images(before, datasets))
    contents_now = set(map(_content, now.values()))
    digests_before = set(before.values())
    lines = []
    for name, digests in now.items():
        if name in unknown and name in before:
            lines.append(f"{name}: is another image now")
        elif name in unknown:
            lines.append(f"{name}: is new")
        elif digests not in digests_before:
            lines.append(f"{name}: has {_what_differs(digests, before)}")
    for name, digests in before.items():
        if _content(digests) not in contents_now and name not in unknown:
            lines.append(f"{name}: is gone")
    return listed(lines or ["The images have another order or number, as when files are renamed"], MOST_NAMED)


def _listing(datasets: Sequence[Dataset]) -> Listing:
    listing = {}
    for dataset in datasets:
        folder = Path(dataset.concept.data)
        for example in dataset.examples:
            path = Path(example.entry.name)
            name = path.relative_to(folder.parent).as_posix() if path.is_relative_to(folder) else example.entry.name
            while name in listing:  # several concepts may share an image
                name += "'"
            listing[name] = f"{example.digest[:16]} {digest(example.entry.captions, example.mask_digest)[:8]}"
            if example.references:
                listing[name] += f" {digest(example.reference_digests)[:8]}"
    return listing


def _what_differs(digests: str, before: Listing) -> str:
    """Words for how an image that the run knows has changed."""
    if any(earlier.split()[:2] == digests.split()[:2] for earlier in before.values()):
        return "other references"
    return "another caption, prompt or mask"


def _pair(digests: str) -> tuple[str, ...]:
    """The digests of the image and of any references, from an entry of a `Listing`."""
    content, _, *references = digests.split()
    return content, *references


def _content(digests: str) -> str:
    """The digest of the image alone, from an entry of a `Listing`."""
    return digests.partition(" ")[0]
