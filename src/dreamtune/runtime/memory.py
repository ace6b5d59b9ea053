"""How much memory a run may use, and how it means to use it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from dreamtune.distributed.world import World
from dreamtune.errors import DreamtuneError
from dreamtune.runtime.device import Runtime

GIB = 2**30
# What PyTorch's allocator does not see. These are allowances, and no card has confirmed them.
RESERVE = 0.5 * GIB  # kernels, which load on first use, and the windows that open while training runs
# The driver, cuBLAS, cuDNN and cuSOLVER each have their own words, and none raises OutOfMemoryError.
OUT_OF_MEMORY = re.compile(r"out of memory|_ALLOC(ATION)?_FAILED")


def free_host_bytes(runtime: Runtime) -> float:
    """This process's share."""
    return psutil.virtual_memory().available / runtime.world.local_size


def free_bytes(runtime: Runtime) -> float:
    if not runtime.can.own_memory:
        return free_host_bytes(runtime)
    free = runtime.module.mem_get_info(runtime.device)[0] + runtime.module.memory_reserved(runtime.device)
    return float(free - RESERVE)


def budget_bytes(runtime: Runtime, most_gib: float | None) -> float:
    """What every process has free, or the user's limit if that is less."""
    free: float = min(runtime.world.gather(free_bytes(runtime)))
    return min(free, most_gib * GIB) if most_gib else free


@contextmanager
def capped(runtime: Runtime, budget: float) -> Iterator[None]:
    """Past the card's memory, Windows spills into system memory without a word and runs many times slower."""
    if not runtime.can.own_memory:
        yield
        return
    module, device = runtime.module, runtime.device
    before, total = module.get_per_process_memory_fraction(device), module.get_device_properties(device).total_memory
    runtime.reclaim()
    runtime.take_workspaces()
    module.set_per_process_memory_fraction(min(before, max(budget, 0) / total), device)
    try:
        yield
    finally:
        module.set_per_process_memory_fraction(before, device)


def out_of_memory(error: BaseException) -> bool:
    """Whether the error says that the device is full."""
    said = isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY.search(str(error)))
    return said or isinstance(error, torch.OutOfMemoryError)


class SharedOutOfMemoryError(torch.OutOfMemoryError):
    """Every process has raised this, at the same point."""


@contextmanager
def running_out_together(world: World, sharded: bool) -> Iterator[None]:
    """If one process runs out of memory within this, all raise, so that the leader can save and does not wait."""
    if world.size == 1 or sharded:  # other shards wait inside a pass, where no word can reach them
        yield
        return
    ran_out = False
    try:
        yield
    except RuntimeError as error:
        if not out_of_memory(error):
            raise
        ran_out = True
    if world.any(ran_out) == [True]:
        raise SharedOutOfMemoryError("A process ran out of memory.")


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not out_of_memory(error):
            raise
        raise DreamtuneError(f"The device ran out of memory. {advice}") from error
