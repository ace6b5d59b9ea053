"""The options of `caption`."""

from dataclasses import dataclass

from dreamtune.settings.options import Options, option
from dreamtune.settings.shared import DATA


@dataclass(frozen=True, kw_only=True)
class CaptionSettings(Options):
    data: str = option("", DATA, "A folder of images.")
