"""What the planner does with each model's default LoRA at 1024 px, on cards of each size. Nothing here is measured.

python -m benchmarks.vram.needs [--ram GIB] [--precision fp32] [KIND...]
"""

import argparse
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks import flow_standins
from benchmarks.vram.life import FREE_RAM_GIB
from benchmarks.vram.passes import default_settings
from benchmarks.vram.weightless import weightless_sources, write_model
from dreamtune.errors import DreamtuneError
from dreamtune.memory.planner import Planner
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.models.sources.locate import locate
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import GIB, RESERVE
from dreamtune.settings import Precision

SIDE = 1024
KINDS = ("sdxl", *flow_standins.KINDS)
FREE_GIB = {6: 4.7, 8: 6.7, 12: 10.7, 16: 14.5, 24: 22.0}  # by a card's GB


def planner_of(kind: str, folder: Path, precision: Precision = "bf16", device: str = "cuda", **options: Any) -> Planner:
    """Returns the planner of a full-size model. One that only edits has a reference."""
    source = locate(str(write_model(kind, folder)))
    settings = default_settings(source, SIDE, **options)
    runtime = Runtime(torch.device(device), precision)
    with weightless_sources():
        return Planner(source, settings, runtime, [(SIDE, SIDE)], 1, int(source.family.only_edits))


def in_words(plan: MemoryPlan) -> str:
    words = [plan.storage.quantize.replace("none", "exact")]
    if plan.streamed:
        words.append("streamed")
    if not plan.previews:
        words.append("no previews")
    if plan.host >= GIB:
        words.append(f"{math.ceil(plan.host / GIB)} GiB")
    return ", ".join(words)


def _cell(planner: Planner, free_gib: float, ram_gib: float) -> str:
    try:
        return in_words(planner.choose(free_gib * GIB - RESERVE, ram_gib * GIB))
    except DreamtuneError:
        return "No"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=KINDS)
    parser.add_argument("--ram", type=float, default=FREE_RAM_GIB, help="the GiB of system memory that are free")
    parser.add_argument("--precision", default="bf16")
    options = parser.parse_args()
    print(f"| Model | {' | '.join(f'{size} GB' for size in FREE_GIB)} |\n" + "|---" * (len(FREE_GIB) + 1) + "|")
    for kind in options.kinds:
        with TemporaryDirectory() as folder:
            planner = planner_of(kind, Path(folder), options.precision)
            cells = [_cell(planner, free_gib, options.ram) for free_gib in FREE_GIB.values()]
        print(f"| `{kind}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
