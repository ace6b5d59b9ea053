"""The VRAM that each flow model's default LoRA needs, by the planner's estimate. No figure here is a measurement.

python -m benchmarks.vram.needs
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import flow_standins
from benchmarks.vram.passes import default_settings
from dreamtune.memory.estimate import Estimate
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.models.source import Source
from dreamtune.models.sources.locate import locate
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import GIB

CARD = Runtime(torch.device("cuda"), "bf16")
SIDES = (512, 1024)


def needed_gib(source: Source, side: int) -> list[float]:
    """Returns the peaks with every block recomputed and with none. Both plans have previews, decoded in strips."""
    references = int(source.family.only_edits)
    estimate = Estimate(source, default_settings(source, side), CARD, [(side, side)], 1, references)
    lean = {"images_at_once": 1, "decode_in_strips": True, "text_on_cpu": True}
    plans = [MemoryPlan(recomputed=blocks, **lean) for blocks in (estimate.recomputable_blocks, 0)]
    return [estimate.of(plan).peak / GIB for plan in plans]


def main() -> None:
    headings = [f"{side} px, {plan}" for side in SIDES for plan in ("recomputing", "full speed")]
    print(f"| Model | {' | '.join(headings)} |\n" + "|---" * 5 + "|")
    for kind in flow_standins.KINDS:
        with TemporaryDirectory() as folder:
            flow_standins.write_standin(kind, Path(folder), weights=False)
            source = locate(folder)
            figures = [f"{gib:.1f}" for side in SIDES for gib in needed_gib(source, side)]
        print(f"| `{kind}` | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
