"""Data parallelism: adds up every process's gradients. The rows' weights already make that sum the mean."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dreamtune.adapters.methods import Trainable
from dreamtune.distributed.world import World

BUCKET_BYTES = 2**26


class GradientSync:
    """Sends a few flat buffers after the last pass, between the captured passes and the captured update."""

    overlaps = False

    def __init__(self, buffers: Sequence[Tensor], world: World) -> None:
        self.buffers, self._world = list(buffers), world
        self._groups = [world.group(buffer.device) for buffer in buffers]
        self._order = list(range(len(buffers)))  # the same in every process
        self._sent: list[Any] = []

    @contextmanager
    def last_pass(self) -> Iterator[None]:
        yield

    def finish(self) -> None:
        while len(self._sent) < len(self._order):
            self._send_next()
        for work in self._sent:
            work.wait()
        self._sent = []

    def _send_next(self) -> None:
        index = self._order[len(self._sent)]
        self._sent.append(dist.all_reduce(self.buffers[index], group=self._groups[index], async_op=True))


class OverlappedGradientSync(GradientSync):
    """Sends each bucket while the last backward pass goes on. That needs hooks, so that pass is never a replay."""

    overlaps = True

    def __init__(self, trainable: Trainable, tallies: Tensor, world: World) -> None:
        buckets: list[list[str]] = [[]]
        for name in trainable.weights:
            if sum(trainable.weights[other].nbytes for other in buckets[-1]) >= BUCKET_BYTES:
                buckets.append([])
            buckets[-1].append(name)
            trainable.leaves[name].register_post_accumulate_grad_hook(partial(self._ready, len(buckets) - 1))
        flat = [_flat_gradients([trainable.weights[name] for name in names]) for names in buckets]
        super().__init__([*flat, tallies], world)
        self._sizes = [len(names) for names in buckets]
        self._waiting: list[int] = []
        self._completed: list[int] | None = []  # the order of the first step, which later ones send in

    @contextmanager
    def last_pass(self) -> Iterator[None]:
        self._waiting = [*self._sizes, 1]
        yield
        self._waiting = []

    def finish(self) -> None:
        super().finish()
        if self._completed is not None:
            self._order = list(dict.fromkeys(self._world.gather(self._completed)[0] + self._order))
            self._completed = None

    def _ready(self, bucket: int, _: Tensor) -> None:
        if not self._waiting:
            return
        self._waiting[bucket] -= 1
        if self._completed is not None:
            self._completed += [bucket] * (not self._waiting[bucket])
        else:
            while not self._waiting[self._order[len(self._sent)]]:
                self._send_next()


def _flat_gradients(weights: Sequence[nn.Parameter]) -> Tensor:
    flat = weights[0].new_zeros(sum(map(torch.numel, weights)))
    for weight, piece in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.grad = piece.as_strided(weight.shape, weight.stride())
    return flat


def make_gradient_sync(
    trainable: Trainable, tallies: Tensor, world: World, *, full: bool, sharded: bool
) -> GradientSync:
    """`tallies` are added up too. Sharding exchanges the gradients itself."""
    if world.size == 1 or sharded:
        return GradientSync([tallies] * sharded, world)
    if full:
        return OverlappedGradientSync(trainable, tallies, world)
    return GradientSync([*(leaf.grad for leaf in trainable.leaves.values() if leaf.grad is not None), tallies], world)
