"""Each option, declared once."""

from dreamtune.settings.commands import CheckSettings, ConvertSettings, SampleSettings
from dreamtune.settings.concept import Concept, Crop
from dreamtune.settings.method import Layers
from dreamtune.settings.shared import HardwareSettings, MemorySettings, ModelChoice, Precision, Preview
from dreamtune.settings.train import Resolved, Settings

__all__ = [
    "CheckSettings",
    "Concept",
    "ConvertSettings",
    "Crop",
    "HardwareSettings",
    "Layers",
    "MemorySettings",
    "ModelChoice",
    "Precision",
    "Preview",
    "Resolved",
    "SampleSettings",
    "Settings",
]
