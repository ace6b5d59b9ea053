"""Finds an engine's code by its name. An engine's library is imported only by a run that uses it."""

from typing import TYPE_CHECKING

from dreamtune.runtime.device import Runtime
from dreamtune.settings import Settings

if TYPE_CHECKING:  # importing it takes seconds, and an engine starts among the cheap checks
    from dreamtune.training.engine import EngineFactory


def start_engine(settings: Settings) -> Runtime:
    """Starts an engine that finds its own device, and returns the runtime for the rest of the run."""
    if settings.engine == "mindspore":
        from dreamtune.engines.mindspore import host

        return host.start(settings)
    raise ValueError(f"The {settings.engine} engine has no device of its own.")


def engine_factory(settings: Settings) -> "EngineFactory | None":
    """Returns what the trainer builds its engine with, or None if PyTorch runs the steps."""
    if settings.engine == "mindspore":
        from dreamtune.engines.mindspore.engine import MindSporeEngine

        return MindSporeEngine
    return None
