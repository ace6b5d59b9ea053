"""Each measurement gets a process of its own, so that its memory and its warm-up are its own."""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil


def in_fresh_process(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def peak_memory() -> float:
    """This process's peak resident memory, in GiB."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**30
    if sys.platform == "linux":  # getrusage would report the parent's peak if that was higher
        status = Path("/proc/self/status").read_text()
        peak_kib = status.partition("VmHWM:")[2].split()[0]
        return int(peak_kib) / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
