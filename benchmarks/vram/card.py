"""A simulated NVIDIA card: the calls of torch.cuda that dreamtune makes, over a simulated allocator."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.vram.allocator import MIB, Allocator, Block
from benchmarks.vram.host import Host
from benchmarks.vram.operators import CARD, Operators, attention
from dreamtune.runtime.abilities import ABILITIES

TOTAL = 80 * 2**30
CUBLAS_WORKSPACE = 33 * MIB  # with cuBLASLt's, for each thread and stream; cards before Hopper take 9

Trace = list[int]  # in order: a size for an allocation, and -1 - n where the nth allocation is freed


class Card:
    """Stands in for the module torch.cuda, on a card with `free` bytes of VRAM."""

    def __init__(self, free: float, precision: str = "bf16") -> None:
        self.host = Host()
        self.integers_stay_on_host = False  # and so keep their values, for code that reads them back
        self.allocator = Allocator(free)
        self.failures: list[str] = []
        self._free_bytes = free
        self._precision = precision
        self._fraction = 1.0
        self._stream: Hashable = "default"
        self._pool: Hashable = None  # of the graph that is being captured
        self._graphs: Counter[Hashable] = Counter()  # the live graphs in each pool
        self._workspaces: dict[Hashable, Block] = {}
        self._held: dict[weakref.ref[Any], Block] = {}  # each live storage's block
        self._trace: Trace | None = None  # of the pass that is being traced
        self._traced: dict[Block, int] = {}  # its live blocks, each with the number of its allocation
        self._traced_allocations = 0
        self._left_over: list[Block] = []  # what the last pass did not free

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Within this, `--device meta` is this card."""
        calls = ("graph_pool_handle", "Stream", "stream", "synchronize", "CUDAGraph", "graph")
        with ExitStack() as stack:
            for change in (
                patch.dict(ABILITIES, meta=replace(ABILITIES["cuda"], queued_copies=False)),
                patch("dreamtune.runtime.device.devices", lambda _: [CARD]),
                patch("torch.get_device_module", lambda _: self),
                patch.multiple(torch.cuda, **{name: getattr(self, name) for name in calls}),
                patch("torch.nn.functional.scaled_dot_product_attention", attention),
                patch("dreamtune.models.sd.sd.scaled_dot_product_attention", attention),
                patch("torch.amp.autocast", lambda *_, **__: nullcontext()),  # it does not know the meta device
                Operators(self),
            ):
                stack.enter_context(change)
            yield

    def allocate(self, size: int) -> Block:
        block = self._allocate(size)
        if self._trace is not None:
            self._traced[block] = self._traced_allocations
            self._traced_allocations += 1
            self._trace.append(size)
        return block

    def free(self, block: Block) -> None:
        if self._trace is not None and block in self._traced:
            self._trace.append(-1 - self._traced.pop(block))
        self.allocator.free(block)

    def hold(self, tensor: Tensor) -> None:
        """Takes a block for as long as the tensor's storage lives."""
        storage = tensor.untyped_storage()
        if size := storage.nbytes():
            self._held[weakref.ref(storage, self._let_go)] = self.allocate(size)

    def use_cublas(self) -> None:
        """Allocates cuBLAS's workspace, the first time that this thread uses it on this stream."""
        in_backward = torch._C._current_graph_task_id() >= 0  # the backward pass has a thread of its own
        key = (self._stream, in_backward)
        if key not in self._workspaces:
            self._workspaces[key] = self._allocate(CUBLAS_WORKSPACE)

    def run_pass(self, key: Hashable, work: Callable[[], object], traces: dict[Hashable, Trace]) -> None:
        """Does the work the first time, and afterwards only repeats its allocations, which is 50 times as fast.

        What a pass leaves behind, an adapter's cast weights, lives until the next pass.
        """
        self._free_left_over()
        if key in traces:
            self._repeat(traces[key])
            return
        trace: Trace = []
        self._trace = trace
        self._traced = {}
        self._traced_allocations = 0
        try:
            work()
        finally:
            self._trace = None
        traces[key] = trace
        self._left_over = list(self._traced)
        self._held = {storage: block for storage, block in self._held.items() if block not in self._traced}

    @property
    def in_pass(self) -> bool:
        return self._trace is not None

    def _repeat(self, trace: Trace) -> None:
        blocks: list[Block | None] = []
        try:
            for event in trace:
                if event > 0:
                    blocks.append(self._allocate(event))
                else:
                    number = -1 - event
                    self.allocator.free(blocks[number])
                    blocks[number] = None
        finally:
            self._left_over = [block for block in blocks if block]

    def _allocate(self, size: int) -> Block:
        try:
            return self.allocator.allocate(size, self._pool or self._stream)
        except torch.OutOfMemoryError as error:
            self.failures.append(str(error))
            raise

    def _let_go(self, storage: weakref.ref[Any]) -> None:
        if block := self._held.pop(storage, None):
            self.free(block)

    def _free_left_over(self) -> None:
        while self._left_over:
            self.allocator.free(self._left_over.pop())

    def _destroy_graph(self, pool: Hashable) -> None:
        self._graphs[pool] -= 1
        if not self._graphs[pool]:
            self.allocator.pinned.discard(pool)

    # From here on, the names are those of torch.cuda.

    def set_device(self, device: object) -> None: ...

    def synchronize(self, device: object = None) -> None: ...

    def is_bf16_supported(self, including_emulation: bool) -> bool:
        return self._precision == "bf16"

    def get_device_capability(self, device: object) -> tuple[int, int]:
        return (8, 6) if self._precision == "bf16" else (7, 5)

    def get_device_properties(self, device: object) -> Any:
        return SimpleNamespace(name="Simulated", total_memory=TOTAL)

    def mem_get_info(self, device: object) -> tuple[float, float]:
        return self._free_bytes - self.allocator.reserved, TOTAL

    def memory_reserved(self, device: object) -> int:
        return self.allocator.reserved

    def get_per_process_memory_fraction(self, device: object) -> float:
        return self._fraction

    def set_per_process_memory_fraction(self, fraction: float, device: object) -> None:
        self._fraction = fraction
        self.allocator.limit = min(self._free_bytes, fraction * TOTAL)

    def empty_cache(self) -> None:
        self._free_left_over()
        self.allocator.empty_cache()

    def graph_pool_handle(self) -> object:
        return object()

    def Stream(self, device: object = None) -> Hashable:
        return _SIDE_STREAM

    def current_stream(self, device: object = None) -> Hashable:
        return self._stream

    def is_current_stream_capturing(self) -> bool:
        return self.allocator.capturing

    def Event(self) -> Any:
        return _Event()

    def CUDAGraph(self) -> Any:
        return _Graph()

    @contextmanager
    def stream(self, stream: Hashable) -> Iterator[None]:
        before = self._stream
        self._stream = stream or before
        try:
            yield
        finally:
            self._stream = before

    @contextmanager
    def graph(self, graph: Any, pool: Hashable, stream: Hashable) -> Iterator[None]:
        self.allocator.empty_cache()
        self._graphs[pool] += 1
        self.allocator.pinned.add(pool)
        weakref.finalize(graph, partial(self._destroy_graph, pool))
        self._pool = pool
        self.allocator.capturing = True
        try:
            with self.stream(stream):
                yield
        finally:
            self._pool = None
            self.allocator.capturing = False


class _Stream:
    def wait_stream(self, other: object) -> None: ...


_SIDE_STREAM = _Stream()


class _Event:
    """Nothing runs, so nothing is waited for."""

    def record(self, stream: object) -> None: ...

    def wait(self, stream: object) -> None: ...

    def synchronize(self) -> None: ...


class _Graph:
    def replay(self) -> None:
        """A replay allocates nothing."""
