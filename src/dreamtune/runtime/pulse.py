"""Tells every process within a moment that another has failed, whatever each is doing."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from dreamtune.errors import DreamtuneError, first_line, in_plain_words
from dreamtune.runtime.team import Team

BEAT_SECONDS = 0.25
LONGEST_SILENCE = timedelta(minutes=5)  # of a machine that vanished without closing its connections
LONGEST_GREETING = timedelta(minutes=1)
WORKING, DONE, FAILED, STOPPED = -1, 0, 1, 130  # the last three are exit statuses
LOST = "Another process was killed, or its machine was lost. The same command continues from the last checkpoint."


class _Pulse(threading.Thread):
    def __init__(self, team: Team) -> None:
        super().__init__(daemon=True)
        self._team, self._group = team, dist.new_group(backend="gloo", timeout=LONGEST_SILENCE)
        self._state, self._changed = (WORKING, ""), threading.Event()
        self.news: str | None = None  # of another process's failure

    def end(self, status: int, message: str = "") -> None:
        self._state = status, message
        self._changed.set()
        self.join()

    def run(self) -> None:
        status, rank, message = self._listen()
        if status == DONE:
            return
        if rank == self._team.rank:
            self._team.abort()  # or leaving would wait for messages that the others will never answer
            return
        self.news = f"Process {rank}: {message}" if status == FAILED and rank else message
        if self._team.leads:
            self._team.abort()  # it may be a notebook, or in the middle of a save, so it ends at its next exchange
        elif self._state[0] != FAILED or message == LOST:
            if self._team.local_rank == 0:
                print(f"Error: {self.news}" if status == FAILED else self.news, file=sys.stderr, flush=True)
            os._exit(status)

    def _listen(self) -> tuple[int, int | None, str]:
        while True:
            self._changed.wait(BEAT_SECONDS)
            try:
                states = self._team.gather(self._state, self._group)
            except RuntimeError:
                return FAILED, None, LOST
            for rank, (status, message) in enumerate(states):
                if status > DONE:
                    return status, rank, message
            if all(status == DONE for status, _ in states):
                return DONE, None, ""


@contextmanager
def failing_together(team: Team) -> Iterator[None]:
    try:
        team.gather(None, dist.new_group(backend="gloo", timeout=LONGEST_GREETING))
    except RuntimeError as error:
        raise DreamtuneError(
            f"The processes cannot reach one another. Is a firewall in the way? {first_line(error)}"
        ) from error
    pulse = _Pulse(team)
    pulse.start()
    try:
        yield
    except BaseException as error:
        plain = isinstance(error, DreamtuneError | KeyboardInterrupt)
        message = str(error) if plain else in_plain_words(error) or f"{type(error).__name__}: {first_line(error)}"
        pulse.end(STOPPED if isinstance(error, KeyboardInterrupt) else FAILED, message)
        if pulse.news and not isinstance(error, DreamtuneError):  # then this error only followed from that one
            raise DreamtuneError(pulse.news) from error
        raise
    pulse.end(DONE)
