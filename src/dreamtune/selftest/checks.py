"""What the trials must show."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from dreamtune.errors import first_line
from dreamtune.files import scratch
from dreamtune.progress.reporter import Reporter
from dreamtune.runtime.device import Runtime
from dreamtune.selftest.trials import ROUNDING_GIB, Outcome, Trial, TrialError, run_in_subprocess

# How far two runs may differ, as a share of their size. On a CPU, bf16 moves these by about 0.2% and 0.5%,
# a learning rate that is stuck by 2% and 5%, and losing every update by 5% and 20%.
LOSS_TOLERANCE = 0.01
NORM_TOLERANCE = 0.1
WARM_UP_STEPS = 5
FEWEST_STEPS_A_SECOND = 0.1  # no target: a card this slow is busy, or is spilling into system memory


@dataclass(frozen=True)
class Verdict:
    result: Literal["pass", "FAIL", "not applicable"]
    figures: str


def run_checks(runtime: Runtime, workspace: Path, reporter: Reporter) -> dict[str, Verdict]:
    """Each check's verdict, by its title. Nothing stays in `workspace`."""
    checks = Checks(runtime, workspace)
    titled: dict[str, Callable[[], Verdict]] = {
        "Training in fp32": checks.training,
        "Half precision against fp32": checks.half_precision,
        "CUDA graphs against eager": checks.capture,
        "Planned VRAM against real": checks.planned_vram,
        "VRAM outside PyTorch": checks.outside_vram,
        "Speed": checks.speed,
    }
    verdicts = {}
    for title, check in reporter.track("Testing", titled.items(), len(titled)):
        try:
            verdicts[title] = check()
        except Exception as error:  # the other checks may still have something to show
            verdicts[title] = Verdict("FAIL", first_line(error))
    return verdicts


class Checks:
    """Each trial is run when a check first needs it, and only once."""

    def __init__(self, runtime: Runtime, workspace: Path) -> None:
        self._runtime = runtime
        self._workspace = workspace
        self._outcomes: dict[Trial, Outcome] = {}

    def training(self) -> Verdict:
        steps = self._eager("fp32").steps
        updates = sum(not step["skipped"] for step in steps)
        return _judged(updates == len(steps), f"{updates} of {len(steps)} steps updated the miniature")

    def half_precision(self) -> Verdict:
        precision = self._runtime.precision
        if precision == "fp32":
            return Verdict("not applicable", "this device trains in fp32")
        return _compared(self._eager(precision), self._eager("fp32"), precision)

    def capture(self) -> Verdict:
        if not self._runtime.has_graphs:
            return Verdict("not applicable", "needs an NVIDIA card")
        precision = self._runtime.precision
        captured = self._outcome(Trial(str(self._runtime.device), precision))
        if "CUDA graphs" not in captured.plans()[-1].measures:
            return Verdict("FAIL", "the miniature was planned without graphs")
        if lost := captured.lost_graphs():
            return Verdict("FAIL", lost)
        return _compared(captured, self._eager(precision), precision)

    def planned_vram(self) -> Verdict:
        if not self._runtime.can.own_memory:
            return Verdict("not applicable", "needs a graphics card")
        outcome = self._full_size()
        plan, *leaner = outcome.plans()
        figures = f"planned {plan.peak_gib:.1f} GiB, reserved {outcome.reserved_gib:.2f}, limit {plan.limit_gib:.2f}"
        if leaner or "out of memory" in outcome.lost_graphs():
            return Verdict("FAIL", f"ran out of memory: {figures}")
        return _judged(outcome.reserved_gib <= plan.limit_gib, figures)

    def outside_vram(self) -> Verdict:
        if not self._runtime.can.own_memory:
            return Verdict("not applicable", "needs a graphics card")
        outcome = self._full_size()
        set_aside = outcome.free_gib - outcome.plans()[0].budget_gib
        figures = f"took {outcome.outside_gib:.2f} GiB, with about {set_aside:.1f} set aside"
        return _judged(outcome.outside_gib <= set_aside + ROUNDING_GIB, figures)

    def speed(self) -> Verdict:
        runtime = self._runtime
        outcome = self._full_size() if runtime.can.own_memory else self._eager(runtime.precision)
        rate = 1 / statistics.median(step["seconds"] for step in outcome.steps[WARM_UP_STEPS:])
        figures = f"{rate:.2f} steps/s on {outcome.model}; {runtime.precision}, {outcome.plans()[-1].measures}"
        if lost := outcome.lost_graphs():
            return Verdict("FAIL", f"{figures}. {lost}")
        return _judged(rate >= FEWEST_STEPS_A_SECOND, figures)

    def _eager(self, precision: str) -> Outcome:
        return self._outcome(Trial(str(self._runtime.device), precision, eager=True))

    def _full_size(self) -> Outcome:
        return self._outcome(Trial(str(self._runtime.device), self._runtime.precision, full_size=True))

    def _outcome(self, trial: Trial) -> Outcome:
        if trial not in self._outcomes:
            with scratch(self._workspace) as folder:
                outcome = run_in_subprocess(trial, folder)
            if outcome.error:
                outcome = replace(outcome, error=outcome.error.replace(str(folder), str(self._workspace)))
            self._outcomes[trial] = outcome
        outcome = self._outcomes[trial]
        if outcome.error:
            raise TrialError(f"Training {outcome.model} in {trial.precision} failed. {outcome.error}")
        return outcome


def _judged(passed: bool, figures: str) -> Verdict:
    return Verdict("pass" if passed else "FAIL", figures)


def _compared(found: Outcome, expected: Outcome, precision: str) -> Verdict:
    """Steps that overflowed are left out. A few do while fp16 finds its loss scale."""
    pairs = [pair for pair in zip(found.steps, expected.steps, strict=True) if not any(x["skipped"] for x in pair)]
    total = len(expected.steps)
    if len(pairs) < total / 2:
        return Verdict("FAIL", f"{total - len(pairs)} of {total} steps overflowed in {precision}")
    differences = []
    for name in ("loss", "grad_norm"):
        reference = [step[name] for _, step in pairs]
        differences.append(math.dist([step[name] for step, _ in pairs], reference) / math.hypot(*reference))
    loss, norm = differences
    # Each update that only one of them made sets the two further apart.
    leeway = 1 + sum(a["skipped"] != b["skipped"] for a, b in zip(found.steps, expected.steps, strict=True))
    most_loss = LOSS_TOLERANCE * leeway
    most_norm = NORM_TOLERANCE * leeway
    figures = (
        f"{precision}, {len(pairs)} steps: loss differs by {loss:.2%} (limit {most_loss:.0%}), "
        f"gradient norm by {norm:.2%} (limit {most_norm:.0%})"
    )
    return _judged(loss <= most_loss and norm <= most_norm, figures)
