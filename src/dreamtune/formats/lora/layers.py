"""A LoRA in memory, whichever layout it came in."""

import re
from dataclasses import dataclass

from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.runtime.tensors import Tensors

Place = tuple[str, str]  # a network, and diffusers' path of a module in it (with no "text_model.")


@dataclass(frozen=True)
class LoraLayer:
    """Adds alpha / rank x up(down(x)) to a layer's output."""

    down: Tensor
    up: Tensor
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


Lora = dict[Place, LoraLayer]


def pair_up(tensors: Tensors, pattern: str) -> dict[str, LoraLayer]:
    """`pattern` has the groups name and role. A tensor that it does not match is refused, never dropped."""
    roles = {"A": "down", "B": "up"}
    found: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if not (match := re.fullmatch(pattern, key)):
            raise DreamtuneError(f"it holds {key}, which is no part of a plain LoRA")
        found.setdefault(match["name"], {})[roles.get(match["role"], match["role"])] = tensor
    for name, layer in found.items():
        if not {"down", "up"} <= layer.keys():
            raise DreamtuneError(f"it holds only half of {name}")
    return {
        name: LoraLayer(layer["down"], layer["up"], float(layer.get("alpha", len(layer["down"]))))
        for name, layer in found.items()
    }


def family_of_lora(lora: Lora) -> str:
    """From the width of the text that it attends to, or from layers that only SDXL has."""
    widths = {layer.down.shape[1] for (part, path), layer in lora.items() if re.search(r"attn2\.to_k|q_proj", path)}
    if 2048 in widths or any(part == "text_encoder_2" or "transformer_blocks.1." in path for part, path in lora):
        return "sdxl"
    return "sd2" if 1024 in widths else "sd1"
