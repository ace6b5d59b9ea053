"""Chooses the fastest way to run that fits. The total batch is the same in all of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from dreamtune.data.images import Size
from dreamtune.errors import DreamtuneError
from dreamtune.memory.estimate import Estimate
from dreamtune.memory.generation import ROWS
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.models.model import Model
from dreamtune.models.source import Source
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import GIB
from dreamtune.settings import Resolved
from dreamtune.settings.engines import ENGINES

Numerics = tuple[bool, bool]  # 8-bit moments, bf16 weights

SQUARE = 512 * 512
MOST_GRAPHS = 16
WORTH_OF_PREVIEWS = 1.25  # those that nobody asked for may cost the graphs, but not an offload
STEP_DOWN = 0.85  # of a plan that ran out, what the next should take


class Planner:
    def __init__(
        self, source: Source, settings: Resolved, runtime: Runtime, sizes: Sequence[Size], chunks: int = 1
    ) -> None:
        """`sizes` are the shapes that will be trained on, and `chunks` those of the longest caption."""
        self._source = source
        self._settings = settings
        self._runtime = runtime
        self._engine = ENGINES[settings.engine]
        self._full = settings.method == "full"
        self._estimate = Estimate(source, settings, runtime, sizes, chunks)
        self._shapes = len(sizes) * chunks

    def choose(self, budget: float, host: float, fixed: Numerics | None = None, leeway: float = 1) -> MemoryPlan:
        """`fixed` holds a resumed run to the numerics it began with. The leanest plan may exceed by `leeway`."""
        every = [self._estimate.of(plan) for plan in self._plans(fixed)]
        possible = [plan for plan in every if plan.host <= host]
        if fitting := [plan for plan in possible if plan.peak <= budget]:
            return self._with_best_previews(min(fitting, key=self._cost), budget)
        leanest = min(possible, key=lambda plan: (plan.peak, self._cost(plan)))
        if leanest.peak <= budget * leeway:
            return leanest
        needs = f"{_needed(leanest)} GiB on {self._runtime.device}"
        least = min(every, key=lambda plan: (plan.peak, plan.host))
        if least.peak < leanest.peak:
            needs += f", or {_needed(least)} with {least.host / GIB:.0f} GiB of free system memory"
        raise DreamtuneError(f"This run needs at least {needs}, and it has {max(budget, 0) / GIB:.1f}. {self._advice}")

    def leaner(self, failed: MemoryPlan, host: float, fixed: Numerics | None) -> MemoryPlan:
        """Returns the plan to try after one that ran out. The last try is the leanest, however little it saves."""
        every = map(self._estimate.of, self._plans(fixed))
        plans = [plan for plan in every if plan.host <= host and plan.training_peak < failed.training_peak]
        if not plans:
            needs = f"{_needed(failed)} GiB on {self._runtime.device}"
            raise DreamtuneError(f"This run needs at least {needs}, and memory ran out. {self._advice}")
        if clearly_leaner := [plan for plan in plans if plan.training_peak <= STEP_DOWN * failed.training_peak]:
            return min(clearly_leaner, key=self._cost)
        return min(plans, key=lambda plan: (plan.training_peak, self._cost(plan)))

    @property
    def _advice(self) -> str:
        if self._full:
            return "Close other programs, or try --method lora or a smaller --resolution."
        text = "--no-train-text-encoder, or " if self._settings.train_text_encoder else ""
        return f"Close other programs, or try {text}a smaller --resolution or --rank."

    def apply_recomputation(self, model: Model) -> None:
        order = self._estimate.footprint.by_size()
        if count := model.plan.recomputed:
            model.recompute(order[:count], text=count == len(order))

    def _with_best_previews(self, plan: MemoryPlan, budget: float) -> MemoryPlan:
        ways = (self._estimate.of(replace(plan, images_at_once=rows, decode_in_strips=False)) for rows in ROWS)
        return next((way for way in ways if way.peak <= budget), plan)

    def _plans(self, fixed: Numerics | None) -> Iterator[MemoryPlan]:
        """Yields every way to run, each with the leanest previews."""
        numerics = [fixed] if fixed else self._numerics()
        previews = (True, False) if self._settings.each_preview() else (True,)
        for (eight_bit, rounded), rows, blocks, shown in product(numerics, self._rows(), self._recomputed(), previews):
            plain = MemoryPlan(rows, blocks, eight_bit=eight_bit, bf16_weights=rounded, previews=shown)
            yield from self._variants(replace(plain, images_at_once=1, decode_in_strips=True))

    def _variants(self, plain: MemoryPlan) -> Iterator[MemoryPlan]:
        settings = self._settings
        runtime = self._runtime
        exchanges_all = self._full and settings.processes > 1
        if exchanges_all and not plain.eight_bit and settings.optimizer == "adamw":
            yield replace(plain, sharded=True)
            if settings.shard:
                return
        yield plain
        # A full fine-tune's last pass overlaps the exchange, and so runs eagerly.
        only_eager = exchanges_all and settings.accumulate == 1 and plain.micro_batch == self._rows()[-1]
        if runtime.has_graphs and not settings.eager and not only_eager:
            shapes = self._shapes * plain.micro_batch  # a batch may be short by any number of images
            eager_too = exchanges_all or shapes > MOST_GRAPHS
            yield replace(plain, graphs=min(shapes, MOST_GRAPHS), eager_beside_graphs=eager_too)
        if not plain.recomputed and self._source.attends_in_chunks(runtime.device.type, runtime.precision):
            yield replace(plain, keep_attention=True)
        # A new token's vectors stay on the device, and the optimizer keeps all of its weights in one place.
        if runtime.can.own_memory and not plain.bf16_weights and not settings.token:
            yield replace(plain, offload=True)

    def _rows(self) -> list[int]:
        """The numbers of images that a pass may have, fewest first."""
        settings = self._settings
        paired = 2 if any(concept.class_prompt for concept in settings.each_concept()) else 1
        # Accumulated batches run faster together, up to a point.
        squares = 2 if self._runtime.device.type == "cpu" else 16
        useful = squares * SQUARE // math.prod(self._estimate.footprint.size)
        most = paired * max(settings.batch_size, min(settings.batch_size * settings.accumulate, useful))
        rows = sorted({math.ceil(most / 2**halvings) for halvings in range(most.bit_length() + 1)})
        if not self._engine.uses_torch_device:  # the card's memory is not known, so accumulated batches are not joined
            return [size for size in rows if size <= paired * settings.batch_size]
        return rows

    def _recomputed(self) -> Sequence[int]:
        most = self._estimate.most_recomputed
        if self._settings.gradient_checkpointing:
            return [most]
        return range(most + 1) if self._engine.allows("gradient_checkpointing", True) else [0]

    def _numerics(self) -> list[Numerics]:
        """Those that were asked for, then leaner ones."""
        settings = self._settings
        numerics = [(settings.optimizer == "adamw8bit", False)]
        has_eight_bit = (
            self._runtime.can.eight_bit and self._engine.allows("optimizer", "adamw8bit") and not settings.shard
        )
        if self._full and has_eight_bit and "adamw" in settings.optimizer:
            numerics.append((True, False))
            if self._runtime.precision == "bf16" and not settings.ema:
                numerics.append((True, True))
        return list(dict.fromkeys(numerics))

    def _cost(self, plan: MemoryPlan) -> tuple[bool, bool, bool, float]:
        """Whatever changes the result comes last. The factors only rank the rest, and are not measurements."""
        time = (1 + 0.4 * plan.recomputed / (self._estimate.most_recomputed + 1)) * (1 + 0.1 / plan.micro_batch)
        if plan.graphs or plan.keep_attention:
            time *= 0.85
        if plan.sharded:
            time += 0.5
        if plan.offload:
            time += 4 if self._full else 0.5
        if not plan.previews:
            time *= WORTH_OF_PREVIEWS
        lacks_what_was_asked = self._settings.asks_for_previews and not plan.previews
        return plan.bf16_weights, plan.eight_bit, lacks_what_was_asked, time


def _needed(plan: MemoryPlan) -> float:
    """Its GiB, rounded up so that this much is enough."""
    return math.ceil(10 * plan.peak / GIB) / 10
