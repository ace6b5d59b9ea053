"""A VAE in a file: its kind, its tensors under diffusers' names, and the config that their shapes show."""

import re

import torch

from dreamtune.models.flow.files.deferred import Deferrals, constant, deferred_tensors
from dreamtune.models.flow.files.part import ConvertedPart, Shapes, reading_as, renamed, with_diffusers
from dreamtune.models.flow.files.published import Config
from dreamtune.tensors.weight_files import WeightFile

PREFIXES = ("", "vae.", "first_stage_model.")
# From Wan's names, which the Qwen VAEs have. diffusers' converter knows only one of the two, and only at one size.
WAN_NAMES = {
    r"^conv1\.": "quant_conv.",
    r"^conv2\.": "post_quant_conv.",
    r"coder\.conv1\.": "coder.conv_in.",
    r"\.head\.0\.": ".norm_out.",
    r"\.head\.2\.": ".conv_out.",
    r"\.middle\.0\.": ".mid_block.resnets.0.",
    r"\.middle\.1\.": ".mid_block.attentions.0.",
    r"\.middle\.2\.": ".mid_block.resnets.1.",
    r"\.residual\.0\.": ".norm1.",
    r"\.residual\.2\.": ".conv1.",
    r"\.residual\.3\.": ".norm2.",
    r"\.residual\.6\.": ".conv2.",
    r"\.shortcut\.": ".conv_shortcut.",
    r"coder\.(down|up)samples\.": r"coder.\1_blocks.",
    r"\.(down|up)samples\.\d+\.(resample|time_conv)\.": r".\1sampler.\2.",
    r"\.(down|up)samples\.": ".resnets.",
}


def vae_in(file: WeightFile) -> ConvertedPart | None:
    """Returns the VAE that the file holds, if any. Its config has "_class_name" and only what the shapes show."""
    for prefix in PREFIXES:
        tensors = deferred_tensors(file, prefix)
        with reading_as(file, "a VAE"):
            if "encoder.conv1.weight" in tensors:
                tensors = _from_wan_names(tensors)
            elif "encoder.down.0.block.0.conv1.weight" in tensors:
                tensors = _from_ldm_names(tensors)
            if "encoder.conv_in.weight" in tensors:
                read_config = _qwen_config if "encoder.norm_out.gamma" in tensors else _kl_config
                return ConvertedPart("vae", file, prefix, read_config(Shapes(tensors), tensors), converted=tensors)
    return None


def _from_wan_names(tensors: Deferrals) -> Deferrals:
    tensors = renamed(tensors, WAN_NAMES)
    # Wan 2.1 has all of its decoder's blocks in one list: so many residual ones, and then one that upsamples.
    upsamplers = (re.match(r"decoder\.up_blocks\.(\d+)\.resample\.", name) for name in tensors)
    residual_blocks = min((int(match[1]) for match in upsamplers if match), default=None)
    if residual_blocks is None:
        return tensors

    def nested(match: re.Match[str]) -> str:
        level, place = divmod(int(match[1]), residual_blocks + 1)
        block = "upsamplers.0" if place == residual_blocks else f"resnets.{place}"
        return f"up_blocks.{level}.{block}"

    return {re.sub(r"up_blocks\.(\d+)", nested, name): tensor for name, tensor in tensors.items()}


def _from_ldm_names(tensors: Deferrals) -> Deferrals:
    tensors = renamed(tensors, {r"^(en|de)coder\.((post_)?quant_conv)": r"\2"})  # where FLUX.2's makers keep them
    levels = range(Shapes(tensors).count("encoder.down"))
    config = {"down_block_types": levels, "up_block_types": levels}  # the converter only counts them
    converted = with_diffusers("convert_ldm_vae_checkpoint", tensors, config=config)
    batch_norm = {name: tensor for name, tensor in tensors.items() if name.startswith("bn.")}
    if batch_norm:
        batch_norm.setdefault("bn.num_batches_tracked", constant(torch.tensor(0)))
    return converted | batch_norm


def _kl_config(shapes: Shapes, tensors: Deferrals) -> Config:
    levels = range(shapes.count("encoder.down_blocks"))
    config = {
        "_class_name": "AutoencoderKL",
        "in_channels": shapes.inputs("encoder.conv_in"),
        "block_out_channels": [shapes.outputs(f"encoder.down_blocks.{level}.resnets.0.conv1") for level in levels],
        "down_block_types": ["DownEncoderBlock2D" for _ in levels],
        "up_block_types": ["UpDecoderBlock2D" for _ in levels],
        "layers_per_block": shapes.count("encoder.down_blocks.0.resnets"),
        "latent_channels": shapes.inputs("decoder.conv_in"),
        "use_quant_conv": shapes.has("quant_conv"),
        "use_post_quant_conv": shapes.has("post_quant_conv"),
    }
    if "bn.running_mean" not in tensors:
        return config
    decoder_widths = [shapes.outputs(f"decoder.up_blocks.{level}.resnets.0.conv1") for level in reversed(levels)]
    return config | {"_class_name": "AutoencoderKLFlux2", "decoder_block_out_channels": decoder_widths}


def _qwen_config(shapes: Shapes, tensors: Deferrals) -> Config:
    is_nested = shapes.has("encoder.down_blocks.0.resnets.0.conv1")
    upsampler = "upsampler" if is_nested else "upsamplers.0"
    blocks = [f"decoder.up_blocks.{level}" for level in reversed(range(shapes.count("decoder.up_blocks")))]
    widths = [shapes.outputs(f"{block}.resnets.0.conv1") for block in blocks]
    channels = shapes.inputs("encoder.conv_in")
    config = {
        "base_dim": shapes.outputs("encoder.conv_in"),
        "z_dim": shapes.inputs("decoder.conv_in"),
        "dim_mult": [width // widths[0] for width in widths],
        "num_res_blocks": shapes.count("decoder.up_blocks.0.resnets") - 1,
        "temperal_downsample": [shapes.has(f"{block}.{upsampler}.time_conv") for block in blocks[1:]],
    }
    if not is_nested:
        return config | {"_class_name": "AutoencoderKLQwenImage", "input_channels": channels}
    is_for_video = shapes.of("encoder.conv_in")[2:] == (3, 3, 3)
    class_name = "AutoencoderKLWan" if is_for_video else "AutoencoderKLQwenImage21"
    return config | {
        "_class_name": class_name,
        "decoder_base_dim": widths[0],
        "in_channels": channels,
        "out_channels": channels,
    }
