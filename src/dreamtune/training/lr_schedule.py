"""The learning rate as a function of the step."""

import math

import numpy as np

from dreamtune.settings import Resolved

POLYNOMIAL_FLOOR = 1e-7


def lr_factor(settings: Resolved, step: int) -> float:
    """The share of the full rate at a step counted from 0."""
    warmup = settings.warmup_steps or int(settings.warmup_share * settings.steps)
    if step < warmup:
        return step / warmup
    start = max([warmup, *(at for at in settings.restart_at if at <= step)])
    end = min([settings.steps, *(at for at in settings.restart_at if at > step)])
    progress = (step - start) / (end - start)
    match settings.schedule:
        case "piecewise":
            steps, shares = zip(*settings.points(), strict=True)
            return float(np.interp(step, steps, shares))
        case "linear":
            return 1 - progress
        case "cosine" | "cosine_with_restarts":
            return (1 + math.cos(math.pi * (settings.schedule_cycles * progress % 1))) / 2
        case "polynomial":
            floor = min(1.0, POLYNOMIAL_FLOOR / settings.lr)
            return floor + (1 - floor) * math.pow(1 - progress, settings.schedule_power)
        case _:
            return 1.0
