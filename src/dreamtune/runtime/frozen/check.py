"""Finds the layers that quantising harms, on the network and the data at hand, and keeps those in truer formats.

No one recipe is safe for every pretrained network, and only real passes show how true the gradient stays.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import torch
from torch import Tensor

from dreamtune.progress.reporter import Reporter
from dreamtune.runtime.frozen.formats import EXACT, FORMATS, Format, outline
from dreamtune.runtime.frozen.harm import measuring
from dreamtune.runtime.frozen.layer import FrozenLinear
from dreamtune.runtime.frozen.ring import room_for

TRUE_ENOUGH = 0.99  # the cosine between the gradient and the exact one
BATCHES = 4  # that a caller should give
STANDARD_ERRORS = 2.5  # of the batches' mean, as a margin for the batches that were not seen
TRIES = 4  # the first promotes no layer, and the last all that there is room for
CAUTION = 0.8  # the harms are rough, so each try aims this much lower than seems needed
AS_GOOD = 1.15  # if no try is true enough, a faster one may have this many times the least error
NOT_FINITE_HARM = 1e3  # where that of all the other layers together is 1
# The price of each weight in speed and memory, in no unit.
PRICES = {"nf4": 0, "int8": 1, "int8 weights": 2, "exact": 5}

Gradient = Callable[[], Tensor]  # runs a batch through the network, and returns the flat gradient of what learns


class Verdict(NamedTuple):
    exceptions: dict[str, str]  # the name of each promoted layer's format, by its path
    cosine: float  # the batches' mean; NaN if not even the exact network gives a gradient
    layers: int  # how many were checked


class _Promotion(NamedTuple):
    path: str
    format: Format
    relief: float  # the share of the whole harm that it takes away
    worth: float  # that for its price
    growth: int  # in bytes


def check(
    layers: Mapping[str, FrozenLinear], name: str, gradients: Sequence[Gradient], extra_bytes: float, reporter: Reporter
) -> Verdict:
    """Returns which layers cannot be in the format of this name, if all together may grow by `extra_bytes`.

    The layers must keep no weights, as their formats are changed. Each of `gradients` is called once with exact
    weights, and then once for each try.
    """
    ladder = list(FORMATS.values())[list(FORMATS).index(name) :]
    directions, harms = _exact_passes(layers, ladder, gradients, reporter)
    if not directions:
        return Verdict({}, math.nan, len(layers))
    promotions = _affordable(layers, ladder, harms, extra_bytes)
    remaining = _remaining_harms(float(harms[:, 0].sum()), promotions)

    verdicts = []
    count = 0
    for number in range(1, TRIES + 1):
        chosen = {promotion.path: promotion.format for promotion in promotions[:count]}
        for path, layer in layers.items():
            layer.format = chosen.get(path, ladder[0])
        passes = reporter.track(f"Checking {name}, try {number}", directions.items(), len(directions))
        errors = [_error(gradient(), exact) for gradient, exact in passes]
        exceptions = {path: chosen[path].name for path in layers if path in chosen}
        verdicts.append(Verdict(exceptions, 1 - fmean(errors), len(layers)))
        excess = _upper_bound(errors) / (1 - TRUE_ENOUGH)
        if excess <= 1:
            return verdicts[-1]
        if count == len(promotions):
            break
        aim = CAUTION * remaining[count] / excess if number < TRIES - 1 else 0
        count = next((more for more in range(count + 1, len(remaining)) if remaining[more] <= aim), len(promotions))
    return _fastest_of_the_truest(verdicts)


def _exact_passes(
    layers: Mapping[str, FrozenLinear], ladder: Sequence[Format], gradients: Sequence[Gradient], reporter: Reporter
) -> tuple[dict[Gradient, Tensor], Tensor]:
    """Returns the exact gradient's direction for each batch that has one, and the harms (layers, formats)."""
    directions = {}
    total = torch.zeros(len(layers), len(ladder), dtype=torch.float64)
    for gradient in reporter.track(f"Checking {ladder[0].name}, exact", gradients, len(gradients)):
        with measuring(layers, ladder[: ladder.index(EXACT)]) as measurements:
            direction = _direction(gradient())
        if direction.isfinite().all():
            directions[gradient] = direction
            harms = torch.stack([measurement.harms() for measurement in measurements]).double()
            whole = harms[:, 0].nan_to_num(0, 0).sum().clamp(min=torch.finfo(torch.float64).tiny)
            total[:, :-1] += (harms / whole).nan_to_num(NOT_FINITE_HARM, NOT_FINITE_HARM)  # each batch counts alike
    return directions, total / max(1, len(directions))


def _affordable(
    layers: Mapping[str, FrozenLinear], ladder: Sequence[Format], harms: Tensor, extra_bytes: float
) -> list[_Promotion]:
    """Returns the promotions that there is room for, the most worthwhile first. A layer's own stay in order."""
    every: list[_Promotion] = []
    for (path, layer), its_harms in zip(layers.items(), harms.tolist(), strict=True):
        every += _climb(path, layer, dict(zip(ladder, its_harms, strict=True)))
    promotions = []
    stuck = set()
    for promotion in sorted(every, key=lambda promotion: -promotion.worth):
        if promotion.growth > extra_bytes or promotion.path in stuck:
            stuck.add(promotion.path)
        else:
            promotions.append(promotion)
            extra_bytes -= promotion.growth
    return promotions


def _climb(path: str, layer: FrozenLinear, harms: Mapping[Format, float]) -> Iterator[_Promotion]:
    """Yields one layer's promotions, rung by rung. None is worth more than the one before it."""
    shape = torch.Size((layer.out_features, layer.in_features))
    sizes = {each: room_for(outline(each, shape, layer.weight.dtype)) for each in harms}
    current, *higher = harms
    ceiling = math.inf
    for index, rung in enumerate(higher):
        # A rung that gives little by itself is worth what it leads to.
        worths = [
            (harms[current] - harms[later]) / (PRICES[later.name] - PRICES[current.name]) for later in higher[index:]
        ]
        ceiling = min(ceiling, max(worths) / shape.numel())
        if ceiling <= 0:
            return
        yield _Promotion(path, rung, harms[current] - harms[rung], ceiling, sizes[rung] - sizes[current])
        current = rung


def _remaining_harms(whole: float, promotions: Sequence[_Promotion]) -> list[float]:
    """Returns the harm that is left after each number of promotions, from none to all."""
    remaining = [whole]
    for promotion in promotions:
        remaining.append(remaining[-1] - promotion.relief)
    return remaining


def _direction(gradient: Tensor) -> Tensor:
    """Returns the gradient at length 1, on the host. It is not finite if the gradient is zero."""
    gradient = gradient.float().cpu()
    scaled = gradient / gradient.abs().max()
    return scaled.div_(scaled.square().sum().sqrt())  # `norm` loses digits over many values


def _error(gradient: Tensor, exact: Tensor) -> float:
    """Returns 1 less the cosine to the exact direction. A gradient that is not finite has a cosine of 0."""
    error = float(_direction(gradient).sub_(exact).square_().sum()) / 2
    return error if math.isfinite(error) else 1.0


def _upper_bound(errors: Sequence[float]) -> float:
    spread = stdev(errors) if len(errors) > 1 else errors[0]
    return fmean(errors) + STANDARD_ERRORS * spread / math.sqrt(len(errors))


def _fastest_of_the_truest(verdicts: Sequence[Verdict]) -> Verdict:
    """Half precision has errors of its own, which no promotion takes away. So more may have been no better."""
    least_error = 1 - max(verdict.cosine for verdict in verdicts)
    tolerated = AS_GOOD * least_error
    if least_error <= 1 - TRUE_ENOUGH:  # it lacked only the margin
        tolerated = min(tolerated, 1 - TRUE_ENOUGH)
    return next(verdict for verdict in verdicts if 1 - verdict.cosine <= tolerated)
