"""ldm's LambdaLinearScheduler, as a piecewise linear schedule of the learning rate."""

from typing import Any, NamedTuple

from dreamtune.dropin.pinkney.config import YamlConfig
from dreamtune.dropin.pinkney.flags import MODEL
from dreamtune.errors import DreamtuneError

# Each holds a list with one entry a cycle. They are in the order of Cycle's fields.
KEYS = ("warm_up_steps", "cycle_lengths", "f_start", "f_max", "f_min")


class Cycle(NamedTuple):
    """Two straight lines: a warm-up, and a fall that is reckoned from the cycle's start."""

    warmup: float
    length: float
    f_start: float
    f_max: float
    f_min: float

    def factor(self, step: float) -> float:
        if step < self.warmup:
            return self.f_start + (self.f_max - self.f_start) * step / self.warmup
        return self.f_min + (self.f_max - self.f_min) * (1 - step / self.length)


def schedule_points(config: YamlConfig) -> str:
    """The value of --schedule-points: "step:factor" for each corner of the schedule, with commas between."""
    points: dict[int, float] = {}
    start = 0
    for cycle in _read_cycles(config):
        for step in (0, 1, cycle.warmup - 1, cycle.warmup, cycle.length):
            if 0 <= step <= cycle.length:
                # A cycle's last step is its own, not the next one's.
                points.setdefault(start + int(step), cycle.factor(step))
        start += int(cycle.length)
    return ",".join(f"{step}:{factor!r}" for step, factor in sorted(points.items()))


def _read_cycles(config: YamlConfig) -> list[Cycle]:
    columns = [config.get(f"{MODEL}.scheduler_config.params.{key}", [], _floats) for key in KEYS]
    cycles = [Cycle(*values) for values in zip(*columns, strict=False)]
    same_length = all(len(column) == len(cycles) for column in columns)
    if not cycles or not same_length or any(cycle.length < 1 for cycle in cycles):
        raise DreamtuneError(f"scheduler_config.params needs lists of one length for {', '.join(KEYS)}.")
    return cycles


def _floats(values: Any) -> list[float]:
    return [float(value) for value in values]
