"""Starts or joins the processes that a command trains with."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from dreamtune.distributed.rank import Rank
from dreamtune.errors import DreamtuneError
from dreamtune.settings import Settings
from dreamtune.settings.file import SETTINGS_FILE, write_settings

if TYPE_CHECKING:
    from dreamtune.distributed.world import World


def with_launched_processes(settings: Settings) -> Settings:
    """The settings with as many processes as a launcher such as torchrun started, if one did."""
    size = Rank.launched().size
    if size > 1:
        if settings.processes not in (1, size):
            raise DreamtuneError(
                f"The launcher started {size} processes, and --processes asks for {settings.processes}."
            )
        settings = replace(settings, processes=size)
    if settings.shard and (settings.processes == 1 or settings.optimizer != "adamw"):
        raise DreamtuneError("--shard needs several --processes, and --optimizer adamw.")
    return settings


@contextmanager
def world_for(settings: Settings) -> Iterator["World | None"]:
    """Yields the world of processes, or None if this one trains alone."""
    if settings.processes == 1:
        yield None  # and torch is not imported before the likelier mistakes are reported
        return
    from dreamtune.distributed.launch import joined, started
    from dreamtune.distributed.world import World

    launched = World.launched()
    if launched.size > 1:
        with joined(launched) as world:
            yield world
        return
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        config = Path(folder, SETTINGS_FILE)
        write_settings(config, settings)
        command = ["-P", "-m", "dreamtune", "train", f"--config={config}"]
        with started(settings.processes, command, Path(folder)) as world:
            yield world
