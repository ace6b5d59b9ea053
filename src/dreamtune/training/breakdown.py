"""Decides whether a set of weights deserves to be saved, and whether a run may be called a success."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.runtime.memory import out_of_memory
from dreamtune.tensors.named import Tensors, checksum, under
from dreamtune.training.step import Step

ADVICE = "Earlier checkpoints are kept. Try a lower --lr, or --precision fp32."


class Health:
    def __init__(self, step: Step, loss: Callable[[Tensors], Tensor]) -> None:
        """To be made while the weights are still as they started."""
        self._step = step
        self._loss = loss
        self._parts = sorted({name.partition(".")[0] for name in step.weights})
        self._at_first = {part: checksum(under(f"{part}.", step.weights)) for part in self._parts}

    @torch.no_grad()
    def check_usable(self, step: int, batches: Iterable[Tensors]) -> None:
        """Weights can be finite and still so large that the model's output is not, so it is tried out."""
        results = (self._loss(self._step.runtime.send(batch)).isfinite() for batch in batches)
        try:
            works = any(results)
        except RuntimeError as error:
            if self._step.plan.sharded or not out_of_memory(error):  # other shards may be waiting inside the same pass
                raise
            works = True  # not being able to look is no reason to lose them
        if not works or not all(weight.isfinite().all() for weight in self._step.weights.values()):
            raise DreamtuneError(f"Training broke down by step {step:,}: the model no longer gives numbers. {ADVICE}")

    def check_learnt(self) -> None:
        step = self._step
        if not step.updates:
            raise DreamtuneError("Every step overflowed, so nothing was learnt. Try more --steps, or --precision fp32.")
        # Weight decay alone would move weights that never had a gradient.
        reached = {
            name.partition(".")[0] for name, peak in zip(step.weights, step.peak_norms.tolist(), strict=True) if peak
        }
        for part in self._parts:
            if part not in reached:
                raise DreamtuneError(f"No gradient ever reached the {part}, so it learnt nothing.")
            if checksum(under(f"{part}.", step.weights)) == self._at_first[part]:
                raise DreamtuneError(f"The {part} is unchanged. Try a higher --lr, more --steps or a shorter warm-up.")
