"""Measures what two processes exchange a step over Gloo, and estimates from it how many cards would scale.

python -m benchmarks.scaling
"""

import statistics
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from benchmarks.command_line import print_header, print_row
from benchmarks.counts import PLENTY, planned
from dreamtune.distributed.gradient_sync import BUCKET_BYTES, GradientSync
from dreamtune.distributed.launch import joined, started
from dreamtune.distributed.world import World
from dreamtune.models.registry import footprint_of


class Link(NamedTuple):
    """A ring of cards, with what is assumed of its slowest link."""

    cards: int
    bytes_per_second: float
    latency: float  # in seconds


# The model, the method, and an assumed time of one card's step in seconds.
WORK = {
    "SD 1.5 LoRA, batch 1": ("sd15", "lora", 0.025),
    "SDXL LoRA, batch 1": ("sdxl", "lora", 0.13),
    "SD 1.5 full, batch 16": ("sd15", "full", 0.25),
}
LINKS = {"8, NVLink": Link(8, 200e9, 5e-6), "8, PCIe": Link(8, 12e9, 10e-6), "64, InfiniBand": Link(64, 40e9, 10e-6)}
BACKWARD_SHARE = 2 / 3  # of a full fine-tune's step, behind which the exchange can hide


def gradient_bytes(kind: str, method: str) -> int:
    source, settings, *_ = planned(kind, {"method": method, "preset": "plain"}, PLENTY)
    if method == "full":
        return 4 * source.parameter_count("unet")
    return 4 * settings.rank * footprint_of(source, source.size(None), False).lora_width(text=False)


def speedup(size: int, step_seconds: float, link: Link, *, overlapped: bool) -> float:
    """The estimated speed of the link's cards, as a multiple of one card's, if they exchange `size` bytes a step."""
    turns = 2 * (link.cards - 1)  # of a ring all-reduce among N cards, each with an Nth of the bytes
    messages = size // BUCKET_BYTES + 2
    exchange_seconds = turns * (size / link.cards / link.bytes_per_second + link.latency * messages)
    if overlapped:
        exchange_seconds = max(0, exchange_seconds - BACKWARD_SHARE * step_seconds)
    return link.cards * step_seconds / (step_seconds + exchange_seconds)


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=repeats))


def measure(world: World) -> None:
    print_header("Work", "MB a step", "Two processes on loopback, ms", *LINKS)
    for name, (kind, method, step_seconds) in WORK.items():
        size = gradient_bytes(kind, method)
        gradient_sync = GradientSync([*torch.zeros(size // 4).split(BUCKET_BYTES // 4), torch.zeros(2)], world)
        seconds = median_seconds(gradient_sync.finish, 3 if method == "full" else 50)
        seconds += median_seconds(partial(world.any, False, False), 50)
        speeds = [speedup(size, step_seconds, link, overlapped=method == "full") for link in LINKS.values()]
        print_row(name, f"{size / 1e6:,.1f}", f"{seconds * 1000:,.1f}", *(f"{speed:.1f}x" for speed in speeds))
    print("\nThe last three columns are estimates, from assumed step times and links.")


def main() -> None:
    launched = World.launched()
    with TemporaryDirectory() as folder:
        # The first process starts a second one, which runs this module again and joins it.
        group = joined(launched) if launched.size > 1 else started(2, ["-m", "benchmarks.scaling"], Path(folder))
        with group as world:
            measure(world)


if __name__ == "__main__":
    main()
