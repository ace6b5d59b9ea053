"""Tells every process within a moment that another has failed, whatever each is doing."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from dreamtune.distributed.world import World
from dreamtune.errors import DreamtuneError, first_line, in_plain_words

BEAT_SECONDS = 0.25
LONGEST_SILENCE = timedelta(minutes=5)  # of a machine that vanished without closing its connections
LONGEST_GREETING = timedelta(minutes=1)
LOST = "Another process was killed, or its machine was lost. The same command continues from the last checkpoint."

# A process's status. All but the first are also exit statuses.
WORKING = -1
DONE = 0
FAILED = 1
STOPPED = 130


class _Failure(NamedTuple):
    status: int  # FAILED or STOPPED
    rank: int | None  # None for a process that has vanished
    message: str

    def describe(self) -> str:
        is_a_workers_error = self.status == FAILED and self.rank not in (None, 0)
        return f"Process {self.rank}: {self.message}" if is_a_workers_error else self.message


class _Heartbeat(threading.Thread):
    """Exchanges every process's status a few times a second, until all are done or one has failed."""

    def __init__(self, world: World) -> None:
        super().__init__(daemon=True)
        self._world = world
        self._group = dist.new_group(backend="gloo", timeout=LONGEST_SILENCE)
        self._state = (WORKING, "")  # one value, so that this thread never sees a status without its message
        self._ended = threading.Event()
        self.failure_elsewhere: str | None = None

    def end(self, status: int, message: str = "") -> None:
        """Tells the others how this process has ended, and waits until they have heard."""
        self._state = (status, message)
        self._ended.set()
        self.join()

    def run(self) -> None:
        failure = self._wait_for_failure()
        if failure is None:
            return
        if failure.rank == self._world.rank:
            self._world.abort()  # or leaving would wait for messages that the others will never answer
            return
        self.failure_elsewhere = failure.describe()
        has_own_error = self._state[0] == FAILED and failure.message != LOST
        if self._world.is_main:
            self._world.abort()  # it may be a notebook, or in the middle of a save, so it ends at its next exchange
        elif not has_own_error:
            self._exit(failure)

    def _wait_for_failure(self) -> _Failure | None:
        """The failure of the lowest rank that has one, or None once every process is done."""
        while True:
            self._ended.wait(BEAT_SECONDS)
            try:
                states = self._world.gather(self._state, self._group)
            except RuntimeError:
                return _Failure(FAILED, None, LOST)
            for rank, (status, message) in enumerate(states):
                if status in (FAILED, STOPPED):
                    return _Failure(status, rank, message)
            if all(status == DONE for status, _ in states):
                return None

    def _exit(self, failure: _Failure) -> None:
        """Ends this process at once. One process on each machine says why."""
        if self._world.local_rank == 0:
            prefix = "Error: " if failure.status == FAILED else ""
            print(prefix + failure.describe(), file=sys.stderr, flush=True)
        os._exit(failure.status)


@contextmanager
def failing_together(world: World) -> Iterator[None]:
    """If one process fails or is stopped within this, the others end too, with its message."""
    try:
        world.gather(None, dist.new_group(backend="gloo", timeout=LONGEST_GREETING))
    except RuntimeError as error:
        raise DreamtuneError(
            f"The processes cannot reach one another. Is a firewall in the way? {first_line(error)}"
        ) from error
    heartbeat = _Heartbeat(world)
    heartbeat.start()
    try:
        yield
    except BaseException as error:
        status = STOPPED if isinstance(error, KeyboardInterrupt) else FAILED
        heartbeat.end(status, _message_of(error))
        if heartbeat.failure_elsewhere and not isinstance(error, DreamtuneError):  # this error only followed from it
            raise DreamtuneError(heartbeat.failure_elsewhere) from error
        raise
    heartbeat.end(DONE)


def _message_of(error: BaseException) -> str:
    if isinstance(error, DreamtuneError | KeyboardInterrupt):
        return str(error)
    return in_plain_words(error) or f"{type(error).__name__}: {first_line(error)}"
