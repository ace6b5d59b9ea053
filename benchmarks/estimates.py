"""Checks the memory planner's estimate against real runs on the CPU, at full size. Linux only.

python -m benchmarks.estimates
"""

import re
import threading
import time
from pathlib import Path
from typing import Any

import dreamtune
from benchmarks import contenders, standins
from benchmarks.compare import MODELS
from benchmarks.processes import in_fresh_process
from benchmarks.workload import Workload

PREVIEW = {"no_previews": False, "previews": [{"prompt": "a dog", "steps": 2}]}
CASES: dict[str, dict[str, Any]] = {
    "SD 1.5 LoRA": PREVIEW,
    "SD 1.5 LoRA in 2.5 GiB": PREVIEW | {"memory_gb": 2.5},
    "SD 1.5 full, 256 px": {"method": "full", "resolution": 256},
}


def private_gib() -> float:
    """Returns this process's memory without mapped files, whose pages the system takes back when it needs them."""
    _, _, rest = Path("/proc/self/status").read_text().partition("RssAnon:")
    kib = int(rest.split()[0])
    return kib / 2**20


def measure(options: dict[str, Any]) -> tuple[str, float]:
    """Trains, and returns the line that states the plan and the GiB by which the process grew beyond its imports."""
    from diffusers import UNet2DConditionModel  # noqa: F401
    from transformers import CLIPTextModel  # noqa: F401

    said = []
    sizes = [private_gib()]

    class Listener(dreamtune.Reporter):
        def say(self, message: str) -> None:
            said.append(message)

    def watch() -> None:
        while True:
            sizes.append(private_gib())
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    contenders.ours(Workload(MODELS / "sd15", steps=2), Listener(), **options)
    return next(line for line in said if line.startswith("Memory")), max(sizes) - sizes[0]


def main() -> None:
    in_fresh_process(standins.build, "sd15", MODELS / "sd15")
    print("| Case | Estimated GiB | Measured GiB |\n" + "|---" * 3 + "|")
    for case, options in CASES.items():
        plan, grown = in_fresh_process(measure, options)
        estimated = re.findall(r"[0-9.]+", plan)[0]
        print(f"| {case} | {estimated} | {grown:.1f} |", flush=True)


if __name__ == "__main__":
    main()
