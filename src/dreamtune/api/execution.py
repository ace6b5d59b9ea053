"""Carries out a plan: class images, then training under a memory plan that steps down if it must."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from dreamtune.api.plan import Plan
from dreamtune.data.cache import Cache
from dreamtune.data.examples import Example
from dreamtune.data.schedule import Schedule, Subject
from dreamtune.families.registry import open_model
from dreamtune.files import digest, file_digest
from dreamtune.runs import RunFolder
from dreamtune.runtime.device import tf32_products
from dreamtune.runtime.memory import GIB, capped, free_bytes, free_host_bytes
from dreamtune.stopping import Watch
from dreamtune.training.checkpoints import newest_good, numerics
from dreamtune.training.planner import Planner
from dreamtune.training.prior import class_examples
from dreamtune.training.trackers import tracking
from dreamtune.training.trainer import Trainer

# An estimate may be too high, so against the free memory the leanest plan is tried even a little over it.
LEEWAY, STEP_DOWN = 1.25, 0.85


def carry_out(plan: Plan, watch: Watch) -> list[Path]:
    settings, runtime = plan.settings, plan.runtime
    sizes = {group.framing.bucket(example.size) for group in plan.groups for example in group.dataset.examples}
    sizes |= {group.framing.size for group in plan.groups if group.concept.class_prompt}
    planner = Planner(plan.source, settings, runtime, sorted(sizes))
    budget = min(free_bytes(runtime), (settings.memory_gb or float("inf")) * GIB)
    attempt = _Attempt(plan, planner, watch, budget, leeway=1 if settings.memory_gb else LEEWAY)
    with capped(runtime, budget), tf32_products(settings.tf32), Cache(settings.cache_gb * 1e9) as cache:
        while True:
            try:
                return attempt.run(cache)
            except torch.OutOfMemoryError:
                watch.say("The device ran out of memory. Going on with a leaner plan.")
            attempt.step_down()  # outside the handler, whose traceback still holds the tensors


class _Attempt:
    def __init__(self, plan: Plan, planner: Planner, watch: Watch, budget: float, leeway: float) -> None:
        self._plan, self._planner, self._watch = plan, planner, watch
        self._budget, self._host, self._leeway = budget, free_host_bytes(), leeway
        self._memory = planner.choose(budget, self._host, leeway=leeway)
        self._claimed = False

    def run(self, cache: Cache) -> list[Path]:
        plan, settings, watch, run = self._plan, self._plan.settings, self._watch, RunFolder(self._plan.settings.output)
        classes = self._class_images()
        if not self._claimed:
            # An automatic precision follows the device, and a run may move to another device.
            run.claim(settings, _identity(plan, classes), plan.layout.root, watch, ["precision"] * plan.auto_precision)
            self._claimed = True
        if start := newest_good(run, watch):
            watch.say(f"Continuing from step {start:,}." if start < settings.steps else "This run has finished.")
            self._memory = self._planner.choose(self._budget, self._host, numerics(run, start), self._leeway)
        memory = self._memory
        watch.say(f"Memory: about {memory.peak / GIB:.1f} of {self._budget / GIB:.1f} GiB; {memory.describe()}")
        subjects = [
            Subject(g.dataset.examples, images, g.framing) for g, images in zip(plan.groups, classes, strict=True)
        ]
        schedule = Schedule(subjects, total_batch=settings.total_batch, seed=settings.seed)
        model = open_model(plan.source, plan.runtime, memory)
        with tracking(settings, plan.layout) as trackers:
            trainer = Trainer(model, schedule, cache, settings, plan.layout, trackers, watch, start)
            self._planner.apply_recomputation(model)
            trainer.warm_up()
            return trainer.train()

    def step_down(self) -> None:
        self._plan.runtime.reclaim()
        failed, self._watch.deferring = self._memory.peak, False
        # The last try is the leanest plan, however little it saves.
        self._budget, self._leeway = failed * STEP_DOWN, 0.999 / STEP_DOWN
        self._memory = self._planner.choose(self._budget, self._host, leeway=self._leeway)

    def _class_images(self) -> list[list[Example]]:
        base = open_model(self._plan.source, self._plan.runtime, self._memory)
        classes = [class_examples(base, group.concept, self._watch) for group in self._plan.groups]
        base.release(*base.source.networks)
        return classes


def _identity(plan: Plan, classes: Sequence[Sequence[Example]]) -> dict[str, Any]:
    """A run that differs in any of this is another run."""
    settings, groups = plan.settings, plan.groups
    # Class images in the cache follow from the model and the prompt, and may be made again with other rounding.
    own = [[x.digest for x in images] for group, images in zip(groups, classes, strict=True) if group.concept.class_dir]
    optional = {
        "concepts": [group.concept.shaping() for group in groups] if settings.concepts else None,
        "class_dir": own and digest(own),
        "start_from": [file_digest(path) for path in settings.start_from],
    }
    return {
        "data": digest([group.dataset.digest() for group in groups]),
        "model": plan.source.identity(),
        "total_batch": settings.total_batch,
        **settings.shaping(),
        **{name: value for name, value in optional.items() if value},
    }
