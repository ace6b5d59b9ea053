"""Reads from a model's name whether it is distilled. A single file has the very layers of its base, and no config."""

import re
from pathlib import PurePath

DISTILLED = re.compile(r"turbo|schnell|distil")
# Models in which the distillation was trained away again. The first form must not match "shade_turbo".
UNDONE = re.compile(r"(?<![a-z])(de|un|non)[^a-z]?(turbo|distil)|deturbo|(de|un|non)distil")


def telling_name(name: str) -> str:
    """Returns the last part of a path or a Hub id, or the folder above it that has the model's name."""
    parts = PurePath(name).parts
    if parts[-1].startswith("diffusion_pytorch_model") and len(parts) > 1:
        parts = parts[:-2] if parts[-2] == "transformer" else parts[:-1]
    if len(parts) > 2 and parts[-2] == "snapshots":  # in the Hub's cache
        parts = parts[:-2]
    return parts[-1] if parts else name


def says_undone(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return bool(UNDONE.search(words.lower()))


def says_distilled(name: str) -> bool:
    return bool(DISTILLED.search(name.lower()))
