"""`dreamtune doctor`."""

import platform
import shutil
from importlib.metadata import version
from importlib.util import find_spec

import psutil

from dreamtune.console import reporting
from dreamtune.errors import DreamtuneError
from dreamtune.events import Reporter
from dreamtune.files import cache_root, check_writable
from dreamtune.runtime.device import DTYPES, Runtime
from dreamtune.runtime.health import eight_bit_problem, idle_card_problem
from dreamtune.settings import HardwareSettings

GB = 2**30
LEAST_FREE_GB = 2


def doctor(*, reporter: Reporter | None = None) -> list[str]:
    """Reports what this installation can do. Returns its problems, each with its fix."""
    with reporting(reporter) as reporter:
        card = idle_card_problem()
        runtime = Runtime.choose(HardwareSettings(device="cpu" if card else "auto"))
        eight_bit = eight_bit_problem(runtime.device) if runtime.can.eight_bit else None
        cache, cache_problem = _cache()
        system = psutil.virtual_memory()
        memory = f"{system.available / GB:.1f} of {system.total / GB:.1f} GB free in the system"
        if runtime.can.own_memory:
            free, total = runtime.module.mem_get_info(runtime.device)
            memory = f"{free / GB:.1f} of {total / GB:.1f} GB free on the card, {memory}"
        libraries = ("dreamtune", "torch", "diffusers", "transformers", "bitsandbytes")
        reporter.plan(
            {
                "System": f"{platform.platform()}, Python {platform.python_version()}",
                "Versions": ", ".join(f"{name} {_version(name)}" for name in libraries),
                "Device": runtime.describe() + ", CUDA graphs" * runtime.has_graphs,
                "Memory": memory,
                "Precisions": f"{', '.join(filter(runtime.runs_well_in, DTYPES))}; auto takes {runtime.precision}",
                "8-bit Adam": "works" if runtime.can.eight_bit and not eight_bit else "does not work",
                "wandb": "installed"
                if find_spec("wandb")
                else "not installed; for --report-to wandb: pip install wandb",
                "Cache": cache,
            }
        )
        problems = [problem for problem in (card, eight_bit, cache_problem) if problem]
        for problem in problems:
            reporter.say(f"Problem: {problem}")
        if not problems:
            reporter.say("No problems found.")
        return problems


def _version(name: str) -> str:
    try:
        return version(name)
    except ImportError:
        return "(not installed with pip)"


def _cache() -> tuple[str, str | None]:
    root, fix = cache_root(), "Set DREAMTUNE_CACHE to a folder on another drive."
    try:
        check_writable(root)
    except DreamtuneError as error:
        return str(root), f"{error} {fix}"
    free = shutil.disk_usage(root).free / GB
    return f"{root} ({free:.0f} GB free)", f"The cache's drive is nearly full. {fix}" if free < LEAST_FREE_GB else None
