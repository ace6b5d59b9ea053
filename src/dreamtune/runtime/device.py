"""Where and in what precision the work runs."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.runtime.tensors import Tensors
from dreamtune.settings import HardwareSettings, Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Turing cards without tensor cores: fp16 is no faster there, and is known to give NaN.
FP16_UNSAFE_CARDS = re.compile(r"GTX 16\d\d|\bT(400|500|550|600|1000|1200|2000)\b|MX[45]50")


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: Precision

    @classmethod
    def choose(cls, settings: HardwareSettings) -> "Runtime":
        device = _device(settings.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            if settings.precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
                raise DreamtuneError(f"The {torch.cuda.get_device_name()} has no bf16. Leave --precision at auto.")
        return cls(device, _fastest_safe(device) if settings.precision == "auto" else settings.precision)

    @property
    def dtype(self) -> torch.dtype:
        """Of arithmetic, and of the weights that it uses."""
        return DTYPES[self.precision]

    @property
    def wide_dtype(self) -> torch.dtype:
        """For networks whose activations pass fp16's largest value."""
        return torch.float32 if self.precision == "fp16" else self.dtype

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.device.type in ("cpu", "cuda") else torch.contiguous_format

    @property
    def has_graphs(self) -> bool:
        return self.device.type == "cuda" and not torch.version.hip

    def runs_well_in(self, precision: str) -> bool:
        """Safely, and in hardware. Ask a runtime whose own precision was chosen automatically."""
        card_with_both = self.device.type == "cuda" and self.precision == "bf16"
        return precision in ("auto", "fp32", self.precision) or card_with_both

    def describe(self) -> str:
        if self.device.type == "cuda":
            card = torch.cuda.get_device_properties(self.device)
            return f"{self.device} ({card.name}, {card.total_memory / 2**30:.0f} GB)"
        return f"cpu ({torch.get_num_threads()} threads)" if self.device.type == "cpu" else str(self.device)

    def stage(self, tensor: Tensor) -> Tensor:
        """Readies a host tensor for a copy that does not wait for the device."""
        return tensor.pin_memory() if self.device.type == "cuda" and tensor.is_cpu else tensor

    def send(self, tensors: Tensors) -> dict[str, Tensor]:
        overlap = self.device.type == "cuda"
        return {name: self.stage(tensor).to(self.device, non_blocking=overlap) for name, tensor in tensors.items()}

    def reclaim(self) -> None:
        """Hands back the memory of whatever was just let go."""
        if self.device.type != "cpu":
            gc.collect()
            torch.get_device_module(self.device).empty_cache()


@contextmanager
def tf32_products(allowed: bool) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = before or allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _device(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = [torch.device(accelerator.type, i) for i in range(torch.accelerator.device_count())] if accelerator else []
    found.append(torch.device("cpu"))
    for device in found:
        if name in ("auto", device.type, str(device)):
            return device
    raise DreamtuneError(f"There is no device {name!r}. This PyTorch can use: {', '.join(map(str, found))}.")


def _fastest_safe(device: torch.device) -> Precision:
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        card = torch.cuda.get_device_properties(device)
        return "fp16" if card.major >= 7 and not FP16_UNSAFE_CARDS.search(card.name) else "fp32"
    if device.type == "cpu":
        abilities = torch.cpu.get_capabilities()
        # Other processors emulate bf16, more slowly than they run fp32.
        return "bf16" if abilities.get("avx512_bf16") or abilities.get("amx_bf16") else "fp32"
    return "fp32"
