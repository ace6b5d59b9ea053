"""The options of `evaluate`."""

from dataclasses import dataclass

from dreamtune.settings.options import Options, option
from dreamtune.settings.shared import DATA


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Options):
    run: str = option("", DATA, "A run folder.")
