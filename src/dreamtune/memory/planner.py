"""Chooses the fastest way to train that fits. Every amount of memory is in bytes."""

import math
from collections.abc import Sequence
from dataclasses import replace

from dreamtune.data.images import Size
from dreamtune.errors import DreamtuneError
from dreamtune.memory.candidates import Candidates
from dreamtune.memory.estimate import Estimate
from dreamtune.memory.generation import IMAGES_AT_ONCE
from dreamtune.memory.pace import Pace
from dreamtune.models.memory_plan import MemoryPlan, Numerics, Storage
from dreamtune.models.model import Model
from dreamtune.models.source import Source
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import GIB
from dreamtune.settings import Resolved

STEP_DOWN = 0.85  # after a plan has run out of memory, the next should take at most this share of it
WORTH_QUANTISING = 2  # a truer format is given up only if its step takes more than this many times as long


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
        self._lacks_bf16 = runtime.can.own_memory and runtime.precision == "fp32" and not source.family.runs_in_fp16
        self._full = settings.method == "full"
        self._candidates = Candidates(source, settings, runtime, sizes, chunks)
        estimate = Estimate(source, settings, runtime, sizes, chunks, references)
        self._estimate = estimate
        self._pace = Pace(estimate.footprint, estimate.denoiser, runtime, estimate.recomputable_blocks, full=self._full)

    def choose(self, budget: float, host: float, fixed: Numerics | None = None, leeway: float = 1) -> MemoryPlan:
        """Returns the best plan that fits in `budget` on the device and `host` in system memory.

        If none does, the leanest may take `leeway` times the budget. `fixed` holds a resumed run to its numerics.
        """
        text_storage = self._estimate.text_storage(budget, host)
        if best := self._best(budget, budget, host, text_storage, fixed):
            return self._with_fastest_previews(best, budget)
        by_format = [self._leanest(host, text_storage, [each], fixed) for each in self._candidates.storages(fixed)]
        if within_leeway := [plan for plan in by_format if plan.peak <= budget * leeway]:
            return within_leeway[0]
        raise DreamtuneError(self._refusal(min(by_format, key=lambda plan: plan.peak), budget, host, fixed))

    def leaner(self, failed: MemoryPlan, host: float, fixed: Numerics | None) -> MemoryPlan:
        """Returns the plan to try after one that ran out. The last try is the leanest, however little it saves."""
        text_storage = self._estimate.text_storage(STEP_DOWN * failed.peak, host)
        encoders_took_most = self._estimate.of(replace(failed, text_storage=text_storage)).peak < failed.peak
        training_budget = failed.training_peak if encoders_took_most else STEP_DOWN * failed.training_peak
        if best := self._best(math.inf, training_budget, host, text_storage, fixed):
            return best
        leanest = self._leanest(host, text_storage, self._candidates.storages(fixed), fixed)
        if leanest.training_peak < failed.training_peak:
            return leanest
        needs = f"{_needed_gib(failed)} GiB on {self._device}"
        raise DreamtuneError(f"This run needs at least {needs}, and memory ran out. {self._advice}")

    def apply_recomputation(self, model: Model) -> None:
        """Turns on gradient checkpointing in as many blocks as the model's plan says, the largest first."""
        blocks = self._estimate.footprint.by_size()
        if count := model.plan.recomputed:
            model.recompute(blocks[:count], text=count == len(blocks))

    def _best(
        self, budget: float, training_budget: float, host: float, text_storage: Storage, fixed: Numerics | None
    ) -> MemoryPlan | None:
        """Returns the best plan in the truest format that fits at a sensible speed, if any fits."""
        by_format = []
        for storage in self._candidates.storages(fixed):
            plans = self._estimated_plans(storage, text_storage, training_budget, host, fixed)
            fitting = [plan for plan in plans if plan.peak <= budget and plan.training_peak <= training_budget]
            if fitting:
                by_format.append(min(fitting, key=self._cost))
                if not by_format[-1].storage.ring:  # only uploads are slow enough to be worth a coarser format
                    break
        fastest_time = min(map(self._pace.step_time, by_format), default=0)
        return next((plan for plan in by_format if self._pace.step_time(plan) <= WORTH_QUANTISING * fastest_time), None)

    def _leanest(
        self, host: float, text_storage: Storage, storages: Sequence[Storage], fixed: Numerics | None
    ) -> MemoryPlan:
        plans = [plan for each in storages for plan in self._estimated_plans(each, text_storage, 0, host, fixed)]
        return min(plans, key=lambda plan: (plan.peak, plan.training_peak, self._cost(plan)))

    def _estimated_plans(
        self, storage: Storage, text_storage: Storage, budget: float, host: float, fixed: Numerics | None
    ) -> list[MemoryPlan]:
        """Returns the plans in this format that fit in `host`. Those over `budget` also come with leaner storage."""
        estimate = self._estimate
        if storage.quantize != "none":  # whatever the budget, so that it never decides which layers are quantised
            storage = replace(storage, modulation_ahead=self._candidates.may_modulate_ahead)
        if storage.quantize != "none" and not (fixed and fixed.exceptions is not None):
            storage = estimate.denoiser.with_spare(storage)
        plans = []
        for candidate in self._candidates.plans(estimate.recomputable_blocks, fixed):
            plan = estimate.of(replace(candidate, storage=storage, text_storage=text_storage))
            plans.append(plan)
            if plan.training_peak > budget and not storage.modulation_ahead and self._candidates.may_modulate_ahead:
                plan = estimate.of(replace(plan, storage=replace(storage, modulation_ahead=True)))
                plans.append(plan)
            if plan.training_peak > budget and self._candidates.may_stream(plan):
                plans += estimate.streaming(plan, budget, host)
        return [plan for plan in plans if plan.host <= host]

    def _refusal(self, leanest: MemoryPlan, budget: float, host: float, fixed: Numerics | None) -> str:
        """Returns what the run needs, and what would help."""
        needs = f"{_needed_gib(leanest)} GiB on {self._device}"
        storages = self._candidates.storages(fixed)
        text_storage = leanest.text_storage
        plans = [
            plan for each in storages for plan in self._estimated_plans(each, text_storage, budget, math.inf, fixed)
        ]
        with_more_host = min(plans, key=lambda plan: (max(plan.peak, budget), plan.host))
        if with_more_host.peak < leanest.peak and with_more_host.host > host:
            host_gib = math.ceil(with_more_host.host / GIB)
            needs += f", or {_needed_gib(with_more_host)} with {host_gib} GiB of free system memory"
        advice = self._advice
        coarser = [each for each in self._candidates.formats() if each != leanest.storage.quantize]
        for quantize in coarser if len(storages) == 1 else ():
            if self._best(budget, budget, host, text_storage, Numerics(quantize=quantize)):
                advice = f"It would fit with --quantize {quantize}."
                break
        return f"This run needs at least {needs}, and it has {max(budget, 0) / GIB:.1f}. {advice}"

    @property
    def _advice(self) -> str:
        if self._full:
            return "Close other programs, or try --method lora or a smaller --resolution."
        if self._lacks_bf16:
            return (
                "Close other programs, or try a smaller --resolution or --rank. This model overflows in fp16, and "
                "takes about half as much in bf16, which needs an RTX 30-series card or later."
            )
        if self._settings.train_text_encoder:
            return "Close other programs, or try --no-train-text-encoder, or a smaller --resolution or --rank."
        return "Close other programs, or try a smaller --resolution or --rank."

    def _with_fastest_previews(self, plan: MemoryPlan, budget: float) -> MemoryPlan:
        """Returns the plan with its spare memory spent on generating previews faster."""
        for images in IMAGES_AT_ONCE:
            faster = self._estimate.of(replace(plan, images_at_once=images, decode_in_strips=False))
            if faster.peak <= budget:
                return faster
        return plan

    def _cost(self, plan: MemoryPlan) -> tuple[bool, bool, bool, float]:
        """Returns a key that sorts the best plan of a format first. Whatever changes the result is a last resort."""
        lacks_asked_previews = self._settings.asks_for_previews and not plan.previews
        return plan.bf16_weights, plan.eight_bit, lacks_asked_previews, self._pace.step_time(plan)


def _needed_gib(plan: MemoryPlan) -> float:
    """Returns the plan's peak, rounded up to a tenth so that this much is enough."""
    return math.ceil(10 * plan.peak / GIB) / 10
