"""Where a curve and its axes go in an SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

LEFT, RIGHT, TOP, BOTTOM = 58, 384, 12, 172  # within the template's view box
MOST_DOTS = 30


@dataclass(frozen=True)
class Chart:
    points: list[tuple[float, float]]
    dotted: bool
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]
    marker: float | None
    frame: tuple[int, int, int, int] = (LEFT, RIGHT, TOP, BOTTOM)


def chart(points: Sequence[tuple[int, float]], last_step: int, marked_step: int | None) -> Chart:
    values, last_step = [value for _, value in points], max(last_step, 1)
    low, high = min(values), max(values)
    if math.isclose(low, high):
        low, high = 0, 2 * abs(high) or 1
    levels = _round_numbers(low, high)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    return Chart(
        [(x(step), y(value)) for step, value in points],
        len(points) <= MOST_DOTS,
        {x(step): f"{step:,.0f}" for step in _round_numbers(0, last_step) if step <= last_step and step % 1 == 0},
        {y(level): f"{level:.5g}" for level in levels},
        x(marked_step) if marked_step and marked_step <= last_step else None,
    )


def _round_numbers(low: float, high: float) -> list[float]:
    """About five, evenly spaced, that enclose the range."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(factor * power for factor in (1, 2, 5, 10) if 5.001 * factor * power >= high - low)
    return [gap * place for place in range(math.floor(round(low / gap, 6)), math.ceil(round(high / gap, 6)) + 1)]
