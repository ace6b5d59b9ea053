"""Which curves of a run are shown, and where a curve and its axes go in an SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dreamtune.evaluation.rule import VALIDATION_LOSS

# Titles, by the key in metrics.jsonl.
LOSS_CURVES = {"loss": "Training loss", VALIDATION_LOSS: "Validation loss"}
CURVES = LOSS_CURVES | {"lr": "Learning rate"}
MAX_POINTS = 100  # means of several steps, as one step's loss is mostly the luck of its timestep
MAX_DOTS = 30
# The plot's edges within the template's view box.
LEFT = 58
RIGHT = 384
TOP = 12
BOTTOM = 172


@dataclass(frozen=True)
class Chart:
    """A curve in the SVG's coordinates."""

    points: list[tuple[float, float]]
    dotted: bool
    x_ticks: dict[float, str]  # labels, by position
    y_ticks: dict[float, str]
    marker: float | None  # the x of a vertical line
    frame: tuple[int, int, int, int] = (LEFT, RIGHT, TOP, BOTTOM)


def chart(points: Sequence[tuple[int, float]], last_step: int, marked_step: int | None) -> Chart:
    last_step = max(last_step, 1)
    low = min(value for _, value in points)
    high = max(value for _, value in points)
    if math.isclose(low, high):  # a flat curve goes in the middle
        low = 0
        high = 2 * abs(high) or 1
    levels = _round_numbers(low, high)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    tick_steps = [step for step in _round_numbers(0, last_step) if step <= last_step and step % 1 == 0]
    return Chart(
        points=[(x(step), y(value)) for step, value in points],
        dotted=len(points) <= MAX_DOTS,
        x_ticks={x(step): f"{step:,.0f}" for step in tick_steps},
        y_ticks={y(level): f"{level:.5g}" for level in levels},
        marker=x(marked_step) if marked_step and marked_step <= last_step else None,
    )


def _round_numbers(low: float, high: float) -> list[float]:
    """About five evenly spaced round numbers that enclose the range."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(factor * power for factor in (1, 2, 5, 10) if 5.001 * factor * power >= high - low)
    first = math.floor(round(low / gap, 6))
    last = math.ceil(round(high / gap, 6))
    return [gap * multiple for multiple in range(first, last + 1)]
