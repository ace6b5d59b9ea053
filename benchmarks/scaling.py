"""Measures what two processes exchange a step over Gloo, and estimates from it how many cards would scale.

python -m benchmarks.scaling
"""

import statistics
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.counts import PLENTY, planned
from dreamtune.distributed.gradient_sync import BUCKET_BYTES, GradientSync
from dreamtune.distributed.launch import joined, started
from dreamtune.distributed.world import World
from dreamtune.models.registry import footprint_of

# The model, the method, and an assumed time of one card's step in seconds.
WORK = {"SD 1.5 LoRA, batch 1": ("sd15", "lora", 0.025), "SDXL LoRA, batch 1": ("sdxl", "lora", 0.13)}
WORK |= {"SD 1.5 full, batch 16": ("sd15", "full", 0.25)}
# Cards, and the assumed bytes a second and latency of the ring's slowest link.
LINKS = {"8, NVLink": (8, 200e9, 5e-6), "8, PCIe": (8, 12e9, 10e-6), "64, InfiniBand": (64, 40e9, 10e-6)}
BACKWARD_SHARE = 2 / 3  # of a full fine-tune's step, behind which the exchange can hide


def gradient_bytes(kind: str, method: str) -> int:
    source, settings, *_ = planned(kind, {"method": method, "preset": "plain"}, PLENTY)
    lora = (settings.rank or 0) * footprint_of(source, source.size(None), False).lora_width(text=False)
    return 4 * (lora or source.parameter_count("unet"))


def efficiency(size: int, step: float, link: tuple[int, float, float], *, overlapped: bool) -> float:
    """A ring all-reduce takes 2(N - 1) turns, each with an Nth of the bytes."""
    cards, bandwidth, latency = link
    ring = 2 * (cards - 1) * (size / cards / bandwidth + latency * (size // BUCKET_BYTES + 2))
    return step / (step + max(0, ring - BACKWARD_SHARE * step * overlapped))


def measure(world: World) -> None:
    def median(work: Callable[[], object], times: int) -> float:
        return statistics.median(timeit.repeat(work, number=1, repeat=times))

    print("| Work | MB a step | Two processes on loopback, ms | " + " | ".join(LINKS) + " |\n" + "|---" * 6 + "|")
    for name, (kind, method, step) in WORK.items():
        size = gradient_bytes(kind, method)
        gradient_sync = GradientSync([*torch.zeros(size // 4).split(BUCKET_BYTES // 4), torch.zeros(2)], world)
        seconds = median(gradient_sync.finish, 3 if method == "full" else 50) + median(
            partial(world.any, False, False), 50
        )
        speeds = (link[0] * efficiency(size, step, link, overlapped=method == "full") for link in LINKS.values())
        print(
            f"| {name} | {size / 1e6:,.1f} | {seconds * 1000:,.1f} | " + " | ".join(f"{x:.1f}x" for x in speeds) + " |"
        )
    print("\nThe last three columns are estimates, from assumed step times and links.")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        own = World.launched()
        with joined(own) if own.size > 1 else started(2, ["-m", "benchmarks.scaling"], Path(folder)) as world:
            measure(world)
