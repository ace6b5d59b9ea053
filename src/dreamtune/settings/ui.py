"""The options of `ui`."""

from dataclasses import dataclass

from dreamtune.settings.options import Options, option
from dreamtune.settings.shared import DATA


@dataclass(frozen=True, kw_only=True)
class UiSettings(Options):
    port: int = option(7860, DATA, "The port to listen on.")
