"""How much memory a run may use, and how it means to use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import torch

from dreamtune.errors import DreamtuneError, counted
from dreamtune.runtime.device import Runtime

GIB = 2**30
DISPLAY_RESERVE = 0.25 * GIB  # for the driver, and for the windows that open while training runs


@dataclass(frozen=True)
class MemoryPlan:
    rows: int = 1  # images in one pass
    recomputed: int = 0  # how many blocks are checkpointed, largest first
    graphs: bool = False
    keep_attention: bool = False  # on a CPU, the attention probabilities are kept for the backward pass
    offload: bool = False  # fp32 weights, gradients and moments lie in system memory
    sharded: bool = False  # each process holds a part of them
    eight_bit: bool = False
    bf16_weights: bool = False
    drawing_rows: int = 4  # pictures of 512 x 512 drawn at once
    decoding_tile: int | None = None
    peak: float = 0  # estimated bytes on the device
    host: float = 0  # and in system memory, with offload

    def pictures_at_once(self, size: tuple[int, int]) -> int:
        return max(1, self.drawing_rows * 512 * 512 // (size[0] * size[1]))

    def describe(self) -> str:
        measures = {
            f"{counted(self.rows, 'image')} a pass": True,
            "CUDA graphs": self.graphs,
            f"{counted(self.recomputed, 'block')} recomputed": self.recomputed,
            "weights and optimizer sharded": self.sharded,
            "tiled decoding": self.decoding_tile,
            f"the optimizer in {self.host / GIB:.0f} GiB of system memory": self.offload,
            "8-bit moments (changes the numerics)": self.eight_bit,
            "bf16 weights, rounded at random (changes the numerics)": self.bf16_weights,
        }
        return ", ".join(words for words, taken in measures.items() if taken)


def free_host_bytes(runtime: Runtime) -> float:
    """This process's share."""
    return psutil.virtual_memory().available / runtime.team.local_size


def free_bytes(runtime: Runtime) -> float:
    if not runtime.can.own_memory:
        return free_host_bytes(runtime)
    free = runtime.module.mem_get_info(runtime.device)[0] + runtime.module.memory_reserved(runtime.device)
    return float(free - DISPLAY_RESERVE)


@contextmanager
def capped(runtime: Runtime, budget: float) -> Iterator[None]:
    """Past the card's memory, Windows spills into system memory without a word and runs many times slower."""
    if not runtime.can.own_memory:
        yield
        return
    module, device = runtime.module, runtime.device
    before, total = module.get_per_process_memory_fraction(device), module.get_device_properties(device).total_memory
    module.set_per_process_memory_fraction(min(before, max(budget, 0) / total), device)
    try:
        yield
    finally:
        module.set_per_process_memory_fraction(before, device)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DreamtuneError(f"The device ran out of memory. {advice}") from error
