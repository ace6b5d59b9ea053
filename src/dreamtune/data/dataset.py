"""The one reader behind `train` and `check`: from what the user named as data, to examples that decode."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dreamtune.data.captions import as_captions
from dreamtune.data.examples import Entry, Example, Skipped, inspect
from dreamtune.data.folder import Folder
from dreamtune.data.images import EXTENSIONS
from dreamtune.data.seeds import Stream, generator
from dreamtune.data.wording import completed
from dreamtune.errors import DreamtuneError
from dreamtune.files import digest, may_be_hub_id, user_path
from dreamtune.progress.reporter import Reporter
from dreamtune.progress.wording import counted, listed
from dreamtune.settings import Concept
from dreamtune.settings.recipes import held_out

DATASET_SUFFIXES = {".parquet", ".arrow", ".tar"}
MOST_CAPTION_CHARACTERS = 20_000


@dataclass(frozen=True)
class Found:
    entries: list[Entry]
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Dataset:
    concept: Concept
    examples: list[Example]
    captioned: int  # how many brought a caption of their own
    skipped: list[Skipped]
    notes: list[str]

    def digest(self) -> str:
        return digest([(x.digest, x.entry.captions, *filter(None, [x.mask_digest])) for x in self.examples])

    def parted(self, seed: int) -> tuple[list[Example], list[Example]]:
        """The examples to train on, and those held out. One that has a copy would not be unseen, so it comes last."""
        copies = Counter(example.digest for example in self.examples)
        shuffled = [self.examples[index] for index in generator(seed, Stream.HOLD_OUT).permutation(len(self.examples))]
        held = sorted(shuffled, key=lambda example: copies[example.digest] > 1)[: self.held_out]
        spared = set(held)
        return [example for example in self.examples if example not in spared], held

    @property
    def held_out(self) -> int:
        return held_out(self.concept, len(self.examples)) if self.examples else 0

    def unmasked(self) -> list[str]:
        mask = self.concept.mask
        return [
            x.entry.name for x in self.examples if not {"alpha": x.transparent, "files": x.mask_digest}.get(mask, 1)
        ]

    def remarks(self) -> Iterator[str]:
        """What may surprise the user, though it does not stop training."""
        yield from self.notes
        copies = defaultdict(list)
        for example in self.examples:
            copies[example.digest].append(example.entry.name)
        if groups := [" = ".join(names) for names in copies.values() if names[1:]]:
            yield f"Duplicates, which are all trained on:{listed(groups, most=5)}"
        for words, names in (
            (
                f"Transparent, so laid on {self.concept.background}",
                [x.entry.name for x in self.examples if x.transparent],
            ),
            (
                "Animated or of several pages, so only the first is used",
                [x.entry.name for x in self.examples if x.animated],
            ),
            ("Without a mask, so learnt whole", self.unmasked()),
            ("Of one flat colour", [x.entry.name for x in self.examples if x.blank]),
        ):
            if names:
                yield f"{words}: {counted(len(names), 'image')}{listed(names, most=3)}"
        empty = sum(example.entry.captions == ("",) for example in self.examples)
        if empty and not self.concept.ignore_captions:
            yield f"Trained with no text, as the caption is empty: {counted(empty, 'image')}"
        if self.concept.prompt and 0 < self.captioned >= len(self.examples):
            yield f'Every image has a caption of its own, so the prompt "{self.concept.prompt}" is not used.'

    def problem(self) -> str | None:
        if self.examples and len(self.unmasked()) == len(self.examples):
            lack = "transparency" if self.concept.mask == "alpha" else "a mask file"
            return f"--mask {self.concept.mask} has no effect: no image in {self.concept.data} has {lack}."
        if self.concept.prompt is not None or self.concept.trigger:
            return None
        if not self.captioned:
            return f'{self.concept.data} has no captions. Add some, or say what it shows: --prompt "a photo of sks dog"'
        bare = [example.entry.name for example in self.examples if not example.entry.captions]
        return (
            f"Give --prompt, or a caption for {counted(len(bare), 'image')} with none:{listed(bare)}" if bare else None
        )


def read_dataset(concept: Concept, seed: int, reporter: Reporter) -> Dataset:
    """Collects what is wrong instead of stopping at it. `refuse_broken` then stops."""
    found, entries, skipped = find(concept, seed), [], []
    for entry in found.entries:
        if max(map(len, entry.captions), default=0) > MOST_CAPTION_CHARACTERS:
            skipped.append(Skipped(entry.name, f"its caption is over {MOST_CAPTION_CHARACTERS:,} characters", True))
        else:
            fill = concept.prompt is not None and not any(entry.captions)
            captions = as_captions(concept.prompt) if fill else entry.captions or ("",) * bool(concept.trigger)
            entries.append(replace(entry, captions=tuple(completed(caption, concept) for caption in captions)))
    examples, broken = inspect(entries, reporter, "Reading images")
    own = {entry.name for entry in found.entries if any(entry.captions)}
    captioned = sum(example.entry.name in own for example in examples)
    return Dataset(concept, examples, captioned, [*found.skipped, *skipped, *broken], found.notes)


def refuse_broken(skipped: Sequence[Skipped]) -> None:
    if broken := [str(item) for item in skipped if item.broken]:
        raise DreamtuneError(f"{counted(len(broken), 'file')} must be mended or removed:{listed(broken, len(broken))}")


def find(concept: Concept, seed: int) -> Found:
    found = _find(concept)
    if not found.entries and not any(item.broken for item in found.skipped):
        kinds = ", ".join(concept.extension or sorted(EXTENSIONS))
        raise DreamtuneError(f"There are no images in {concept.data}. These count as images: {kinds}.")
    chosen = generator(seed, Stream.SUBSET).permutation(len(found.entries))[: concept.max_images]
    return replace(found, entries=[found.entries[index] for index in sorted(chosen)])


def _find(concept: Concept) -> Found:
    path = user_path(concept.data)
    if path.is_dir():
        folder = Folder(path / (concept.dataset_dir or ""), concept)
        if folder.images or not any(file.suffix in DATASET_SUFFIXES for file in folder.files):
            return _in_folder(folder, concept)
    elif path.exists() and path.suffix != ".parquet":
        raise DreamtuneError(f"{path} is a file. Give the folder that holds the images.")
    elif not path.exists() and not may_be_hub_id(concept.data):
        raise DreamtuneError(f"There is no folder {path.absolute()}.")
    only_folders = ["skip_subfolders", "extension", "caption_extension", "metadata"] + ["mask"] * (
        concept.mask == "files"
    )
    concept.refuse(only_folders, f"on {concept.data}, which is no folder of images")
    from dreamtune.data.hugging_face import dataset_entries

    entries, notes = dataset_entries(concept)
    return Found(entries, notes=notes)


def _in_folder(folder: Folder, concept: Concept) -> Found:
    concept.refuse(["dataset_config"], f"on {concept.data}, which is no Hugging Face dataset")
    if concept.ignore_captions:
        return Found(folder.entries(), folder.skipped())
    entries = folder.captioned_entries()
    # With only these at hand, falling back on the prompt would train on text that the user did not mean.
    stray = set() if any(entry.captions for entry in entries) else set(map(str, folder.stray_captions()))
    advice = "; no image has a caption. If that is meant, add --ignore-captions"
    skipped = [Skipped(x.name, x.reason + advice, True) if x.name in stray else x for x in folder.skipped()]
    shared = [str(path) for path in folder.shared_side_cars()]
    return Found(entries, skipped, [f"The caption of several images:{listed(shared, most=5)}"] * bool(shared))
