"""The whole life of one run on a simulated card: `train`, then `sample`, then `evaluate`."""

import os
import shutil
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
from PIL import Image

import dreamtune
from benchmarks.vram.card import Card, Trace
from benchmarks.vram.weightless import weightless
from dreamtune.memory.planner import Planner
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.runtime.memory import GIB

# The photos' aspect ratios, in turn. The largest comes twice, so that it fills a batch.
ASPECT_RATIOS = [(1, 1), (3, 4), (1, 1), (3, 2), (9, 16), (4, 3), (2, 3)]
FREE_RAM_GIB = 26  # of 32 GB
OTHER_RAM_GIB = 1.5  # of that, for what is no tensor: the driver, and the rounding of pinned memory
SAMPLING_STEPS = 2  # later ones repeat the allocations of the second


@dataclass(frozen=True)
class Case:
    kind: str  # of stand-in model
    options: dict[str, Any] = field(default_factory=dict)
    photos: int = 5
    precision: str = "bf16"
    extra: Literal["", "training adapter", "preview model"] = ""  # that the run needs beside its model
    edits: bool = False  # whether each photo has a reference
    free_gib: tuple[float, ...] = (2.9, 4.7, 6.7, 10.7, 14.5, 22.0)  # of cards of 4, 6, 8, 12, 16 and 24 GB


@dataclass(frozen=True)
class Outcome:
    plan: MemoryPlan | None  # None if the run was refused before it began
    reserved: float = 0  # the most that the allocator held in training, in bytes
    problem: str = ""
    host: float = 0  # the most that tensors took in system memory in training


class _Listener(dreamtune.Reporter):
    def __init__(self) -> None:
        self.said: list[str] = []

    def say(self, message: str) -> None:
        self.said.append(message)


def live(case: Case, model: Path, judges: dict[str, str], free_gib: float, traces: dict[Hashable, Trace]) -> Outcome:
    """Runs the case on a card with that much free. Any failed allocation is a problem, even one that is survived."""
    card = Card(free_gib * GIB, case.precision)
    plans: list[MemoryPlan] = []
    choose = Planner.choose

    def choose_and_note(*arguments: Any, **named: Any) -> MemoryPlan:
        plans.append(choose(*arguments, **named))
        return plans[-1]

    with (
        TemporaryDirectory() as folder,
        patch.dict(os.environ, DREAMTUNE_CACHE=str(Path(folder, "cache"))),
        patch.object(Planner, "choose", choose_and_note),
        patch("dreamtune.run.execution.free_host_bytes", lambda _: FREE_RAM_GIB * GIB),
        patch("dreamtune.run.generating.free_host_bytes", lambda _: FREE_RAM_GIB * GIB),
        card.installed(),
        weightless(card, traces),
    ):
        listener = _Listener()
        common: dict[str, Any] = {"device": "meta", "reporter": listener}
        try:
            run = dreamtune.train(**_training(case, Path(folder)), model=model, **common)
            reserved = card.allocator.peak_reserved
            host = card.host.peak
            common |= {"prompt": "a photo of sks dog", "steps": SAMPLING_STEPS}
            reference = {"reference": Path(folder, "photos", "0.png")} if case.edits else {}
            dreamtune.sample(run, count=4, **reference, **common)
            scores = dreamtune.evaluate(run, count=2, checkpoint=_steps(case), **judges, **common)
        except dreamtune.DreamtuneError as error:
            if not plans and "needs at least" in str(error):
                return Outcome(None)
            return Outcome(plans[0] if plans else None, problem=" ".join([str(error), *card.failures[:1]]))
        problems = card.failures + [line for line in listener.said if "without a CUDA graph" in line]
        if not case.edits:  # which has no score for following its prompt
            problems += scores["missing"].values()
        if plans[0].streamed and host > plans[0].host:
            problems.append(f"Training took {host / GIB:.1f} GiB of system memory.")
        if plans[0].previews and not list(run.glob("samples/step-*")):
            problems.append("No preview was generated.")
        if card.host.peak > (FREE_RAM_GIB - OTHER_RAM_GIB) * GIB:
            problems.append(f"Tensors took {card.host.peak / GIB:.1f} GiB of system memory.")
        return Outcome(plans[0], reserved, problems[0] if problems else "", host)


def _steps(case: Case) -> int:
    """Returns enough steps for every shape to earn a graph."""
    return 4 * case.photos


def _training(case: Case, folder: Path) -> dict[str, Any]:
    """Writes the photos, and returns `train`'s options."""
    (folder / "photos").mkdir()
    rng = np.random.default_rng(0)
    for number in range(case.photos):
        width, height = ASPECT_RATIOS[number % len(ASPECT_RATIOS)]
        coarse = Image.fromarray(rng.integers(256, size=(2, 2, 3), dtype=np.uint8))
        coarse.resize((32 * width, 32 * height)).save(folder / "photos" / f"{number}.png")
    references = {"references": shutil.copytree(folder / "photos", folder / "before")} if case.edits else {}
    return {
        **references,
        "data": folder / "photos",
        "output": folder / "run",
        "prompt": "a photo of sks dog",
        "interpolation": "nearest",
        "steps": _steps(case),
        "checkpoint_every": _steps(case) // 2,
        "validate_every": _steps(case) // 2,
        "previews": [{"prompt": "a photo of sks dog", "steps": SAMPLING_STEPS}],
    } | case.options
