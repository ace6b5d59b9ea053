"""What each kind of device can do. Whatever is not known to work is off."""

from dataclasses import dataclass, replace

import torch

FIRST_INT8_CARD = (7, 5)  # the compute capability of the RTX 20-series


@dataclass(frozen=True)
class Abilities:
    channels_last: bool = False
    fused_adamw: bool = False  # with the loss scale and the skip on the device
    eight_bit: bool = False  # bitsandbytes' 8-bit AdamW
    own_memory: bool = False  # which can be measured, capped, and spared by offloading
    queued_copies: bool = False  # from and to pinned memory, without waiting for the device
    graphs: bool = False  # CUDA graphs
    int8_products: bool = False  # from FIRST_INT8_CARD on
    weights_in_one_block: bool = False  # views of one allocation serve as weights, and leave no gaps


AMD = Abilities(fused_adamw=True, eight_bit=True, own_memory=True, queued_copies=True, weights_in_one_block=True)
ABILITIES = {
    "cpu": Abilities(channels_last=True, fused_adamw=True, eight_bit=True),
    "cuda": replace(AMD, channels_last=True, graphs=True, int8_products=True),
    "rocm": AMD,
    "xpu": Abilities(channels_last=True, eight_bit=True, own_memory=True, queued_copies=True),
    "npu": Abilities(own_memory=True),
    "mps": Abilities(),
}


def abilities(device: torch.device) -> Abilities:
    if device.type == "cuda" and torch.version.hip:  # PyTorch calls AMD's cards cuda too
        return ABILITIES["rocm"]
    return ABILITIES.get(device.type, Abilities())


def multiplies_int8(device: torch.device) -> bool:
    """Returns whether the device has fast products of int8 matrices. Other processors would run a plain loop."""
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_vnni"))
    if not abilities(device).int8_products:
        return False
    return bool(torch.get_device_module(device).get_device_capability(device) >= FIRST_INT8_CARD)
