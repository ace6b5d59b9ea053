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

T = TypeVar("T")
Pick = tuple[View, str]


class Stream(IntEnum):
    """Keeps the random draws for different purposes independent."""

    IMAGES = 1
    CLASS_IMAGES = 2
    STEP_ORDER = 3
    NOISE = 4


def generator(seed: int, stream: Stream, *place: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *place)))


@dataclass(frozen=True)
class Row:
    view: View
    caption: str
    weight: float  # its share of the step's loss
    position: int  # in the whole step, however that is split into batches


class Schedule:
    """An epoch shows every image once. Each image is paired with the next class image, if there are any."""

    def __init__(
        self,
        images: Sequence[Example],
        class_images: Sequence[Example],
        framing: Framing,
        *,
        total_batch: int,
        seed: int,
        prior_weight: float = 1.0,
    ) -> None:
        self._views = {
            Stream.IMAGES: [framing.views(example) for example in images],
            Stream.CLASS_IMAGES: [framing.views(example) for example in class_images],
        }
        self.seed, self.image_count, self.class_count = seed, len(images), len(class_images)
        self._total_batch, self._prior_weight = total_batch, prior_weight
        self.steps_per_epoch = math.ceil(len(images) / total_batch)
        self._epoch = lru_cache(1)(self._plan_epoch)
        self._class_pass = lru_cache(1)(lambda number: self._shuffled(Stream.CLASS_IMAGES, number))

    def rows(self, step: int) -> list[Row]:
        """The rows of a step, counted from 0. Their weights make the loss mean(images) + weight x mean(class)."""
        epoch, index = divmod(step, self.steps_per_epoch)
        picks = self._epoch(epoch)[index]
        weighted = [(pick, 1.0) for pick in picks]
        if self.class_count:
            shown = epoch * self.image_count + index * self._total_batch
            places = (divmod(shown + i, self.class_count) for i in range(len(picks)))
            weighted += [(self._class_pass(number)[i], self._prior_weight) for number, i in places]
        return [Row(*pick, weight / len(picks), position) for position, (pick, weight) in enumerate(weighted)]

    def _shuffled(self, stream: Stream, number: int) -> list[Pick]:
        rng, images = generator(self.seed, stream, number), self._views[stream]
        picks = []
        for index, (view_draw, caption_draw) in zip(
            rng.permutation(len(images)), rng.random((len(images), 2)), strict=True
        ):
            view = images[index][int(view_draw * len(images[index]))]
            captions = view.example.entry.captions
            picks.append((view, captions[int(caption_draw * len(captions))]))
        return picks

    def _plan_epoch(self, number: int) -> list[list[Pick]]:
        picks, size = self._shuffled(Stream.IMAGES, number), self._total_batch
        # The short last step is set aside first. Its rows weigh more, so no bucket may land there more than another.
        whole = len(picks) // size * size
        steps: list[list[Pick]] = []
        mixed: list[Pick] = []
        for bucket in _by_size(picks[:whole], lambda pick: pick[0].size):
            cut = len(bucket) // size * size
            steps += _chunks(bucket[:cut], size)
            mixed += bucket[cut:]
        steps += _chunks(mixed, size)
        order = generator(self.seed, Stream.STEP_ORDER, number).permutation(len(steps))
        return [steps[index] for index in order] + _chunks(picks[whole:], size)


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
