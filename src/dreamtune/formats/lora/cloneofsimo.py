"""cloneofsimo's layouts. They name no layer: its place in a list says which it is."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.formats.lora.layers import Layer, Lora, low_rank, pair_up
from dreamtune.models.source import Source
from dreamtune.tensors.named import Tensors

KEY = r"(?P<name>(unet|text_encoder):\d+):(?P<role>down|up)"
BLOCKS = "dreamtune.blocks"  # lets our own files be read back without their base model
SELF, CROSS = ([f"{name}.{layer}" for layer in ("to_q", "to_k", "to_v", "to_out.0")] for name in ("attn1", "attn2"))
GEGLU = ["ff.net.0.proj"]
TEXT = [f"self_attn.{name}_proj" for name in ("k", "v", "q", "out")]
SIDES = ("down", "up", "mid")


def to_lists(adapter: Lora) -> dict[str, list[Tensor]]:
    """Up, down, up, down... for each network, in the order of diffusers 0.15 and later. Alpha is folded into up."""
    lora, blocks, places = low_rank(adapter, "cloneofsimo"), _blocks_of(adapter), set(adapter)
    inside = SELF + CROSS + GEGLU * any(path.endswith(GEGLU[0]) for _, path in places)
    paths = {
        "unet": [f"{block}.{layer}" for block in blocks for layer in inside],
        "text_encoder": _text_paths(sum(part == "text_encoder" for part, _ in places)),
    }
    if odd := places ^ {(part, path) for part in paths for path in paths[part]}:
        raise DreamtuneError(
            "cloneofsimo's layout holds all the attention layers of an SD 1 or 2 model, its GEGLUs or not, and "
            f"nothing else. This LoRA differs from that at {'.'.join(min(odd))}."
        )
    layers = {part: [lora[part, path] for path in paths[part]] for part in paths if paths[part]}
    return {part: [t for layer in layers[part] for t in (layer.up * layer.scale, layer.down)] for part in layers}


def to_tensors(lora: Lora) -> tuple[dict[str, Tensor], dict[str, str]]:
    classes = ["CrossAttention", "Attention"] + ["GEGLU"] * any(path.endswith(GEGLU[0]) for _, path in lora)
    tensors: dict[str, Tensor] = {}
    metadata = {BLOCKS: json.dumps(_blocks_of(lora))}
    for part, listed in to_lists(lora).items():
        metadata[part] = json.dumps(classes if part == "unet" else ["CLIPAttention"])
        for index, (up, down) in enumerate(zip(listed[::2], listed[1::2], strict=True)):
            tensors |= {f"{part}:{index}:up": up, f"{part}:{index}:down": down}
            metadata[f"{part}:{index}:rank"] = str(len(down))
    return tensors, metadata


def from_tensors(tensors: Tensors, metadata: Mapping[str, str], base: Source | None) -> Lora:
    if "0" in tensors:  # a .pt file: only a text encoder's layers are all of one square shape
        part = "text_encoder" if len({max(tensor.shape) for tensor in tensors.values()}) == 1 else "unet"
        tensors = {f"{part}:{int(i) // 2}:{('up', 'down')[int(i) % 2]}": tensor for i, tensor in tensors.items()}
    named = pair_up(tensors, KEY)
    lora: Lora = {}
    for part in ("unet", "text_encoder"):
        layers = [named[name] for index in range(len(named)) if (name := f"{part}:{index}") in named]
        if part == "unet":
            blocks = (
                json.loads(metadata[BLOCKS]) if BLOCKS in metadata else _blocks(base.config("unet") if base else {})
            )
            paths = [f"{block}.{layer}" for block in blocks for layer in _order(layers, len(blocks))] if layers else []
        else:
            paths = _text_paths(len(layers))
        if len(paths) != len(layers):
            raise DreamtuneError(f"its {len(layers)} layers do not fill the {part}. Name its base model with --model")
        lora |= {(part, path): layer for path, layer in zip(paths, layers, strict=True)}
    return lora


def _order(layers: Sequence[Layer], blocks: int) -> list[str]:
    """Before diffusers 0.15 the GEGLU, the one wide layer, came between the two attentions."""
    if len(layers) != 9 * blocks:
        return SELF + CROSS
    return SELF + GEGLU + CROSS if layers[4].shape[0] > layers[0].shape[0] else SELF + CROSS + GEGLU


def _text_paths(count: int) -> list[str]:
    return [f"encoder.layers.{index}.{layer}" for index in range(count // len(TEXT)) for layer in TEXT]


def _blocks_of(lora: Lora) -> list[str]:
    found = {match[0] for _, path in lora if (match := re.match(r".*transformer_blocks\.\d+", path))}
    return sorted(found, key=lambda path: (SIDES.index(path.partition("_")[0]), *map(int, re.findall(r"\d+", path))))


def _blocks(unet: Mapping[str, Any]) -> list[str]:
    """An empty config stands for SD 1 and 2."""
    usual = {"down": ["CrossAttn"] * 3 + [""], "up": [""] + ["CrossAttn"] * 3}
    attentions = [
        f"{side}_blocks.{level}.attentions.{index}"
        for side in usual
        for level, kind in enumerate(unet.get(f"{side}_block_types", usual[side]))
        for index in range(unet.get("layers_per_block", 2) + (side == "up"))
        if "CrossAttn" in kind
    ]
    return [f"{path}.transformer_blocks.0" for path in [*attentions, "mid_block.attentions.0"]]
