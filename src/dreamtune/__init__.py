"""Photos in, a fine-tuned Stable Diffusion model out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dreamtune.errors import DreamtuneError
from dreamtune.events import Reporter
from dreamtune.settings import CheckSettings, ConvertSettings, SampleSettings, Settings
from dreamtune.stopping import Stopped

if TYPE_CHECKING:
    from dreamtune.api.check import check
    from dreamtune.api.convert import convert
    from dreamtune.api.demo import demo
    from dreamtune.api.doctor import doctor
    from dreamtune.api.sample import sample
    from dreamtune.api.train import train
    from dreamtune.dropin.run import run_script

__all__ = [
    "CheckSettings",
    "ConvertSettings",
    "DreamtuneError",
    "Reporter",
    "SampleSettings",
    "Settings",
    "Stopped",
    "check",
    "convert",
    "demo",
    "doctor",
    "run_script",
    "sample",
    "train",
]


def __getattr__(name: str) -> Any:
    # Commands are imported on first use, which keeps `dreamtune --help` quick.
    if name in __all__:
        return getattr(import_module("dreamtune.dropin.run" if name == "run_script" else f"dreamtune.api.{name}"), name)
    raise AttributeError(f"module 'dreamtune' has no attribute {name!r}")
