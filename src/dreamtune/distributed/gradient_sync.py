"""Data parallelism: adds up every process's gradients. The samples' loss weights already make that sum the mean."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from dreamtune.distributed.world import World
from dreamtune.tensors.named import Tensors

BUCKET_BYTES = 2**26


class GradientSync:
    """All-reduces a few flat buffers in place, between the captured passes and the captured update."""

    overlaps = False  # whether it sends during the last pass

    def __init__(self, buffers: Sequence[Tensor], world: World) -> None:
        self.buffers = list(buffers)
        self._world = world
        self._groups = [world.group(buffer.device) for buffer in buffers]
        self._send_order = list(range(len(buffers)))  # the same in every process
        self._sent: list[Any] = []  # a handle for each all-reduce of this step

    @contextmanager
    def last_pass(self) -> Iterator[None]:
        """Surrounds a step's last forward and backward pass."""
        yield

    def finish(self) -> None:
        """Sends the buffers that have not been sent, and waits for all the sums."""
        while len(self._sent) < len(self.buffers):
            self._send_next()
        for handle in self._sent:
            handle.wait()
        self._sent = []

    def _next_buffer(self) -> int:
        return self._send_order[len(self._sent)]

    def _send_next(self) -> None:
        index = self._next_buffer()
        self._sent.append(dist.all_reduce(self.buffers[index], group=self._groups[index], async_op=True))


class OverlappedGradientSync(GradientSync):
    """Sends each bucket of gradients while the last backward pass goes on. That needs hooks, so it is never a replay.

    The first step only notes the order in which the buckets fill. Later steps send in the main process's order.
    """

    overlaps = True

    def __init__(self, weights: Mapping[str, nn.Parameter], leaves: Tensors, tallies: Tensor, world: World) -> None:
        buckets = _buckets(weights)
        buffers = []
        for index, names in enumerate(buckets):
            buffers.append(_flatten_gradients([weights[name] for name in names]))
            for name in names:
                leaves[name].register_post_accumulate_grad_hook(partial(self._on_gradient, index))
        super().__init__([*buffers, tallies], world)
        self._bucket_sizes = [len(names) for names in buckets]
        self._awaited: list[int] = []  # how many gradients each buffer still lacks; empty outside the last pass
        self._first_step = True
        self._fill_order: list[int] = []

    @contextmanager
    def last_pass(self) -> Iterator[None]:
        # No hook counts the tallies down, so they wait for `finish`: the loss is added after the backward pass.
        self._awaited = [*self._bucket_sizes, 1]
        yield
        self._awaited = []

    def finish(self) -> None:
        super().finish()
        if self._first_step:
            filled = self._world.gather(self._fill_order)[0]
            never_filled = [index for index in self._send_order if index not in filled]
            self._send_order = filled + never_filled
            self._first_step = False

    def _on_gradient(self, bucket: int, _: Tensor) -> None:
        if not self._awaited:
            return
        self._awaited[bucket] -= 1
        if self._first_step:
            if self._awaited[bucket] == 0:
                self._fill_order.append(bucket)
            return
        while self._awaited[self._next_buffer()] == 0:
            self._send_next()


def _buckets(weights: Tensors) -> list[list[str]]:
    """The weights' names in order, cut into lists that each hold about `BUCKET_BYTES`."""
    buckets: list[list[str]] = [[]]
    bytes_in_last = 0
    for name, weight in weights.items():
        if bytes_in_last >= BUCKET_BYTES:
            buckets.append([])
            bytes_in_last = 0
        buckets[-1].append(name)
        bytes_in_last += weight.nbytes
    return buckets


def _flatten_gradients(weights: Sequence[nn.Parameter]) -> Tensor:
    """Returns one flat buffer of zeros, and makes each weight's gradient a view of it."""
    sizes = [weight.numel() for weight in weights]
    buffer = weights[0].new_zeros(sum(sizes))
    for weight, piece in zip(weights, buffer.split(sizes), strict=True):
        weight.grad = piece.as_strided(weight.shape, weight.stride())
    return buffer


def make_gradient_sync(
    weights: Mapping[str, nn.Parameter], leaves: Tensors, tallies: Tensor, world: World, *, full: bool, sharded: bool
) -> GradientSync:
    """The way of adding up gradients that suits a run. `tallies`, which holds the loss, is added up too.

    `weights` are what the optimizer updates, and `leaves` the tensors whose gradients autograd fills. In a `full`
    fine-tune both have the same names. An adapter has a few leaves, each a flat buffer of many weights.
    """
    if sharded:  # FSDP exchanges the gradients itself
        return GradientSync([tallies], world)
    if world.size == 1:
        return GradientSync([], world)
    if full:
        return OverlappedGradientSync(weights, leaves, tallies, world)
    gradients = [leaf.grad for leaf in leaves.values() if leaf.grad is not None]
    return GradientSync([*gradients, tallies], world)
