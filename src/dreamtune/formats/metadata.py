"""What viewers show of a file, and what A1111 files it by. People share these, so no path or caption goes in."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from dreamtune.formats.lora.layers import Lora
from dreamtune.models.source import Source
from dreamtune.settings import Resolved

STABILITY = "https://github.com/Stability-AI/generative-models"
# How the header entries begin that say nothing of the machine or the data that a file came from.
SHAREABLE = (
    "modelspec.",
    "ss_network_",
    "ss_base_model_version",
    "ss_v2",
    "ss_output_name",
    "ss_resolution",
    "ss_clip_skip",
)


class BaseNames(NamedTuple):
    """What other programs call a base model."""

    kohya: str
    modelspec: str


def _base_names(family: str, *, v_prediction: bool) -> BaseNames:
    if family == "sd2" and v_prediction:
        return BaseNames("sd_v2_v", "stable-diffusion-v2-768-v")
    names = {
        "sd1": BaseNames("sd_v1", "stable-diffusion-v1"),
        "sd2": BaseNames("sd_v2", "stable-diffusion-v2-512"),
        "sdxl": BaseNames("sdxl_base_v1-0", "stable-diffusion-xl-v1-base"),
    }
    return names.get(family, BaseNames(family, family))


def model_metadata(source: Source, title: str, size: tuple[int, int] | None = None) -> dict[str, str]:
    width, height = size or source.size(None)
    return {
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.architecture": _base_names(source.family.name, v_prediction=source.v_prediction).modelspec,
        "modelspec.implementation": STABILITY,
        "modelspec.title": title,
        "modelspec.resolution": f"{width}x{height}",
        "modelspec.prediction_type": "v" if source.v_prediction else "epsilon",
        "modelspec.date": datetime.now(UTC).date().isoformat(),
    }


def embedding_metadata(source: Source, title: str) -> dict[str, str]:
    metadata = model_metadata(source, title)
    metadata["modelspec.architecture"] += "/textual-inversion"
    return metadata


def lora_metadata(source: Source, settings: Resolved, step: int, images: int) -> dict[str, str]:
    size = source.size(settings.resolution, settings.height)
    names = _base_names(source.family.name, v_prediction=source.v_prediction)
    values = {
        "ss_output_name": settings.name,
        "ss_sd_model_name": source.title,
        "ss_base_model_version": names.kohya,
        "ss_v2": source.family.name == "sd2",
        "ss_network_module": "networks.lora" if settings.method == "lora" else "lycoris.kohya",
        "ss_clip_skip": settings.clip_skip,
        "ss_network_dim": settings.rank,
        "ss_network_alpha": settings.alpha,
        "ss_resolution": size,
        "ss_num_train_images": images,
        "ss_learning_rate": settings.lr,
        "ss_text_encoder_lr": settings.text_encoder_lr,
        "ss_optimizer": settings.optimizer,
        "ss_lr_scheduler": settings.schedule,
        "ss_steps": step,
        "ss_max_train_steps": settings.steps,
        "ss_seed": settings.seed,
        "modelspec.architecture": f"{names.modelspec}/lora",
        "modelspec.implementation": STABILITY if source.family.name == "sdxl" else "diffusers",
    }
    return model_metadata(source, settings.name, size) | {key: str(value) for key, value in values.items()}


def converted_metadata(header: Mapping[str, str], family: str) -> dict[str, str]:
    """The header of a LoRA that is converted from a file with this header."""
    metadata = {"ss_base_model_version": _base_names(family, v_prediction=False).kohya, "ss_v2": str(family == "sd2")}
    # A hash is of the bytes that were there.
    return metadata | {key: text for key, text in header.items() if key.startswith(SHAREABLE) and "hash" not in key}


def guess_family(lora: Lora, header: Mapping[str, str]) -> str:
    """The family that a LoRA was made for: by its header, by layers that only SDXL has, or by the width of the text."""
    if "xl" in header.get("ss_base_model_version", ""):
        return "sdxl"
    if any(part == "text_encoder_2" or "transformer_blocks.1." in path for part, path in lora):
        return "sdxl"
    text_widths = {layer.shape[1] for (_, path), layer in lora.items() if re.search(r"attn2\.to_k|q_proj", path)}
    if 2048 in text_widths:
        return "sdxl"
    return "sd2" if 1024 in text_widths else "sd1"
