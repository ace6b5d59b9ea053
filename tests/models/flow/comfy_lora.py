"""What ComfyUI makes of a LoRA file, stated from comfy/lora.py, comfy/utils.py and comfy/weight_adapter/.

None of it uses dreamtune's code. Slices of ComfyUI's fused weights are named here as the layers of diffusers.
"""

import re

import torch

_JOINT = r"attn\.(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out)"
_GELU = r"ff(_context)?\.net\.(0\.proj|2)"
_QWEN = rf"transformer_blocks\.\d+\.({_JOINT}|(img|txt)_mlp\.net\.(0\.proj|2))"
# What may follow "transformer." in a key, of the attention and feed-forward layers.
DIFFUSERS_NAMES = {
    "klein": rf"transformer_blocks\.\d+\.({_JOINT}|ff(_context)?\.linear_(in|out))"
    r"|single_transformer_blocks\.\d+\.attn\.(to_qkv_mlp_proj|to_out)",
    "flux1": rf"transformer_blocks\.\d+\.({_JOINT}|{_GELU})"
    r"|single_transformer_blocks\.\d+\.(attn\.to_[qkv]|proj_mlp|proj_out)",
    "sd35": rf"transformer_blocks\.\d+\.({_JOINT}|attn2\.(to_[qkv]|to_out\.0)|{_GELU})",
    "z_image": r"(layers|(noise|context)_refiner)\.\d+\.(attention\.(to_[qkv]|to_out\.0)|feed_forward\.w[123])",
    "qwen_image": _QWEN,
    "qwen_image_edit": _QWEN,
    "qwen_image_21": r"transformer_blocks\.\d+\.(attn\.(to_[qkv]|to_out\.0)|img_mlp\.(gate_layer|proj|out))",
    "krea2": r"(transformer_blocks|text_fusion\.(layerwise|refiner)_blocks)\.\d+\."
    r"(attn\.(to_[qkv]|to_gate|to_out\.0)|ff\.(gate|up|down))",
}
# For the other families it knows only "diffusion_model." and its own modules' paths: the blocks, and the layers in one.
OWN_NAMES = {
    "anima": (
        {"blocks": "transformer_blocks"},
        {
            **{f"self_attn.{kind}_proj": f"attn1.to_{kind}" for kind in "qkv"},
            **{f"cross_attn.{kind}_proj": f"attn2.to_{kind}" for kind in "qkv"},
            "self_attn.output_proj": "attn1.to_out.0",
            "cross_attn.output_proj": "attn2.to_out.0",
            "mlp.layer1": "ff.net.0.proj",
            "mlp.layer2": "ff.net.2",
        },
    ),
    "flux3": (
        {
            "single_blocks": "single_transformer_blocks",
            "txt_mode_blocks": "txt_mode_blocks",
            "content_mode_blocks.image": "mode_blocks.image",
            "content_mode_blocks.image_cond": "mode_blocks.image_cond",
        },
        {
            **{f"{kind}_proj": f"attn.to_{kind}" for kind in "qkv"},
            "attn_out": "attn.to_out.0",
            "mlp_in": "ff.linear_in",
            "mlp_out": "ff.linear_out",
        },
    ),
}
ENDING = r"\.(lora_[AB]\.weight|lokr_w1|lokr_w2(_[ab])?|dora_scale)"


def layer_of(family, name):
    if family in DIFFUSERS_NAMES:
        return re.fullmatch(rf"transformer\.({DIFFUSERS_NAMES[family]})", name)[1]
    blocks, layers = OWN_NAMES[family]
    block, number, layer = re.fullmatch(r"diffusion_model\.(\D+)\.(\d+)\.(.+)", name).groups()
    return f"{blocks[block]}.{number}.{layers[layer]}"


def patched(family, weights, tensors):
    """The weights that the file changes, as ComfyUI has them then. Without an alpha, its scale is 1."""
    keys = [key for key in tensors if "lora_magnitude_vector" not in key]  # which it only warns of
    result = {}
    for name in {re.fullmatch(rf"(.+){ENDING}", key)[1] for key in keys}:
        own = {key.removeprefix(f"{name}."): tensors[key] for key in keys if key.startswith(f"{name}.")}
        if "lokr_w1" in own:
            inner = own["lokr_w2"] if "lokr_w2" in own else own["lokr_w2_a"] @ own["lokr_w2_b"]
            change = torch.kron(own["lokr_w1"], inner)
        else:
            change = own["lora_B.weight"] @ own["lora_A.weight"]
        target = f"{layer_of(family, name)}.weight"
        result[target] = weights[target] + change
        if "dora_scale" in own:
            result[target] *= own["dora_scale"] / weights[target].norm(dim=1, keepdim=True)  # not the adapted row's
    return result
