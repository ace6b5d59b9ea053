"""The step of a process that holds a slice of each weight. Checkpoints are whole, so any world can resume them."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from dreamtune.adapters.methods import Trainable
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.runtime.device import Runtime
from dreamtune.settings import Resolved
from dreamtune.training.step import Loss, Step


class ShardedStep(Step):
    """FSDP cuts each weight along its first dimension into slices of one length. The last may be short or empty."""

    def __init__(
        self, loss: Loss, trainable: Trainable, settings: Resolved, runtime: Runtime, plan: MemoryPlan
    ) -> None:
        super().__init__(loss, trainable, settings, runtime, plan)
        self._world = runtime.world
        self._group = runtime.world.group(runtime.device)
        self._whole_lengths = {name: len(weight) for name, weight in trainable.leaves.items()}
        self._gradient_factor = self._world.size  # FSDP averages the processes' gradients, and the step needs the sum

    def gradient_norms(self) -> Tensor:
        squares = super().gradient_norms().square()
        dist.all_reduce(squares, group=self._group)
        return squares.sqrt()

    def whole_state(self) -> dict[str, Tensor]:
        """The state for a checkpoint, in the main process's system memory. The other processes get an empty one."""
        state = {}
        for name, part in self.state().items():
            whole = self._gather(name, part.detach())
            if self._world.is_main:
                state[name] = whole.cpu()
        return state

    def _local_part(self, name: str, whole: Tensor) -> Tensor:
        whole_length = self._whole_length(name, whole)
        if not whole_length:
            return whole
        length = self._slice_length(whole_length)
        start = self._world.rank * length
        return whole[start : start + length]

    def _gather(self, name: str, part: Tensor) -> Tensor:
        """Every process's slice of a tensor of the state, joined along the first dimension."""
        whole_length = self._whole_length(name, part)
        if not whole_length:
            return part
        length = self._slice_length(whole_length)
        slices = [part.new_zeros(length, *part.shape[1:]) for _ in range(self._world.size)]
        padding = slices[0][len(part) :]
        dist.all_gather(slices, torch.cat([part, padding]), self._group)
        return torch.cat(slices)[:whole_length]

    def _whole_length(self, name: str, tensor: Tensor) -> int:
        """The first dimension of the weight that a tensor of the state is cut like, or 0 if it is not cut."""
        if "/" not in name or tensor.ndim == 0:  # a counter
            return 0
        weight_name = name.split("/")[1]
        return self._whole_lengths.get(weight_name, 0)

    def _slice_length(self, whole_length: int) -> int:
        return math.ceil(whole_length / self._world.size)
