"""Fills the cache with what the schedule will use, and makes each step's batches from it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice, product
from typing import TypeVar

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from dreamtune.data.cache import Cache
from dreamtune.data.examples import in_threads
from dreamtune.data.schedule import Row, Schedule, Stream, generator, split
from dreamtune.data.views import View
from dreamtune.errors import DreamtuneError, counted, listed
from dreamtune.events import Reporter
from dreamtune.families.registry import Model
from dreamtune.files import digest
from dreamtune.runtime.tensors import Tensors, stack, unstack
from dreamtune.settings import Resolved
from dreamtune.training.objective import Objective, normal

T = TypeVar("T")

MOST_GRAPHS, LOOK_AHEAD = 16, 2000
FEWEST_USES_TO_CAPTURE = 4  # capturing and checking a shape costs about this many eager steps


class Feed:
    def __init__(self, schedule: Schedule, objective: Objective, model: Model, cache: Cache, settings: Resolved):
        self.schedule, self._objective, self._model, self._cache = schedule, objective, model, cache
        self._trains_text = settings.train_text_encoder
        self._team = model.runtime.team
        source, device = model.source, model.runtime.device.type
        self._image_encoder = digest(source.digest("vae"), model.dtype("vae"), device)
        self._text_encoder = digest(source.digest(*source.tokenizers))
        if not self._trains_text:
            self._text_encoder = digest(
                self._text_encoder, source.digest(*source.text_encoders), model.runtime.dtype, device
            )

    def fill(self, steps: range, reporter: Reporter) -> None:
        views: dict[View, None] = {}
        captions: dict[str, None] = {}
        for step in steps:
            for row in self.schedule.rows(step):
                views[row.view] = captions[row.caption] = None
        if cut := self._model.too_long(list(captions)):
            shown = listed([f"{caption[:70]}..." for caption in cut], most=5)
            reporter.say(f"The model reads only the first 75 tokens of {counted(len(cut), 'caption')}:{shown}")
        self._encode_missing("Encoding captions", captions, self._caption_key, self._encode_captions, reporter)
        self._model.release(*self._model.source.text_encoders)
        self._encode_missing("Encoding images", views, self._view_key, self._encode_views, reporter)
        self._model.release("vae")

    def batches(self, step: int) -> list[Tensors]:
        """This process's, on the host. The losses of all processes' batches add up to the step's."""
        own = self._split(step, self._team.rank)
        if self._model.plan.sharded:  # each pass gathers weights from all, so all must make as many
            shares = [self._split(step, rank) for rank in range(self._team.size)]
            own += [[replace(shares[0][0][0], weight=0.0)]] * (max(map(len, shares)) - len(own))
        return [self._batch(step, rows) for rows in own]

    def probe(self, step: int) -> Tensors:
        """A batch that is the same in every process."""
        return self._batch(step, self._split(step, 0)[0])

    def common_pairs(self, steps: range) -> list[tuple[Tensors, Tensors]]:
        """Two batches of each shape that is worth a graph, largest first so that the others fit in its memory."""
        uses = self._coming(steps, [self._team.rank])
        common = [shape for shape in uses if len(uses[shape]) >= FEWEST_USES_TO_CAPTURE]
        commonest = sorted(common, key=lambda shape: -len(uses[shape]))[:MOST_GRAPHS]
        largest = sorted(commonest, key=math.prod, reverse=True)
        return [(self._batch(*uses[shape][0]), self._batch(*uses[shape][-1])) for shape in largest]

    def largest(self, steps: range) -> Tensors:
        uses = self._coming(steps, range(self._team.size))
        return self._batch(*uses[max(uses, key=math.prod)][0])

    def _coming(self, steps: range, ranks: Iterable[int]) -> dict[tuple[int, int, int], list[tuple[int, list[Row]]]]:
        """The step and rows of each of the next batches, by their number of rows, width and height."""
        uses = defaultdict(list)
        for step, rank in islice(product(steps[:LOOK_AHEAD], ranks), LOOK_AHEAD):
            for rows in self._split(step, rank):
                uses[len(rows), *rows[0].view.size].append((step, rows))
        return uses

    def _split(self, step: int, rank: int) -> list[list[Row]]:
        return split(self.schedule.rows(step)[rank :: self._team.size], self._model.plan.rows)

    def _batch(self, step: int, rows: list[Row]) -> Tensors:
        return stack([self._row(step, row) for row in rows])

    def _row(self, step: int, row: Row) -> Tensors:
        rng, view = generator(self.schedule.seed, Stream.NOISE, step, row.position), row.view
        posterior = self._cache.get(self._view_key(view))
        shape = posterior["mean"].shape
        return {
            "latents": posterior["mean"] + posterior["deviation"] * normal(rng, shape),
            "weight": torch.tensor(row.weight),
            **self._objective.draw(rng, shape),
            **self._cache.get(self._caption_key(row.caption)),
            **self._model.encode_geometry(view.example.size, view.size, view.left, view.top),
        }

    def _view_key(self, view: View) -> str:
        return digest(self._image_encoder, view.recipe())

    def _caption_key(self, caption: str) -> str:
        return digest(self._text_encoder, caption)

    def _encode_missing(
        self,
        task: str,
        items: Iterable[T],
        key: Callable[[T], str],
        encode: Callable[[list[T]], Iterator[Tensors]],
        reporter: Reporter,
    ) -> None:
        by_key = {key(item): item for item in items}
        absent = self._cache.claim(by_key)

        def make(names: list[str]) -> Iterator[bytes]:
            for tensors in encode([by_key[name] for name in names]):
                if not all(tensor.isfinite().all() for tensor in tensors.values()):
                    advice = "Try --precision fp32, or another model."
                    raise DreamtuneError(f"{task} gave values that are not numbers. {advice}")
                yield save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})

        made = self._team.share_out([name for name in by_key if name in absent], make)
        for name, content in reporter.track(task, made, len(absent)):
            self._cache.put(name, load(content))

    def _encode_captions(self, captions: list[str]) -> Iterator[Tensors]:
        encode = self._model.tokenize if self._trains_text else self._model.encode_prompts
        # Alone on the CPU, where a result must not depend on its neighbours down to the last bit.
        size = 1 if self._model.runtime.device.type == "cpu" else 32
        for start in range(0, len(captions), size):
            yield from unstack(encode(captions[start : start + size]))

    def _encode_views(self, views: list[View]) -> Iterator[Tensors]:
        for pixels in in_threads(_pixels, views):
            yield from unstack(self._model.encode_images(pixels))


def _pixels(view: View) -> Tensor:
    return torch.from_numpy(np.asarray(view.render(), dtype=np.float32) / 127.5 - 1)[None].permute(0, 3, 1, 2)
