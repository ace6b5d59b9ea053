"""cloneofsimo's layouts. They name no layer: its position in a list says which it is."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.formats.lora.layers import Layer, Lora, group_into_layers, low_rank_layers
from dreamtune.models.source import Source
from dreamtune.tensors.named import Tensors

KEY = r"(?P<name>(unet|text_encoder):\d+):(?P<role>down|up)"
BLOCKS = "dreamtune.blocks"  # the header entry that lets our own files be read back without their base model
TOKEN_MARK = "<embed>"  # the header's entry under the name of a tensor that is a learnt token
SELF_ATTENTION = ["attn1.to_q", "attn1.to_k", "attn1.to_v", "attn1.to_out.0"]
CROSS_ATTENTION = ["attn2.to_q", "attn2.to_k", "attn2.to_v", "attn2.to_out.0"]
GEGLU = "ff.net.0.proj"
TEXT_ATTENTION = ["self_attn.k_proj", "self_attn.v_proj", "self_attn.q_proj", "self_attn.out_proj"]
SIDES = ("down", "up", "mid")  # in the order of the list
USUAL_BLOCK_TYPES = {  # of SD 1 and 2
    "down": ["CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"],
    "up": ["UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"],
}


def to_lists(adapter: Lora) -> dict[str, list[Tensor]]:
    """Up, down, up, down... for each network, in the order of diffusers 0.15 and later. Alpha is folded into up."""
    lora = low_rank_layers(adapter, "cloneofsimo", ("lora",))
    in_block = SELF_ATTENTION + CROSS_ATTENTION
    if _has_geglu(adapter):
        in_block.append(GEGLU)
    order = [("unet", f"{block}.{layer}") for block in _adapted_blocks(adapter) for layer in in_block]
    text_layers = sum(part == "text_encoder" for part, _ in lora)
    order += [("text_encoder", path) for path in _text_paths(text_layers)]
    if mismatched := lora.keys() ^ set(order):
        raise DreamtuneError(
            "cloneofsimo's layout holds all the attention layers of an SD 1 or 2 model, its GEGLUs or not, and "
            f"nothing else. This LoRA differs from that at {'.'.join(min(mismatched))}."
        )
    lists: dict[str, list[Tensor]] = {}
    for part, path in order:
        layer = lora[part, path]
        lists.setdefault(part, []).extend([layer.up * layer.scale, layer.down])
    return lists


def to_tensors(lora: Lora) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of a .safetensors file, and the header entries that they need."""
    adapted_classes = {"unet": ["CrossAttention", "Attention"], "text_encoder": ["CLIPAttention"]}
    if _has_geglu(lora):
        adapted_classes["unet"].append("GEGLU")
    tensors: dict[str, Tensor] = {}
    metadata = {BLOCKS: json.dumps(_adapted_blocks(lora))}
    for part, tensor_list in to_lists(lora).items():
        metadata[part] = json.dumps(adapted_classes[part])
        for index, (up, down) in enumerate(zip(tensor_list[::2], tensor_list[1::2], strict=True)):
            tensors[f"{part}:{index}:up"] = up
            tensors[f"{part}:{index}:down"] = down
            metadata[f"{part}:{index}:rank"] = str(len(down))
    return tensors, metadata


def from_tensors(tensors: Tensors, metadata: Mapping[str, str], base: Source | None) -> Lora:
    if "0" in tensors:
        tensors = _keyed_list(tensors)
    by_name = group_into_layers(tensors, KEY)
    lora: Lora = {}
    for part in ("unet", "text_encoder"):
        names = [f"{part}:{index}" for index in range(len(by_name))]
        layers = [by_name[name] for name in names if name in by_name]
        if not layers:
            continue
        paths = _unet_paths(layers, metadata, base) if part == "unet" else _text_paths(len(layers))
        if len(paths) != len(layers):
            raise DreamtuneError(f"its {len(layers)} layers do not fill the {part}. Name its base model with --model")
        lora |= {(part, path): layer for path, layer in zip(paths, layers, strict=True)}
    return lora


def _keyed_list(tensors: Tensors) -> Tensors:
    """The numbered tensors of a .pt file, under the keys that a .safetensors file would give them."""
    widths = {max(tensor.shape) for tensor in tensors.values()}
    part = "text_encoder" if len(widths) == 1 else "unet"  # only a text encoder's layers are all of one square shape
    keyed = {}
    for number, tensor in tensors.items():
        index, is_down = divmod(int(number), 2)
        keyed[f"{part}:{index}:{'down' if is_down else 'up'}"] = tensor
    return keyed


def _unet_paths(layers: Sequence[Layer], metadata: Mapping[str, str], base: Source | None) -> list[str]:
    """The paths that a list of this many layers should stand for."""
    if BLOCKS in metadata:
        blocks = json.loads(metadata[BLOCKS])
    else:
        blocks = _transformer_blocks(base.config(base.denoiser) if base else {})
    in_block = [*SELF_ATTENTION, *CROSS_ATTENTION, GEGLU]
    if len(layers) != len(in_block) * len(blocks):
        in_block.remove(GEGLU)
    elif layers[len(SELF_ATTENTION)].shape[0] > layers[0].shape[0]:
        # Before diffusers 0.15 the GEGLU, the one wide layer, came between the two attentions.
        in_block = [*SELF_ATTENTION, GEGLU, *CROSS_ATTENTION]
    return [f"{block}.{layer}" for block in blocks for layer in in_block]


def _text_paths(count: int) -> list[str]:
    """The paths of the text encoder's first `count` attention layers, rounded down to whole blocks."""
    return [
        f"encoder.layers.{index}.{layer}" for index in range(count // len(TEXT_ATTENTION)) for layer in TEXT_ATTENTION
    ]


def _has_geglu(lora: Lora) -> bool:
    return any(path.endswith(GEGLU) for _, path in lora)


def _adapted_blocks(lora: Lora) -> list[str]:
    """The paths of the transformer blocks in which the LoRA has layers, in the order of the list."""

    def position(path: str) -> tuple[int, ...]:
        side = path.partition("_")[0]
        return SIDES.index(side), *map(int, re.findall(r"\d+", path))

    matches = (re.match(r".*transformer_blocks\.\d+", path) for _, path in lora)
    return sorted({match[0] for match in matches if match}, key=position)


def _transformer_blocks(config: Mapping[str, Any]) -> list[str]:
    """The paths of a UNet's transformer blocks, in the order of the list. An empty config stands for SD 1 and 2."""
    per_level = config.get("layers_per_block", 2)
    attentions = []
    for side, count in {"down": per_level, "up": per_level + 1}.items():
        for level, block_type in enumerate(config.get(f"{side}_block_types", USUAL_BLOCK_TYPES[side])):
            if "CrossAttn" in block_type:
                attentions += [f"{side}_blocks.{level}.attentions.{index}" for index in range(count)]
    attentions.append("mid_block.attentions.0")
    return [f"{path}.transformer_blocks.0" for path in attentions]
