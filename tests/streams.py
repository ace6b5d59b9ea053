"""A stand-in for a card's streams and events. Its queued work really runs late, in any order that the waits allow."""

import random
import sys
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dreamtune.runtime.abilities import ABILITIES

aten = torch.ops.aten
NAN_BYTE = 255  # as any float


class Mark(NamedTuple):
    """A place in a stream: after so many of its tasks, which end at this time on the simulated clock."""

    stream: "Stream"
    tasks: int
    time: float

    def is_reached(self):
        return self.stream.done >= self.tasks

    def reach(self):
        """Runs no more than it must."""
        while not self.is_reached():
            self.stream.run_next()


class Stream:
    def __init__(self, card, device=None):
        self._card = card
        self._tasks = deque()  # functions, and the marks to wait for
        self.done = 0
        self.time = 0
        self._eagerness = card.random.choice([0, 0.05, 0.5, 1])
        card.streams.append(self)

    def wait_stream(self, other):
        if self._card.honours_wait():
            self.wait_for(other.mark())

    def wait_for(self, mark):
        self.time = max(self.time, mark.time)
        self.queue(mark)

    def mark(self):
        return Mark(self, self.done + len(self._tasks), max(self.time, self._card.host_time))

    def queue(self, task, seconds=0):
        self.time = max(self.time, self._card.host_time) + seconds
        self._tasks.append(task)
        for stream in self._card.streams:
            stream.maybe_run()

    def maybe_run(self):
        while self._tasks and self._card.random.random() < self._eagerness:
            if isinstance(self._tasks[0], Mark) and not self._tasks[0].is_reached():
                return
            self.run_next()

    def run_next(self):
        task = self._tasks.popleft()
        if isinstance(task, Mark):
            task.reach()
        else:
            with torch.no_grad(), torch.utils._python_dispatch._disable_current_modes():
                task()
        self.done += 1


class Event:
    """As in CUDA, a wait is for the latest record before it, and for nothing if there was none."""

    def __init__(self, card):
        self._card = card
        self._mark = None

    def record(self, stream):
        self._mark = stream.mark()

    def wait(self, stream):
        if self._card.honours_wait() and self._mark:
            stream.wait_for(self._mark)

    def synchronize(self):
        if self._card.honours_wait() and self._mark:
            self._mark.reach()
            self._card.host_time = max(self._card.host_time, self._mark.time)


class Card(TorchDispatchMode):
    """Stands for torch.cuda. Within it, every operator but a copy into pinned memory is queued on the current stream.

    The clock's unit is the time that a product takes for one byte of its weight.
    """

    def __init__(self, seed, *, ignored_wait=None, upload_time=0, staging_time=0):
        super().__init__()
        self.random = random.Random(seed)
        self.streams = []
        self.Stream = partial(Stream, self)
        self.Event = partial(Event, self)
        self.runtime = SimpleNamespace(device=torch.device("cpu"), module=self, can=ABILITIES["cuda"])
        self.capturing = False
        self.waits = set()  # the lines of code that have asked for one
        self.host_time = 0
        self.computing = 0  # the sum of the products' times
        self.uploading = 0
        self._ignored_wait = ignored_wait
        self._upload_time = upload_time
        self._staging_time = staging_time
        self._current = self.Stream()
        self._pinned = set()

    def current_stream(self, device=None):
        return self._current

    def is_current_stream_capturing(self):
        return self.capturing

    @contextmanager
    def stream(self, stream):
        earlier = self._current
        self._current = stream
        try:
            yield
        finally:
            self._current = earlier

    def honours_wait(self):
        line = sys._getframe(2).f_lineno
        self.waits.add(line)
        return line != self._ignored_wait

    def __exit__(self, *error):
        super().__exit__(*error)
        for stream in self.random.sample(self.streams, len(self.streams)):
            stream.mark().reach()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is aten.empty.memory_format and kwargs.get("dtype") == torch.uint8:
            return self._allocate(*args, pinned=kwargs.get("pin_memory"))
        if operator is aten.copy_.default and self._is_pinned(args[0]):
            self.host_time += self._staging_time * args[0].nbytes
            return operator(*args, **kwargs)

        # Holding the tensors themselves would change how autograd reuses them.
        same_args, same_kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        run = partial(operator, *same_args, **same_kwargs)
        if operator is aten.copy_.default and self._is_pinned(args[1]):
            self._upload(run, args[0].nbytes, non_blocking=any(args[2:]))
            return args[0]
        if operator._schema.is_mutable:
            self._current.queue(run)
            return args[0]
        return self._launch(operator, run, [each for each in tree_leaves(args) if torch.is_tensor(each)])

    def _allocate(self, size, *, pinned):
        memory = torch.full(size, NAN_BYTE, dtype=torch.uint8)
        if pinned:
            self._pinned.add(_address(memory))
        else:  # the allocator gives out bytes that a queued kernel has yet to write, for the tensor that last had them
            self._current.queue(partial(memory.fill_, NAN_BYTE))
        return memory

    def _upload(self, copy, size, *, non_blocking):
        self.uploading += self._upload_time * size
        self._current.queue(copy, self._upload_time * size)
        if not non_blocking:
            self._current.mark().reach()
            self.host_time = self._current.time

    def _launch(self, operator, run, inputs):
        outputs = run()  # only for their shapes
        tensors = [each.detach() for each in tree_leaves(outputs)]  # it fails on a number, which the host would read
        if _address(tensors[0]) in map(_address, inputs):  # a view
            return outputs
        for tensor in tensors:
            tensor.fill_(torch.nan if tensor.is_floating_point() else 1)

        def kernel():
            for tensor, result in zip(tensors, tree_leaves(run()), strict=True):
                tensor.copy_(result)

        seconds = inputs[1].nbytes if operator is aten.mm.default else 0
        self.computing += seconds
        self._current.queue(kernel, seconds)
        return outputs

    def _is_pinned(self, tensor):
        return _address(tensor) in self._pinned


def _address(tensor):
    return tensor.untyped_storage().data_ptr()
