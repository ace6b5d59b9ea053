"""The one layout in which a transformer's adapter is written, so that ComfyUI and diffusers both load all of it.

It has no alpha, which diffusers refuses or misreads for most of these families: each scale is multiplied in.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from dreamtune.formats.lora.layers import SHORTEST_ROW, KronLayer, Layer, LayerId, Lora, LoraLayer, is_dora
from dreamtune.formats.lora.rows import swapped_halves, with_rows
from dreamtune.models.family import Family
from dreamtune.models.flow.original import is_swapped, original_name
from dreamtune.tensors.named import Tensors, prefixed

SCALE = "dreamtune.scale"  # the header entry that says which alpha / rank was multiplied in
ORIGINAL_NAMES = ("anima", "flux3")  # the families for which ComfyUI does not know diffusers' names
# By family, a program, and the layers that it cannot find. dreamtune adapts them only if --start-from does.
UNKNOWN_LAYERS = {
    "klein": ("ComfyUI", r"_modulation|^time_guidance_embed"),
    "flux3": ("diffusers", r"^(?!.*_blocks\.)"),
}
ROWS_AT_ONCE = 1024

DoraScales = Mapping[LayerId, Tensor]  # for each layer of a DoRA, the vector that ComfyUI needs


def to_tensors(lora: Lora, family: str, scales: DoraScales) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of an adapter that has only a transformer's layers, and the header entries that they need."""
    tensors: dict[str, Tensor] = {}
    for (part, path), layer in lora.items():
        name = f"{part}.{path}"
        swap = swapped_halves(layer.shape[0]) if is_swapped(family, path, layer.shape) else None
        if family in ORIGINAL_NAMES:
            name = f"diffusion_model.{original_name(family, path)}"
            if swap is not None:
                layer = with_rows(layer, swap)
        tensors |= prefixed(f"{name}.", _by_key_ending(layer))
        if (scale := scales.get((part, path))) is not None:
            # ComfyUI swaps the change to its own order of rows, but takes this as it is.
            tensors[f"{name}.dora_scale"] = (scale if swap is None else scale[swap]).view(-1, 1)
    folded = {layer.scale for layer in lora.values() if layer.up is not None}
    header = {SCALE: repr(folded.pop())} if len(folded) == 1 else {}
    return tensors, header


def _by_key_ending(layer: Layer) -> Tensors:
    if isinstance(layer, KronLayer):
        if layer.up is None:
            return {"lokr_w1": layer.outer, "lokr_w2": layer.down}
        return {"lokr_w1": layer.outer * layer.scale, "lokr_w2_a": layer.up, "lokr_w2_b": layer.down}
    tensors = {"lora_A.weight": layer.down, "lora_B.weight": layer.up * layer.scale}
    if layer.magnitude is not None:  # for diffusers, which drops dora_scale, as ComfyUI drops this
        shape = (-1,) if layer.down.ndim == 2 else (1, -1, 1, 1)
        tensors["lora_magnitude_vector.weight"] = layer.magnitude.view(shape)
    return tensors


def with_trained_alpha(layer: Layer, header: Mapping[str, str]) -> Layer:
    """A layer from a file with this header, with its scale taken out again, so that it learns at the pace it did."""
    scale = float(header.get(SCALE, 1))
    if layer.up is None or not scale:
        return layer
    if isinstance(layer, KronLayer):
        return replace(layer, outer=layer.outer.float() / scale, alpha=layer.alpha * scale)
    return replace(layer, up=layer.up.float() / scale, alpha=layer.alpha * scale)


def dora_scales(lora: Lora, family: Family, base_weights: Iterable[tuple[LayerId, Tensor]]) -> DoraScales:
    """The `dora_scale` (outputs,) of each layer, with which ComfyUI gives what the DoRA does to its base's weight.

    DoRA divides a row's magnitude by the length of the adapted row, and ComfyUI by that of the base model's.
    Other methods and other layouts need none, and then no weight is read.
    """
    if family.has_kohya_names or not any(map(is_dora, lora.values())):
        return {}
    scales = {}
    for layer_id, weight in base_weights:
        layer = lora[layer_id]
        if isinstance(layer, LoraLayer) and layer.magnitude is not None:
            scales[layer_id] = layer.magnitude.float().cpu() * _length_ratios(layer, weight)
    return scales


@torch.no_grad()
def _length_ratios(layer: LoraLayer, weight: Tensor) -> Tensor:
    """The length of each row of the weight over its length with the layer's change added, on the CPU."""
    down = layer.down.flatten(1).to(weight.device, torch.float32)
    up = layer.up.flatten(1).to(weight.device, torch.float32)
    ratios = []
    for rows, up_rows in zip(weight.flatten(1).split(ROWS_AT_ONCE), up.split(ROWS_AT_ONCE), strict=True):
        adapted = torch.addmm(rows.float(), up_rows, down, alpha=layer.scale)
        ratios.append(rows.float().norm(dim=1) / adapted.norm(dim=1).clamp(min=SHORTEST_ROW))
    return torch.cat(ratios).cpu()


def unknown_layers_notice(lora: Lora, family: str) -> str | None:
    """Says which program would leave some of the adapter's layers out of the file that we write, if one would."""
    if family not in UNKNOWN_LAYERS:
        return None
    program, pattern = UNKNOWN_LAYERS[family]
    unknown = [path for part, path in lora if part == "transformer" and re.search(pattern, path)]
    if not unknown:
        return None
    return (
        f"{program} will leave out {len(unknown)} of this LoRA's layers, such as {min(unknown)}, as it has no name "
        "for them. To use all of it there, merge it into its base model with dreamtune convert."
    )
