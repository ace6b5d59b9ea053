"""Which images each step trains on: a pure function of the seed and the step, so resuming needs no saved state."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache
from typing import TypeVar

import numpy as np

from dreamtune.data.examples import Example
from dreamtune.data.views import Framing, View
from dreamtune.data.wording import varied
from dreamtune.settings import Concept

T = TypeVar("T")
Pick = list["Row"]  # an image, and its class image if it has one

FEWEST_VALIDATION_ROWS = 8


class Stream(IntEnum):
    """Keeps the random draws for different purposes independent."""

    IMAGES = 1
    CLASS_IMAGES = 2
    STEP_ORDER = 3
    NOISE = 4
    SUBSET = 5
    CAPTIONS = 6
    HOLD_OUT = 7
    VALIDATION = 8


def generator(seed: int, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=place))


@dataclass(frozen=True)
class Row:
    view: View
    caption: str
    weight: float  # its share of the step's loss
    position: int = 0  # in the whole step, however that is split into batches
    unmasked: float = 1  # weight of what lies outside its mask


@dataclass(frozen=True)
class Subject:
    images: Sequence[Example]
    class_images: Sequence[Example]
    framing: Framing
    held_out: Sequence[Example] = ()


def epoch_length(images: int, concept: Concept) -> int:
    return max(1, round(images * concept.repeats))


class _Cycle:
    """Goes round a set of images for ever, in a new order each time."""

    def __init__(
        self, images: Sequence[Example], framing: Framing, concept: Concept, *key: int, token: str | None = None
    ) -> None:
        self._views, self._concept, self._key = [framing.views(image) for image in images], concept, key
        self._token = token
        self._round = lru_cache(1)(self._shuffled)

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, index: int) -> Row:
        number, place = divmod(index, len(self))
        return self._round(number)[place]

    def _shuffled(self, number: int) -> list[Row]:
        rng, rows = generator(*self._key, number), []
        concept, wording = self._concept, generator(*self._key, number, Stream.CAPTIONS)
        order, draws = rng.permutation(len(self)).tolist(), rng.random((len(self), 2)).tolist()
        for index, (view_draw, caption_draw) in zip(order, draws, strict=True):
            view = self._views[index][int(view_draw * len(self._views[index]))]
            captions = view.example.entry.captions
            caption = varied(captions[int(caption_draw * len(captions))], concept, wording, self._token)
            rows.append(Row(view, caption, concept.weight, unmasked=_unmasked(view, concept)))
        return rows


class Schedule:
    """An epoch shows every image as often as it is repeated, each time with the next class image of its concept."""

    def __init__(self, subjects: Sequence[Subject], *, total_batch: int, seed: int, token: str | None = None) -> None:
        self.seed, self._total_batch, self._subjects = seed, total_batch, subjects
        self._cycles = []
        for number, subject in enumerate(subjects):
            framing, concept = subject.framing, subject.framing.concept
            own = _Cycle(subject.images, framing, concept, seed, Stream.IMAGES, number, token=token)
            plain = Concept(weight=concept.prior_weight)  # no trigger, mask or varied caption
            prior = _Cycle(subject.class_images, framing, plain, seed, Stream.CLASS_IMAGES, number)
            self._cycles.append((epoch_length(len(own), concept), [own, prior] if prior else [own]))
        self.image_count = sum(length for length, _ in self._cycles)
        self.steps_per_epoch = math.ceil(self.image_count / total_batch)
        self._epoch = lru_cache(1)(self._plan_epoch)

    def rows(self, step: int) -> list[Row]:
        """The rows of a step, counted from 0. Their weights make the loss mean(images) + weight x mean(class)."""
        epoch, index = divmod(step, self.steps_per_epoch)
        picks = self._epoch(epoch)[index]
        rows = [pick[0] for pick in picks] + [row for pick in picks for row in pick[1:]]
        return [replace(row, weight=row.weight / len(picks), position=position) for position, row in enumerate(rows)]

    def validation_rows(self) -> list[Row]:
        """The held-out images, or else some of those trained on. Few images stand several times."""
        pool = [(subject.framing, image) for subject in self._subjects for image in subject.held_out]
        count = max(FEWEST_VALIDATION_ROWS, len(pool))
        pool = pool or [(subject.framing, image) for subject in self._subjects for image in subject.images]
        order, rows = generator(self.seed, Stream.VALIDATION).permutation(len(pool)), []
        for position in range(count):
            framing, image = pool[order[position % len(pool)]]
            view = framing.typical_view(image)
            rows.append(Row(view, image.entry.captions[0], 1 / count, position, _unmasked(view, framing.concept)))
        return rows

    def _plan_epoch(self, number: int) -> list[list[Pick]]:
        rng, size = generator(self.seed, Stream.STEP_ORDER, number), self._total_batch
        ordered = [
            [cycle[index] for cycle in cycles]
            for length, cycles in self._cycles
            for index in range(number * length, (number + 1) * length)
        ]
        picks = [ordered[index] for index in rng.permutation(len(ordered))]
        # The short last step is set aside first. Its rows weigh more, so no bucket may land there more than another.
        whole = len(picks) // size * size
        steps: list[list[Pick]] = []
        mixed: list[Pick] = []
        for bucket in _by_size(picks[:whole], lambda pick: pick[0].view.size):
            cut = len(bucket) // size * size
            steps += chunks(bucket[:cut], size)
            mixed += bucket[cut:]
        steps += chunks(mixed, size)
        return [steps[index] for index in rng.permutation(len(steps))] + chunks(picks[whole:], size)


def split(
    rows: Sequence[Row], most: int, shape: Callable[[Row], Hashable] = lambda row: row.view.size
) -> list[list[Row]]:
    """A step's rows as batches of one shape each."""
    return [chunk for bucket in _by_size(rows, shape) for chunk in chunks(bucket, most)]


def _unmasked(view: View, concept: Concept) -> float:
    return concept.unmasked_weight if concept.mask == "alpha" or view.example.mask_digest else 1


def _by_size(items: Iterable[T], size: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[size(item)].append(item)
    return groups.values()


def chunks(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
