"""What the trials must show."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from dreamtune.errors import first_line
from dreamtune.files import scratch
from dreamtune.progress.reporter import Reporter
from dreamtune.runtime.device import Runtime
from dreamtune.selftest.frozen_trial import STREAMED
from dreamtune.selftest.trials import ROUNDING_GIB, Outcome, StepMetrics, Trial, TrialError, run_in_subprocess

# How far two runs may differ, as a share of their size. On a CPU, bf16 moves these by about 0.2% and 0.5%,
# a learning rate that is stuck by 2% and 5%, and losing every update by 5% and 20%.
LOSS_TOLERANCE = 0.01
NORM_TOLERANCE = 0.1
# How far frozen layers' results may differ from plain ones'. On a CPU in bf16, they do by 1%, 4% and 30%.
FROZEN_TOLERANCES = {STREAMED: 0.03, "int8": 0.08, "nf4": 0.45}
WARM_UP_STEPS = 5
MIN_STEPS_A_SECOND = 0.1  # no target: a card this slow is busy, or is spilling into system memory


@dataclass(frozen=True)
class Verdict:
    result: Literal["pass", "FAIL", "not applicable"]
    figures: str


def run_checks(runtime: Runtime, workspace: Path, reporter: Reporter) -> dict[str, Verdict]:
    """Each check's verdict, by its title. Nothing stays in `workspace`."""
    checks = Checks(runtime, workspace)
    checks_by_title: dict[str, Callable[[], Verdict]] = {
        "Training in fp32": checks.training,
        "Half precision against fp32": checks.half_precision,
        "CUDA graphs against eager": checks.capture,
        "Streamed weights": checks.streaming,
        "Weights in int8": partial(checks.frozen_layers, "int8"),
        "Weights in NF4": partial(checks.frozen_layers, "nf4"),
        "Planned VRAM against real": checks.planned_vram,
        "VRAM outside PyTorch": checks.outside_vram,
        "Speed": checks.speed,
    }
    verdicts = {}
    for title, check in reporter.track("Testing", checks_by_title.items(), len(checks_by_title)):
        try:
            verdicts[title] = check()
        except Exception as error:  # the other checks may still have something to show
            verdicts[title] = Verdict("FAIL", first_line(error))
    return verdicts


class Checks:
    """The checks. Each trial is run when a check first needs it, and only once."""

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

    def streaming(self) -> Verdict:
        if not self._runtime.can.own_memory:
            return Verdict("not applicable", "needs a graphics card")
        return self.frozen_layers(STREAMED)

    def frozen_layers(self, kind: str) -> Verdict:
        precision = self._runtime.precision
        difference = self._outcome(Trial(str(self._runtime.device), precision, frozen=kind)).difference
        limit = FROZEN_TOLERANCES[kind]
        figures = f"{precision}: results differ from fp32 by {difference:.1%} (limit {limit:.0%})"
        return _judged(difference <= limit, figures)

    def planned_vram(self) -> Verdict:
        if not self._runtime.can.own_memory:
            return Verdict("not applicable", "needs a graphics card")
        outcome = self._full_size()
        plan, *later_plans = outcome.plans()
        figures = f"planned {plan.peak_gib:.1f} GiB, reserved {outcome.reserved_gib:.2f}, limit {plan.limit_gib:.2f}"
        if later_plans or "out of memory" in outcome.lost_graphs():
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
        steps_a_second = 1 / statistics.median(step["seconds"] for step in outcome.steps[WARM_UP_STEPS:])
        figures = (
            f"{steps_a_second:.2f} steps/s on {outcome.model}; {runtime.precision}, {outcome.plans()[-1].measures}"
        )
        if lost := outcome.lost_graphs():
            return Verdict("FAIL", f"{figures}. {lost}")
        return _judged(steps_a_second >= MIN_STEPS_A_SECOND, figures)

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


def _compared(actual: Outcome, expected: Outcome, precision: str) -> Verdict:
    """Whether two trials had the same losses and gradient norms.

    Steps that overflowed are left out. A few do while fp16 finds its loss scale.
    """
    all_pairs = list(zip(actual.steps, expected.steps, strict=True))
    pairs = [(step, reference) for step, reference in all_pairs if not step["skipped"] and not reference["skipped"]]
    if len(pairs) < len(all_pairs) / 2:
        return Verdict("FAIL", f"{len(all_pairs) - len(pairs)} of {len(all_pairs)} steps overflowed in {precision}")
    loss_error = _relative_error(pairs, "loss")
    norm_error = _relative_error(pairs, "grad_norm")
    # Each update that only one of them made sets the two further apart.
    leeway = 1 + sum(step["skipped"] != reference["skipped"] for step, reference in all_pairs)
    loss_limit = LOSS_TOLERANCE * leeway
    norm_limit = NORM_TOLERANCE * leeway
    figures = (
        f"{precision}, {len(pairs)} steps: loss differs by {loss_error:.2%} (limit {loss_limit:.0%}), "
        f"gradient norm by {norm_error:.2%} (limit {norm_limit:.0%})"
    )
    return _judged(loss_error <= loss_limit and norm_error <= norm_limit, figures)


def _relative_error(pairs: list[tuple[StepMetrics, StepMetrics]], key: str) -> float:
    """The distance between two runs' values of a metric, as a share of the norm of the second's."""
    values = [step[key] for step, _ in pairs]
    references = [reference[key] for _, reference in pairs]
    return math.dist(values, references) / math.hypot(*references)
