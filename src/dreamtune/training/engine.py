"""What the trainer asks of an engine that runs the steps in place of PyTorch."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from dreamtune.models.model import Model
from dreamtune.progress.reporter import Reporter
from dreamtune.settings import Resolved
from dreamtune.tensors.named import Tensors
from dreamtune.training.step import Step


class Engine(Protocol):
    def __call__(self, batches: Sequence[Tensors], lr_factor: float) -> None:
        """Takes one step: a pass over each batch, then the update."""

    def write_back(self) -> None:
        """Copies the weights and the optimizer's state into the torch step and its model."""


# Its first arguments are the step to take over from, a batch's loss, and the tensors that get gradients.
EngineFactory = Callable[[Step, Callable[[Tensors], Tensor], Tensors, Model, Resolved, Reporter], Engine]
