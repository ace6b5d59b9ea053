"""Makes each step's batches from the schedule and the cache."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product

import numpy as np
import torch

from dreamtune.data.order import SampleOrder
from dreamtune.data.samples import Sample, split
from dreamtune.data.seeds import Stream, generator
from dreamtune.models.model import Model
from dreamtune.settings import Resolved
from dreamtune.tensors.named import Tensors, stack
from dreamtune.training.encodings import Encodings
from dreamtune.training.objective import Objective, normal

Shape = tuple[int, int, int, int]  # rows, width, height, chunks of text

LOOK_AHEAD = 2000
FEWEST_USES_TO_CAPTURE = 4  # capturing and checking a shape costs about this many eager steps


class Batcher:
    def __init__(
        self,
        schedule: SampleOrder,
        encodings: Encodings,
        objective: Objective,
        draw: Callable[[np.random.Generator], Tensors],
        model: Model,
        settings: Resolved,
    ) -> None:
        """`draw` gives a row's random inputs besides the objective's."""
        self.schedule, self._encodings, self._objective, self._draw = schedule, encodings, objective, draw
        self._model, self._world = model, model.runtime.world
        self._masked = any(concept.mask != "none" for concept in settings.each_concept())

    def batches(self, step: int) -> list[Tensors]:
        """This process's, on the host. The losses of all processes' batches add up to the step's."""
        return [self._batch(step, rows) for rows in self._own(self.schedule.samples(step))]

    def probe(self, step: int) -> Tensors:
        """A batch that is the same in every process."""
        return self._batch(step, self._split(self.schedule.samples(step), 0)[0])

    def validation_batches(self) -> Iterator[Tensors]:
        """The same every time: plain noise at evenly spread timesteps, and no dropout."""
        rows, timesteps = self.schedule.validation_samples(), self._objective.timesteps

        def fixed(row: Sample) -> Tensors:
            rng = generator(self.schedule.seed, Stream.VALIDATION, row.position)
            timestep, known = timesteps[int((row.position + 0.5) / len(rows) * len(timesteps))], self._known(row, rng)
            return {**known, "timesteps": torch.tensor(timestep), "noise": normal(rng, known["latents"].shape)}

        return (stack([fixed(row) for row in batch]) for batch in self._own(rows))

    def common_pairs(self, steps: range) -> list[tuple[Tensors, Tensors]]:
        """Two batches of each shape that is worth a graph, largest first so that the others fit in its memory."""
        uses = self._coming(steps, [self._world.rank])
        plan = self._model.plan
        if plan.eager_beside_graphs:
            common = [shape for shape in uses if len(uses[shape]) >= FEWEST_USES_TO_CAPTURE]
            chosen = sorted(common, key=lambda shape: -len(uses[shape]))[: plan.graphs]
        else:  # all or none
            worthwhile = sum(map(len, uses.values())) >= FEWEST_USES_TO_CAPTURE * len(uses)
            chosen = list(uses) if worthwhile and len(uses) <= plan.graphs else []
        largest = sorted(chosen, key=_size, reverse=True)
        return [(self._batch(*uses[shape][0]), self._batch(*uses[shape][-1])) for shape in largest]

    def largest(self, steps: range) -> Tensors:
        uses = self._coming(steps, range(self._world.size))
        return self._batch(*uses[max(uses, key=_size)][0])

    def _coming(self, steps: range, ranks: Iterable[int]) -> dict[Shape, list[tuple[int, list[Sample]]]]:
        """The step and rows of each of the next batches."""
        uses = defaultdict(list)
        for step, rank in islice(product(steps[:LOOK_AHEAD], ranks), LOOK_AHEAD):
            for rows in self._split(self.schedule.samples(step), rank):
                uses[len(rows), *self._shape(rows[0])].append((step, rows))
        return uses

    def _own(self, rows: Sequence[Sample]) -> list[list[Sample]]:
        own = self._split(rows, self._world.rank)
        if self._model.plan.sharded:  # each pass gathers weights from all, so all must make as many
            most = max(len(self._split(rows, rank)) for rank in range(self._world.size))
            own += [[replace(rows[0], weight=0.0)]] * (most - len(own))
        return own

    def _split(self, rows: Sequence[Sample], rank: int) -> list[list[Sample]]:
        return split(rows[rank :: self._world.size], self._model.plan.micro_batch, self._shape)

    def _shape(self, row: Sample) -> tuple[int, int, int]:
        """Padding a caption to its neighbours' length would make its loss depend on them."""
        return *row.view.size, self._encodings.tokens(row.caption).shape[1]

    def _batch(self, step: int, rows: list[Sample]) -> Tensors:
        return stack([self._row(step, row) for row in rows])

    def _row(self, step: int, row: Sample) -> Tensors:
        rng = generator(self.schedule.seed, Stream.NOISE, step, row.position)
        known = self._known(row, rng)
        return {**known, **self._objective.sample_noise(rng, known["latents"].shape), **self._draw(rng)}

    def _known(self, row: Sample, rng: np.random.Generator) -> Tensors:
        """All but the noise."""
        view, posterior = row.view, self._encodings.posterior(row.view)
        latents = posterior["mean"] + posterior["deviation"] * normal(rng, posterior["mean"].shape)
        known = {"latents": latents, "weight": torch.tensor(row.weight), **self._encodings.text(row.caption)}
        if self._masked:
            inside = self._encodings.mask(view) if row.unmasked < 1 else torch.ones_like(latents[:1])
            known["mask"] = row.unmasked + (1 - row.unmasked) * inside
        return known | self._model.encode_geometry(view.example.size, view.size, view.left, view.top)


def _size(shape: Shape) -> tuple[int, int]:
    return math.prod(shape[:3]), shape[3]
