"""Forms a team: of the processes that a launcher started, or of this one and some that it starts."""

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
from dreamtune.distributed.world import PATIENCE, World
from dreamtune.errors import DreamtuneError, first_line
from dreamtune.hub.silence import quiet

STORE = "DREAMTUNE_STORE"  # processes of one machine meet in a file, which needs no port and no libuv
LONGEST_EXIT_SECONDS = 30


@contextmanager
def joined(world: World) -> Iterator[World]:
    meeting: dict[str, Any] = {}
    if path := os.environ.get(STORE):
        meeting["store"] = store = FileStore(path, world.size)
        store.add("arrived", 1)
        while store.add("arrived", 0) < world.size:  # the leader comes last, unless it was killed
            if not psutil.pid_exists(int(store.get("leader"))):
                sys.exit(1)
            time.sleep(0.05)
    try:
        dist.init_process_group("gloo", rank=world.rank, world_size=world.size, timeout=PATIENCE, **meeting)
    except (RuntimeError, ValueError) as error:
        raise DreamtuneError(f"The {world.size} processes could not meet: {first_line(error)}") from error
    try:
        with failing_together(world):
            yield world
    finally:
        dist.destroy_process_group()


@contextmanager
def started(size: int, words: Sequence[str], folder: Path) -> Iterator[World]:
    """This process leads, so its reporter, signals and errors work as ever. The others run `python WORDS`."""
    threads, store = torch.get_num_threads(), FileStore(str(folder / "store"), size)
    store.set("leader", str(os.getpid()))
    loopback = [name for name, found in psutil.net_if_addrs().items() if "127.0.0.1" in {x.address for x in found}]
    common = {STORE: str(folder / "store")} | {
        f"{library}_SOCKET_IFNAME": name for library in ("GLOO", "NCCL") for name in loopback[:1]
    }
    with _environment(common):
        torch.set_num_threads(max(1, threads // size))
        others = _start(size, words, folder)
        try:
            while store.add("arrived", 0) < size - 1:
                _check_alive(others)
                time.sleep(0.05)
            with joined(World(0, size, 0, size)) as world:
                yield world
        finally:
            torch.set_num_threads(threads)
            for handler in others.subprocess_handlers.values():
                handler.proc.kill()  # they have said their last, and have nothing to save
                handler.proc.wait(LONGEST_EXIT_SECONDS)


def _start(size: int, words: Sequence[str], folder: Path) -> Any:
    with quiet():
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, start_processes

        common = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "PYTHONPATH": os.pathsep.join(sys.path)}
        common["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        places = {index: common | dict.fromkeys(("RANK", "LOCAL_RANK"), str(index + 1)) for index in range(size - 1)}
        logs = DefaultLogsSpecs(str(folder), redirects=Std.ALL)
        with ThreadPoolExecutor(1) as aside:  # in the main thread it would take over the signals
            arguments = dict.fromkeys(places, tuple(words))
            return aside.submit(start_processes, "dreamtune", sys.executable, arguments, places, logs).result()


def _check_alive(others: Any) -> None:
    for index, handler in others.subprocess_handlers.items():
        if handler.proc.poll() is not None:
            said = Path(others.stderrs[index]).read_text(errors="replace").strip().rpartition("\n")[2]
            raise DreamtuneError(f"Process {index + 1} did not start: {said or f'status {handler.proc.returncode}'}")


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
