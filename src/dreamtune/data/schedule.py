"""Which images each step trains on: a pure function of the seed and the step, so resuming needs no saved state."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import TypeVar

import numpy as np

from dreamtune.data.examples import Example
from dreamtune.data.images import Size
from dreamtune.data.views import Framing, View
from dreamtune.settings import Concept

T = TypeVar("T")
Pick = list["Row"]  # an image, and its class image if it has one


class Stream(IntEnum):
    """Keeps the random draws for different purposes independent."""

    IMAGES = 1
    CLASS_IMAGES = 2
    STEP_ORDER = 3
    NOISE = 4
    SUBSET = 5


def generator(seed: int, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=place))


@dataclass(frozen=True)
class Row:
    view: View
    caption: str
    weight: float  # its share of the step's loss
    position: int = 0  # in the whole step, however that is split into batches


@dataclass(frozen=True)
class Subject:
    images: Sequence[Example]
    class_images: Sequence[Example]
    framing: Framing


def epoch_length(images: int, concept: Concept) -> int:
    return max(1, round(images * concept.repeats))


class _Cycle:
    """Goes round a set of images for ever, in a new order each time."""

    def __init__(self, images: Sequence[Example], framing: Framing, weight: float, *key: int) -> None:
        self._views, self._weight, self._key = [framing.views(image) for image in images], weight, key
        self._round = lru_cache(1)(self._shuffled)

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, index: int) -> Row:
        number, place = divmod(index, len(self))
        return self._round(number)[place]

    def _shuffled(self, number: int) -> list[Row]:
        rng, rows = generator(*self._key, number), []
        order, draws = rng.permutation(len(self)).tolist(), rng.random((len(self), 2)).tolist()
        for index, (view_draw, caption_draw) in zip(order, draws, strict=True):
            view = self._views[index][int(view_draw * len(self._views[index]))]
            captions = view.example.entry.captions
            rows.append(Row(view, captions[int(caption_draw * len(captions))], self._weight))
        return rows


class Schedule:
    """An epoch shows every image as often as it is repeated, each time with the next class image of its concept."""

    def __init__(self, subjects: Sequence[Subject], *, total_batch: int, seed: int) -> None:
        self.seed, self._total_batch = seed, total_batch
        self._cycles = []
        for number, subject in enumerate(subjects):
            framing, concept = subject.framing, subject.framing.concept
            own = _Cycle(subject.images, framing, concept.weight, seed, Stream.IMAGES, number)
            prior = _Cycle(subject.class_images, framing, concept.prior_weight, seed, Stream.CLASS_IMAGES, number)
            self._cycles.append((epoch_length(len(own), concept), [own, prior] if prior else [own]))
        self.image_count = sum(length for length, _ in self._cycles)
        self.steps_per_epoch = math.ceil(self.image_count / total_batch)
        self._epoch = lru_cache(1)(self._plan_epoch)

    def rows(self, step: int) -> list[Row]:
        """The rows of a step, counted from 0. Their weights make the loss mean(images) + weight x mean(class)."""
        epoch, index = divmod(step, self.steps_per_epoch)
        picks = self._epoch(epoch)[index]
        rows = [pick[0] for pick in picks] + [row for pick in picks for row in pick[1:]]
        return [Row(row.view, row.caption, row.weight / len(picks), position) for position, row in enumerate(rows)]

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
            steps += _chunks(bucket[:cut], size)
            mixed += bucket[cut:]
        steps += _chunks(mixed, size)
        return [steps[index] for index in rng.permutation(len(steps))] + _chunks(picks[whole:], size)


def split(rows: Sequence[Row], most: int) -> list[list[Row]]:
    """A step's rows as batches of one shape each."""
    return [chunk for bucket in _by_size(rows, lambda row: row.view.size) for chunk in _chunks(bucket, most)]


def _by_size(items: Iterable[T], size: Callable[[T], Size]) -> Iterable[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[size(item)].append(item)
    return groups.values()


def _chunks(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
