"""kohya's LoRA files, the one layout that ComfyUI, A1111 and diffusers all load."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.families.source import Source
from dreamtune.files import replacing
from dreamtune.runtime.tensors import save_tensors
from dreamtune.settings import Resolved


@dataclass(frozen=True)
class LoraLayer:
    """Adds alpha / rank x up(down(x)) to a layer's output."""

    down: Tensor
    up: Tensor
    alpha: float


def layer_name(source: Source, part: str, path: str) -> str:
    """The file's name for the layer at a module path."""
    if part == "unet":
        name = "unet." + (_original_path(path) if source.family == "sdxl" else path)
    else:
        number = source.text_encoders.index(part) + 1 if source.family == "sdxl" else ""
        name = f"te{number}.text_model." + path.removeprefix("text_model.")
    return "lora_" + name.replace(".", "_")


def _original_path(path: str) -> str:
    """SDXL's files count blocks as Stability's own code does."""
    if match := re.match(r"(down|up)_blocks\.(\d+)\.attentions\.(\d+)(.*)", path):
        side, number = match[1], 3 * int(match[2]) + int(match[3])
        return f"input_blocks.{number + 1}.1{match[4]}" if side == "down" else f"output_blocks.{number}.1{match[4]}"
    return path.replace("mid_block.attentions.0", "middle_block.1")


def write_lora(path: Path, layers: Mapping[str, LoraLayer], metadata: Mapping[str, str]) -> None:
    tensors = {}
    for name, layer in layers.items():
        tensors[f"{name}.lora_down.weight"] = layer.down
        tensors[f"{name}.lora_up.weight"] = layer.up
        tensors[f"{name}.alpha"] = torch.tensor(layer.alpha, dtype=torch.float32)
    with replacing(path) as draft:
        save_tensors(tensors, draft, metadata)


def read_lora(path: Path) -> dict[str, LoraLayer]:
    try:
        tensors = load_file(path)
        return {
            name: LoraLayer(
                tensors[f"{name}.lora_down.weight"], tensors[f"{name}.lora_up.weight"], tensors[f"{name}.alpha"].item()
            )
            for name in sorted({key.partition(".")[0] for key in tensors})
        }
    except (SafetensorError, KeyError) as error:
        raise DreamtuneError(f"{path} is damaged, or is not a LoRA in kohya's layout: {error}") from error


def lora_metadata(source: Source, settings: Resolved, step: int) -> dict[str, str]:
    """What viewers show, and what A1111 files a LoRA by. People share these files, so no path or caption goes in."""
    v_prediction = source.noise_schedule["prediction_type"] == "v_prediction"
    version, architecture = {
        "sd1": ("sd_v1", "v1"),
        "sd2": ("sd_v2_v", "v2-768-v") if v_prediction else ("sd_v2", "v2-512"),
        "sdxl": ("sdxl_base_v1-0", "xl-v1-base"),
    }[source.family]
    values = {
        "ss_output_name": settings.name,
        "ss_base_model_version": version,
        "ss_v2": source.family == "sd2",
        "ss_network_module": "networks.lora",
        "ss_network_dim": settings.rank,
        "ss_network_alpha": settings.alpha,
        "ss_resolution": (settings.resolution, settings.resolution),
        "ss_learning_rate": settings.lr,
        "ss_steps": step,
        "ss_seed": settings.seed,
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.architecture": f"stable-diffusion-{architecture}/lora",
        "modelspec.implementation": "https://github.com/Stability-AI/generative-models"
        if source.family == "sdxl"
        else "diffusers",
        "modelspec.title": settings.name,
        "modelspec.resolution": f"{settings.resolution}x{settings.resolution}",
        "modelspec.prediction_type": "v" if v_prediction else "epsilon",
    }
    return {key: str(value) for key, value in values.items()}
