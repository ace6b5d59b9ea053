"""What each kind of device can do. Whatever is not known to work is off."""

from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Abilities:
    channels_last: bool = False
    fused_adamw: bool = False  # with the loss scale and the skip on the device
    eight_bit: bool = False  # bitsandbytes' 8-bit AdamW
    own_memory: bool = False  # which can be measured, capped, and spared by offloading
    queued_copies: bool = False  # from and to pinned memory, without waiting for the device
    graphs: bool = False  # CUDA graphs
    weights_in_one_block: bool = False  # views of one allocation serve as weights, and leave no gaps


AMD = Abilities(fused_adamw=True, eight_bit=True, own_memory=True, queued_copies=True, weights_in_one_block=True)
ABILITIES = {
    "cpu": Abilities(channels_last=True, fused_adamw=True, eight_bit=True),
    "cuda": replace(AMD, channels_last=True, graphs=True),
    "rocm": AMD,
    "xpu": Abilities(channels_last=True, eight_bit=True, own_memory=True, queued_copies=True),
    "npu": Abilities(own_memory=True),
    "mps": Abilities(),
}


def abilities(device: torch.device) -> Abilities:
    if device.type == "cuda" and torch.version.hip:  # PyTorch calls AMD's cards cuda too
        return ABILITIES["rocm"]
    return ABILITIES.get(device.type, Abilities())
