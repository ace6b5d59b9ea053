"""The learning rate as a function of the step."""

import math

import numpy as np

from dreamtune.settings import Resolved

POLYNOMIAL_FLOOR = 1e-7  # the learning rate that it ends at, as in diffusers


def lr_factor(settings: Resolved, step: int) -> float:
    """The share of the full learning rate at a step counted from 0."""
    warmup = settings.warmup_steps or int(settings.warmup_share * settings.steps)
    if step < warmup:
        return step / warmup
    # The schedule runs its whole course between each restart and the next.
    past_restarts = [restart for restart in settings.restart_at if restart <= step]
    coming_restarts = [restart for restart in settings.restart_at if restart > step]
    start = max([warmup, *past_restarts])
    end = min([settings.steps, *coming_restarts])
    progress = (step - start) / (end - start)
    match settings.schedule:
        case "piecewise":
            steps, shares = zip(*settings.points(), strict=True)
            return float(np.interp(step, steps, shares))
        case "linear":
            return 1 - progress
        case "cosine" | "cosine_with_restarts":
            progress_in_cycle = (settings.schedule_cycles * progress) % 1
            return (1 + math.cos(math.pi * progress_in_cycle)) / 2
        case "polynomial":
            floor = min(1.0, POLYNOMIAL_FLOOR / settings.lr)
            return floor + (1 - floor) * math.pow(1 - progress, settings.schedule_power)
        case _:
            return 1.0
