"""Which images each step trains on: a pure function of the seed and the step, so resuming needs no saved state."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from dreamtune.data.examples import Example
from dreamtune.data.images import Size
from dreamtune.data.views import Framing, View
from dreamtune.data.wording import varied
from dreamtune.settings import Concept

T = TypeVar("T")
Indices = NDArray[np.integer]

FEWEST_VALIDATION_ROWS = 8
BOOKMARK_EVERY = 32  # rows between the kept states of a generator that cannot skip ahead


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


def _permutation(rng: np.random.Generator, length: int) -> Indices:
    """What `rng.permutation` gives, in the narrowest type."""
    indices = np.arange(length, dtype=np.min_scalar_type(length))
    rng.shuffle(indices)
    return indices


def _resumed(state: Mapping[str, Any]) -> np.random.Generator:
    bits = np.random.PCG64(0)
    bits.state = state  # type: ignore[assignment]
    return np.random.Generator(bits)


def _skipping(state: Mapping[str, Any], floats: int) -> np.random.Generator:
    """The generator as it would be after drawing that many floats."""
    rng = _resumed(state)
    rng.bit_generator.advance(floats)  # type: ignore[attr-defined]
    return rng


class _Round:
    """One showing of each image. A row is made when it is asked for, by the draws that it would get in its turn."""

    def __init__(self, views: Sequence[list[View]], concept: Concept, token: str | None, key: Sequence[int]) -> None:
        self._views = views
        self._concept = concept
        self._token = token
        rng = generator(*key)
        self._order = _permutation(rng, len(views))
        self._after_order = rng.bit_generator.state
        self._bookmarks = [generator(*key, Stream.CAPTIONS).bit_generator.state]

    def row(self, place: int) -> Row:
        view, caption = next(self._choices(place, place + 1))
        concept = self._concept
        caption = varied(caption, concept, self._wording(place), self._token)
        return Row(view, caption, concept.weight, unmasked=_unmasked(view, concept))

    def _choices(self, start: int, stop: int) -> Iterator[tuple[View, str]]:
        """The view and the plain caption at each of these places."""
        draws = _skipping(self._after_order, 2 * start).random((stop - start, 2)).tolist()
        for index, (view_draw, caption_draw) in zip(self._order[start:stop].tolist(), draws, strict=True):
            views = self._views[index]
            view = views[int(view_draw * len(views))]
            captions = view.example.entry.captions
            yield view, captions[int(caption_draw * len(captions))]

    def _wording(self, place: int) -> np.random.Generator:
        """The captions' generator, as the rows before `place` leave it."""
        if not self._concept.varies_tags:
            return _skipping(self._bookmarks[0], place)  # each took one float, for caption dropout
        nearest = min(place // BOOKMARK_EVERY, len(self._bookmarks) - 1)
        rng = _resumed(self._bookmarks[nearest])
        start = nearest * BOOKMARK_EVERY
        for passed, (_, caption) in enumerate(self._choices(start, place), start + 1):
            varied(caption, self._concept, rng, self._token)
            if passed == len(self._bookmarks) * BOOKMARK_EVERY:
                self._bookmarks.append(rng.bit_generator.state)
        return rng


class _Cycle:
    """Goes round a set of images for ever, in a new order each time. An epoch takes `length` rows of it."""

    def __init__(
        self, views: Sequence[list[View]], concept: Concept, length: int, key: Sequence[int], token: str | None = None
    ) -> None:
        self.length = length
        self._views = views
        self._key = key
        rounds_an_epoch = length // len(views) + 2
        self._round = lru_cache(rounds_an_epoch)(lambda number: _Round(views, concept, token, (*key, number)))

    def row(self, epoch: int, index: int) -> Row:
        number, place = divmod(epoch * self.length + index, len(self._views))
        return self._round(number).row(place)

    def buckets(self, epoch: int, sizes: Sequence[Size]) -> Indices:
        """For each row of the epoch, where its size stands in `sizes`."""
        count = len(self._views)
        of_image = np.array([sizes.index(views[0].size) for views in self._views], np.min_scalar_type(len(sizes)))
        if len(set(of_image)) == 1:
            return np.full(self.length, of_image[0])
        first, skipped = divmod(epoch * self.length, count)
        rounds = range(first, first + math.ceil((skipped + self.length) / count))
        shown = [of_image[generator(*self._key, number).permutation(count)] for number in rounds]
        return np.concatenate(shown)[skipped : skipped + self.length]


class Schedule:
    """An epoch shows every image as often as it is repeated, each time with the next class image of its concept."""

    def __init__(self, subjects: Sequence[Subject], *, total_batch: int, seed: int, token: str | None = None) -> None:
        self.seed = seed
        self._total_batch = total_batch
        self._subjects = subjects
        self._cycles = [self._cycles_of(subject, number, token) for number, subject in enumerate(subjects)]
        self._sizes = sorted({subject.framing.bucket(image.size) for subject in subjects for image in subject.images})
        # An epoch's picks are numbered subject by subject. A pick is an image, and its class image if it has one.
        self._starts = list(accumulate((cycles[0].length for cycles in self._cycles), initial=0))
        self.image_count = self._starts[-1]
        self.steps_per_epoch = math.ceil(self.image_count / total_batch)
        self._epoch = lru_cache(1)(self._plan_epoch)

    def rows(self, step: int) -> list[Row]:
        """The rows of a step, counted from 0. Their weights make the loss mean(images) + weight x mean(class)."""
        epoch, index = divmod(step, self.steps_per_epoch)
        numbers = self._epoch(epoch)[index * self._total_batch : (index + 1) * self._total_batch]
        picks = [self._pick(epoch, number) for number in numbers.tolist()]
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

    def _cycles_of(self, subject: Subject, number: int, token: str | None) -> list[_Cycle]:
        """That of its images, and that of its class images if it has any."""
        framing = subject.framing
        concept = framing.concept
        length = epoch_length(len(subject.images), concept)
        views = [framing.views(image) for image in subject.images]
        own = _Cycle(views, concept, length, (self.seed, Stream.IMAGES, number), token)
        if not subject.class_images:
            return [own]
        plain = Concept(weight=concept.prior_weight)  # no trigger, mask or varied caption
        class_views = [framing.views(image) for image in subject.class_images]
        return [own, _Cycle(class_views, plain, length, (self.seed, Stream.CLASS_IMAGES, number))]

    def _pick(self, epoch: int, number: int) -> list[Row]:
        subject = bisect_right(self._starts, number) - 1
        return [cycle.row(epoch, number - self._starts[subject]) for cycle in self._cycles[subject]]

    def _plan_epoch(self, epoch: int) -> Indices:
        """The numbers of its picks, in the order in which they are trained on."""
        rng = generator(self.seed, Stream.STEP_ORDER, epoch)
        size = self._total_batch
        picks = _permutation(rng, self.image_count)
        # The short last step is set aside first. Its rows weigh more, so no bucket may land there more than another.
        whole = picks[: len(picks) // size * size]
        buckets = np.concatenate([cycles[0].buckets(epoch, self._sizes) for cycles in self._cycles])[whole]
        steps = _in_steps(whole, buckets, size)
        return np.concatenate([steps[_permutation(rng, len(steps))].ravel(), picks[len(whole) :]])


def _in_steps(picks: Indices, buckets: Indices, size: int) -> Indices:
    """A line of `size` picks for each step: bucket by bucket as they first appear, then what each has left over."""
    pure = [picks[:0]]
    mixed = []
    for bucket in sorted(np.unique(buckets), key=lambda bucket: int(np.argmax(buckets == bucket))):
        members = picks[buckets == bucket]
        cut = len(members) // size * size
        pure.append(members[:cut])
        mixed.append(members[cut:])
    return np.concatenate(pure + mixed).reshape(-1, size)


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
