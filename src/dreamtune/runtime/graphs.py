"""Records device work once, so that later runs of it cost one launch instead of thousands."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Protocol

import torch

from dreamtune.runtime.device import Runtime
from dreamtune.tensors.named import Tensors

Replay = Callable[[], None]


class Recorder(Protocol):
    def session(self) -> AbstractContextManager[None]:
        """Encloses the warm-up and the recording."""

    def record(self, work: Callable[[], None]) -> Replay:
        """Records the device work that `work` launches, and returns a function that repeats it."""


class CudaRecorder:
    """Records CUDA graphs in one memory pool. They may replay in any order, as none leaves a result in the pool."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = _capture_stream(runtime.device)

    @contextmanager
    def session(self) -> Iterator[None]:
        # Warming up on the stream that will be captured sets up its cuBLAS and cuDNN workspaces beforehand.
        torch.cuda.synchronize()
        # An earlier run's graphs must go first, as destroying one frees its stream's workspace (pytorch#193402).
        self._runtime.reclaim()
        try:
            with torch.cuda.stream(self._stream):
                self._runtime.take_workspaces()
                yield
        finally:
            torch.cuda.synchronize()

    def record(self, work: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        began = False
        try:
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
                began = True
                work()
        except RuntimeError:
            if began and torch.__version__ < "2.14.dev0" and not _ended(graph):
                self._abandon_capture()
            raise
        return graph.replay

    def _abandon_capture(self) -> None:
        """Cleans up after an invalidated capture, which torch itself does only from 2.14.

        Its allocator goes on recording, so that `empty_cache` fails an assertion (pytorch#180395, mended in 2.13),
        and it never lets go of the pool (pytorch#190348).
        """
        device = self._runtime.device.index
        with suppress(RuntimeError):  # it has stopped recording already
            torch._C._cuda_endAllocateToPool(device, self._pool)
        torch._C._cuda_releasePool(device, self._pool)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns one stream for all runs in this process, as each new stream would keep workspaces of its own."""
    return torch.cuda.Stream(device)


def _ended(graph: torch.cuda.CUDAGraph) -> bool:
    """Whether its capture came to a proper end. Only then does it tell its pool."""
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True


class Recorded:
    """A function of named tensors, recorded for the shapes of `example`. It must leave its results in place."""

    def __init__(self, function: Callable[[Tensors], None], example: Tensors, recorder: Recorder, runtime: Runtime):
        self._runtime = runtime
        self._inputs = {name: tensor.to(runtime.device, copy=True) for name, tensor in example.items()}
        self._replay = recorder.record(lambda: function(self._inputs))

    def __call__(self, inputs: Tensors) -> None:
        for name, tensor in inputs.items():
            self._inputs[name].copy_(self._runtime.stage(tensor), non_blocking=True)
        self._replay()


def shapes(tensors: Tensors) -> tuple[tuple[str, torch.Size], ...]:
    """Returns each tensor's name and shape, as a key. It is sorted, as the cache gives tensors in no fixed order."""
    return tuple((name, tensors[name].shape) for name in sorted(tensors))
