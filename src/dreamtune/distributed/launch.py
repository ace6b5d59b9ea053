"""Forms a world: of the processes that a launcher started, or of this one and the workers that it starts."""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed import FileStore  # type: ignore[attr-defined]

from dreamtune.distributed.heartbeat import failing_together
from dreamtune.distributed.world import TIMEOUT, World
from dreamtune.errors import DreamtuneError, first_line
from dreamtune.hub.silence import quiet

STORE = "DREAMTUNE_STORE"  # processes of one machine meet in a file, which needs no port and no libuv
ARRIVED = "arrived"  # the store's count of the processes that are ready
MAIN_PID = "main_pid"
POLL_SECONDS = 0.05
LONGEST_EXIT_SECONDS = 30


@contextmanager
def joined(world: World) -> Iterator[World]:
    """Connects this process to the others of its world. If one of them fails within this, all do."""
    store = None  # then torch goes by the launcher's address
    if path := os.environ.get(STORE):
        store = FileStore(path, world.size)
        _wait_for_all(store, world.size)
    try:
        dist.init_process_group("gloo", rank=world.rank, world_size=world.size, timeout=TIMEOUT, store=store)
    except (RuntimeError, ValueError) as error:
        raise DreamtuneError(f"The {world.size} processes could not meet: {first_line(error)}") from error
    try:
        with failing_together(world):
            yield world
    finally:
        dist.destroy_process_group()


@contextmanager
def started(size: int, arguments: Sequence[str], folder: Path) -> Iterator[World]:
    """Yields a world of `size` processes, whose workers run `python ARGUMENTS` and keep their logs in `folder`.

    This process is the main one, so its reporter, signals and errors work as they do when it is alone.
    """
    threads = torch.get_num_threads()
    store_path = str(folder / "store")
    store = FileStore(store_path, size)
    store.set(MAIN_PID, str(os.getpid()))
    with _default_environment({STORE: store_path, **_loopback_variables()}):
        torch.set_num_threads(max(1, threads // size))
        workers = _start_workers(size, arguments, folder)
        try:
            while _arrivals(store) < size - 1:
                _check_alive(workers)
                time.sleep(POLL_SECONDS)
            with joined(World(rank=0, size=size, local_rank=0, local_size=size)) as world:
                yield world
        finally:
            torch.set_num_threads(threads)
            for handler in workers.subprocess_handlers.values():
                handler.proc.kill()  # a worker has nothing to save
                handler.proc.wait(LONGEST_EXIT_SECONDS)


def _arrivals(store: FileStore) -> int:
    return store.add(ARRIVED, 0)


def _wait_for_all(store: FileStore, size: int) -> None:
    """Returns once every process has arrived. The main process comes last, so a worker exits if that was killed."""
    store.add(ARRIVED, 1)
    while _arrivals(store) < size:
        if not psutil.pid_exists(int(store.get(MAIN_PID))):
            sys.exit(1)
        time.sleep(POLL_SECONDS)


def _loopback_variables() -> dict[str, str]:
    """The environment variables that keep Gloo and NCCL on this machine's loopback interface."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == "127.0.0.1" for entry in addresses):
            return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    return {}


def _start_workers(size: int, arguments: Sequence[str], folder: Path) -> Any:
    """Starts ranks 1 and up, and returns torch's context of them. It counts them from 0."""
    environments = {rank - 1: _worker_environment(rank, size) for rank in range(1, size)}
    commands = dict.fromkeys(environments, tuple(arguments))
    with quiet():
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, start_processes

        logs = DefaultLogsSpecs(str(folder), redirects=Std.ALL)
        with ThreadPoolExecutor(1) as thread:  # in the main thread it would take over the signals
            return thread.submit(start_processes, "dreamtune", sys.executable, commands, environments, logs).result()


def _worker_environment(rank: int, size: int) -> dict[str, str]:
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }


def _check_alive(workers: Any) -> None:
    for index, handler in workers.subprocess_handlers.items():
        if handler.proc.poll() is not None:
            stderr = Path(workers.stderrs[index]).read_text(errors="replace")
            last_line = stderr.strip().rpartition("\n")[2]
            reason = last_line or f"status {handler.proc.returncode}"
            raise DreamtuneError(f"Process {index + 1} did not start: {reason}")


@contextmanager
def _default_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Sets those of the variables that the user has not set, and removes them afterwards."""
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
