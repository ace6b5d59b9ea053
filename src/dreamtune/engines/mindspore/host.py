"""Starts MindSpore quietly, and settles its device and precision."""

import atexit
import os
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dreamtune.errors import DreamtuneError, first_line
from dreamtune.runtime.device import Runtime
from dreamtune.settings import Precision, Settings

INSTALL = 'Run: pip install "mindspore>=2.10" "numpy<2"'
# Unless these are set, dumps of failed graphs and compiled kernels land in the current folder.
SCRATCH_VARIABLES = ("MS_OM_PATH", "MS_COMPILER_CACHE_PATH", "ASCEND_CACHE_PATH", "ASCEND_WORK_PATH")


@dataclass(frozen=True, kw_only=True)
class Host(Runtime):
    """The runtime for PyTorch's share of the run, which is everything but the step. It stays on the CPU."""

    target: str  # MindSpore's name for the device that runs the step

    def describe(self) -> str:
        return f"MindSpore on {self.target}"


def start(settings: Settings) -> Host:
    """Imports MindSpore and chooses its device and precision. It is cheap enough to come before any model loads."""
    if not find_spec("mindspore"):
        raise DreamtuneError(f"--engine mindspore needs MindSpore. {INSTALL}")
    if not np.__version__.startswith("1."):
        raise DreamtuneError(f"MindSpore crashes with numpy {np.__version__}. {INSTALL}")
    mindspore = _import()
    target = "Ascend" if settings.device == "auto" and mindspore.device_context.ascend.is_available() else "CPU"
    if mindspore.get_context("device_target") != target:
        mindspore.set_device(target)
    return Host(torch.device("cpu"), _precision(settings, target), target=target)


def _precision(settings: Settings, target: str) -> Precision:
    from dreamtune.engines.mindspore.tensors import shows_overflow

    if settings.precision == "auto":
        return "fp16" if target == "Ascend" and shows_overflow() else "fp32"
    if settings.precision == "fp16" and not shows_overflow():
        raise DreamtuneError(
            "This device hides an overflow in fp16, so the loss scale cannot follow it. Use --precision fp32, "
            "or on an Ascend 910B unset MS_ASCEND_CHECK_OVERFLOW_MODE."
        )
    return settings.precision


@cache
def scratch() -> Path:
    """Returns a temporary folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="dreamtune-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _import() -> Any:
    os.environ.setdefault("GLOG_v", "3")  # errors only
    for name in SCRATCH_VARIABLES:
        os.environ.setdefault(name, str(scratch()))
    try:
        return import_module("mindspore")
    except (ImportError, OSError) as error:
        raise DreamtuneError(f"MindSpore is installed but does not load: {first_line(error)}") from error
