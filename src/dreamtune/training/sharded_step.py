"""The step of a process that holds a slice of each weight. Checkpoints are whole, so any team can resume them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dreamtune.adapters.methods import Trainable
from dreamtune.tensors.named import Tensors
from dreamtune.training.step import Step


class ShardedStep(Step):
    def __init__(self, loss: Callable[[Tensors], Tensor], trainable: Trainable, *rest: Any) -> None:
        super().__init__(loss, trainable, *rest)
        self._world, self._group = self.runtime.world, self.runtime.world.group(self.runtime.device)
        self._lengths = {name: len(weight) for name, weight in trainable.leaves.items()}
        self._gain = self._world.size  # FSDP divides the sum by this

    def gradient_norms(self) -> Tensor:
        squares = super().gradient_norms().square()
        dist.all_reduce(squares, group=self._group)
        return squares.sqrt()

    def whole_state(self) -> dict[str, Tensor]:
        """In the leader's system memory."""
        gathered = ((name, self._gather(name, tensor.detach())) for name, tensor in self.state().items())
        return {name: tensor.cpu() for name, tensor in gathered if self._world.is_main}

    def _rows(self, name: str, tensor: Tensor) -> tuple[int, int]:
        """Of the weight that a piece of state is cut like: in all, and in a slice. 0 if it is not cut."""
        length = self._lengths.get(name.split("/")[1], 0) if "/" in name and tensor.ndim else 0
        return length, -(-length // self._world.size)

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        _, rows = self._rows(name, whole)
        return whole[self._world.rank * rows :][:rows] if rows else whole

    def _gather(self, name: str, tensor: Tensor) -> Tensor:
        length, rows = self._rows(name, tensor)
        if not length:
            return tensor
        pieces = [tensor.new_zeros(rows, *tensor.shape[1:]) for _ in range(self._world.size)]
        padded = torch.cat([tensor, pieces[0][len(tensor) :]])
        dist.all_gather(pieces, padded, self._group)
        return torch.cat(pieces)[:length]
