"""kohya's layout, the one that ComfyUI, A1111 and diffusers all load."""

import re
from functools import cache
from itertools import product

import torch
from torch import Tensor

from dreamtune.formats.lora.layers import KronLayer, Layer, Lora, Place, pair_up
from dreamtune.formats.original_names import unet_name
from dreamtune.models.sd.published import CONFIGS
from dreamtune.tensors.named import Tensors, prefixed

KEY = r"lora_(?P<name>(unet|te[12]?)_\w+)\.(lora_|lokr_|dora_)?(?P<role>down|up|alpha|scale|w1|w2(_[ab])?)(\.weight)?"
# A name has an underscore for every dot. These are the words that had one already.
WORDS = re.compile(
    r"(down|up|transformer)_blocks|mid_block|to_(q|k|v|out)|proj_(in|out)|time_emb_proj|conv_(shortcut|in|out)"
    r"|(time|add)_embedding|linear_\d|self_attn|(q|k|v|out)_proj|text_projection|[^_]+"
)


def layer_name(place: Place, family: str) -> str:
    part, path = place
    if part == "unet":
        # SDXL's files count blocks as the original code does.
        name = "unet." + (unet_name(path, CONFIGS["sdxl"]["unet"]) if family == "sdxl" else path)
    else:
        number = ("2" if part.endswith("2") else "1") if family == "sdxl" else ""
        name = f"te{number}." + (path if path == "text_projection" else f"text_model.{path}")
    return "lora_" + name.replace(".", "_")


def to_tensors(lora: Lora, family: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for place, layer in lora.items():
        name = layer_name(place, family)
        tensors |= prefixed(f"{name}.", _keyed(layer))
        tensors[f"{name}.alpha"] = torch.tensor(layer.alpha, dtype=torch.float32)
    return tensors


def _keyed(layer: Layer) -> Tensors:
    """DoRA and LoKr are under the keys of LyCORIS."""
    if isinstance(layer, KronLayer):
        inner = {"lokr_w2": layer.down} if layer.up is None else {"lokr_w2_a": layer.up, "lokr_w2_b": layer.down}
        return {"lokr_w1": layer.outer} | inner
    tensors = {"lora_down.weight": layer.down, "lora_up.weight": layer.up}
    if layer.magnitude is not None:
        tensors["dora_scale"] = layer.magnitude.view(-1, *[1] * (layer.down.ndim - 1))
    return tensors


def from_tensors(tensors: Tensors) -> Lora:
    return {_place(name): layer for name, layer in pair_up(tensors, KEY).items()}


def _place(name: str) -> Place:
    network, _, rest = name.partition("_")
    for original, path in _original_blocks().items():
        if f"{rest}_".startswith(original):
            rest = path + rest[len(original) - 1 :]
            break
    path = ".".join(word[0] for word in WORDS.finditer(rest.removeprefix("text_model_")))
    return {"unet": "unet", "te2": "text_encoder_2"}.get(network, "text_encoder"), path


@cache
def _original_blocks() -> dict[str, str]:
    """The way back from the original names, made by going forwards from every block that SDXL could have."""
    convolutions = ("conv1", "conv2", "time_emb_proj", "conv_shortcut")
    blocks = ["mid_block.attentions.0"] + [f"mid_block.resnets.{i}.{layer}" for i in (0, 1) for layer in convolutions]
    for side, level in product(("down", "up"), range(4)):
        blocks.insert(0, f"{side}_blocks.{min(level, 1)}.{side}samplers.0.conv")
        for index in range(2 if side == "down" else 3):
            blocks += [f"{side}_blocks.{level}.attentions.{index}"]
            blocks += [f"{side}_blocks.{level}.resnets.{index}.{layer}" for layer in convolutions]
    names = {layer_name(("unet", path), "sdxl").removeprefix("lora_unet_"): path for path in blocks}
    return {f"{name}_": path.replace(".", "_") for name, path in names.items()}
