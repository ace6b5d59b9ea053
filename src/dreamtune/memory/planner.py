"""Chooses the fastest way to train that fits. Every amount of memory is in bytes."""

import math
from collections.abc import Sequence
from dataclasses import replace

from dreamtune.data.images import Size
from dreamtune.errors import DreamtuneError
from dreamtune.memory.candidates import Candidates
from dreamtune.memory.estimate import Estimate
from dreamtune.memory.generation import IMAGES_AT_ONCE, can_encode_text_on_cpu
from dreamtune.models.memory_plan import MemoryPlan, Numerics
from dreamtune.models.model import Model
from dreamtune.models.source import Source
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import GIB
from dreamtune.settings import Resolved

STEP_DOWN = 0.85  # after a plan has run out of memory, the next should take at most this share of it

# What each measure does to the time of a step, where a plain step takes 1. They only rank plans, and are not measured.
RECOMPUTING_TIME = 0.4  # with every block recomputed
PASS_OVERHEAD_TIME = 0.1  # which the images of a pass share
KEPT_ATTENTION_FACTOR = 0.85
SHARDING_TIME = 0.5
ADAPTER_OFFLOAD_TIME = 0.5
FULL_OFFLOAD_TIME = 4
NO_PREVIEWS_FACTOR = 1.25  # so previews that nobody asked for may cost the graphs, but not an offload


class Planner:
    def __init__(
        self,
        source: Source,
        settings: Resolved,
        runtime: Runtime,
        sizes: Sequence[Size],
        chunks: int = 1,
        references: int = 0,
    ) -> None:
        """`sizes` are the image sizes that will be trained on, and `chunks` the text chunks of the longest caption.

        `references` is the most that an image has.
        """
        self._settings = settings
        self._device = runtime.device
        self._text_may_move = can_encode_text_on_cpu(source, runtime)
        self._lacks_bf16 = runtime.can.own_memory and runtime.precision == "fp32" and not source.family.runs_in_fp16
        self._full = settings.method == "full"
        self._candidates = Candidates(source, settings, runtime, sizes, chunks)
        self._estimate = Estimate(source, settings, runtime, sizes, chunks, references)

    def choose(self, budget: float, host: float, fixed: Numerics | None = None, leeway: float = 1) -> MemoryPlan:
        """Returns the best plan that fits in `budget` on the device and `host` in system memory.

        If none does, the leanest may take `leeway` times the budget. `fixed` holds a resumed run to its numerics.
        """
        plans = self._estimated_plans(fixed)
        within_host = [plan for plan in plans if plan.host <= host]
        if fitting := [plan for plan in within_host if plan.peak <= budget]:
            return self._with_fastest_previews(min(fitting, key=self._cost), budget)
        leanest = min(within_host, key=lambda plan: (plan.peak, self._cost(plan)))
        if leanest.peak <= budget * leeway:
            return leanest
        needs = f"{_needed_gib(leanest)} GiB on {self._device}"
        offloaded = min(plans, key=lambda plan: (plan.peak, plan.host))
        if offloaded.peak < leanest.peak:
            needs += f", or {_needed_gib(offloaded)} with {offloaded.host / GIB:.0f} GiB of free system memory"
        raise DreamtuneError(f"This run needs at least {needs}, and it has {max(budget, 0) / GIB:.1f}. {self._advice}")

    def leaner(self, failed: MemoryPlan, host: float, fixed: Numerics | None) -> MemoryPlan:
        """Returns the plan to try after one that ran out. The last try is the leanest, however little it saves."""
        moved_text = self._estimate.of(replace(failed, text_on_cpu=True))
        if self._text_may_move and moved_text.peak < failed.peak:  # the text encoders took the most
            return moved_text
        plans = self._estimated_plans(fixed)
        within_host = [plan for plan in plans if plan.host <= host and plan.text_on_cpu == failed.text_on_cpu]
        leaner = [plan for plan in within_host if plan.training_peak < failed.training_peak]
        if not leaner:
            needs = f"{_needed_gib(failed)} GiB on {self._device}"
            raise DreamtuneError(f"This run needs at least {needs}, and memory ran out. {self._advice}")
        if clearly_leaner := [plan for plan in leaner if plan.training_peak <= STEP_DOWN * failed.training_peak]:
            return min(clearly_leaner, key=self._cost)
        return min(leaner, key=lambda plan: (plan.training_peak, self._cost(plan)))

    def apply_recomputation(self, model: Model) -> None:
        """Turns on gradient checkpointing in as many blocks as the model's plan says, the largest first."""
        blocks = self._estimate.footprint.by_size()
        if count := model.plan.recomputed:
            model.recompute(blocks[:count], text=count == len(blocks))

    @property
    def _advice(self) -> str:
        if self._full:
            return "Close other programs, or try --method lora or a smaller --resolution."
        if self._lacks_bf16:
            return "This model overflows in fp16. In bf16, which needs an RTX 30-series card or later, it takes half."
        if self._settings.train_text_encoder:
            return "Close other programs, or try --no-train-text-encoder, or a smaller --resolution or --rank."
        return "Close other programs, or try a smaller --resolution or --rank."

    def _estimated_plans(self, fixed: Numerics | None) -> list[MemoryPlan]:
        plans = self._candidates.plans(self._estimate.recomputable_blocks, fixed)
        return [self._estimate.of(plan) for plan in plans]

    def _with_fastest_previews(self, plan: MemoryPlan, budget: float) -> MemoryPlan:
        """Returns the plan with its spare memory spent on generating previews faster."""
        for images in IMAGES_AT_ONCE:
            faster = self._estimate.of(replace(plan, images_at_once=images, decode_in_strips=False))
            if faster.peak <= budget:
                return faster
        return plan

    def _cost(self, plan: MemoryPlan) -> tuple[bool, bool, bool, float, bool]:
        """Returns a key that sorts the best plan first. Whatever changes the result is a last resort."""
        lacks_asked_previews = self._settings.asks_for_previews and not plan.previews
        return plan.bf16_weights, plan.eight_bit, lacks_asked_previews, self._step_time(plan), plan.text_on_cpu

    def _step_time(self, plan: MemoryPlan) -> float:
        recomputing = RECOMPUTING_TIME * plan.recomputed / (self._estimate.recomputable_blocks + 1)
        overhead = PASS_OVERHEAD_TIME / plan.micro_batch
        time = (1 + recomputing) * (1 + overhead)
        if plan.graphs:
            time *= self._estimate.footprint.graph_time
        if plan.keep_attention:
            time *= KEPT_ATTENTION_FACTOR
        if plan.sharded:
            time += SHARDING_TIME
        if plan.offload and self._full:
            time += FULL_OFFLOAD_TIME
        elif plan.offload:
            time += ADAPTER_OFFLOAD_TIME
        if not plan.previews:
            time *= NO_PREVIEWS_FACTOR
        return time


def _needed_gib(plan: MemoryPlan) -> float:
    """Returns the plan's peak, rounded up to a tenth so that this much is enough."""
    return math.ceil(10 * plan.peak / GIB) / 10
