"""Records device work once, so that later runs of it cost one launch instead of thousands."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch

from dreamtune.runtime.device import Runtime
from dreamtune.runtime.tensors import Tensors

Replay = Callable[[], None]


class Recorder(Protocol):
    def session(self) -> AbstractContextManager[None]:
        """Encloses the warm-up and the recording."""

    def record(self, work: Callable[[], None]) -> Replay: ...


class CudaRecorder:
    """All graphs share one memory pool. That is safe in any order, as none leaves a result inside the pool."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    @contextmanager
    def session(self) -> Iterator[None]:
        # Warming up on the stream that will be captured sets up its cuBLAS and cuDNN workspaces beforehand.
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize()

    def record(self, work: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            work()
        return graph.replay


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
    return tuple((name, tensor.shape) for name, tensor in tensors.items())
