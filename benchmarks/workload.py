"""What a contender is given, and what it gives back."""

import gc
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


@dataclass(frozen=True)
class Workload:
    """What a contender is given to do. The fields are named after dreamtune's options, but for `flow_family`."""

    model: Path
    method: str = "lora"
    resolution: int = 512
    batch_size: int = 1
    accumulate: int = 1
    train_text_encoder: bool = False
    steps: int = 1
    device: str = "cpu"
    precision: str = "bf16"
    memory_gb: float | None = None
    flow_family: str | None = None  # None for Stable Diffusion

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def rank(self) -> int:
        return 16 if self.flow_family else 4


class Timing(NamedTuple):
    seconds: list[float]  # of each step
    adapter_weights: int | None = None  # how many the denoiser's LoRA has


def timed(work: Callable[[], object], workload: Workload) -> list[float]:
    return timeit.repeat(work, "gc.enable()", number=1, repeat=workload.steps, globals={"gc": gc})
