"""What viewers show of a file, and what A1111 files it by. People share these, so no path or caption goes in."""

from datetime import UTC, datetime

from dreamtune.models.source import Source
from dreamtune.settings import Resolved

STABILITY = "https://github.com/Stability-AI/generative-models"


def _names(family: str, v_prediction: bool) -> tuple[str, str]:
    return {
        "sd1": ("sd_v1", "stable-diffusion-v1"),
        "sd2": ("sd_v2_v", "stable-diffusion-v2-768-v") if v_prediction else ("sd_v2", "stable-diffusion-v2-512"),
        "sdxl": ("sdxl_base_v1-0", "stable-diffusion-xl-v1-base"),
    }[family]


def model_metadata(source: Source, title: str, size: tuple[int, int] | None = None) -> dict[str, str]:
    width, height = size or source.size(None)
    return {
        "modelspec.sai_model_spec": "1.0.1",
        "modelspec.architecture": _names(source.family.name, source.v_prediction)[1],
        "modelspec.implementation": STABILITY,
        "modelspec.title": title,
        "modelspec.resolution": f"{width}x{height}",
        "modelspec.prediction_type": "v" if source.v_prediction else "epsilon",
        "modelspec.date": datetime.now(UTC).date().isoformat(),
    }


def family_metadata(family: str) -> dict[str, str]:
    """For a LoRA of which nothing else is known."""
    return {"ss_base_model_version": _names(family, False)[0], "ss_v2": str(family == "sd2")}


def lora_metadata(source: Source, settings: Resolved, step: int, images: int) -> dict[str, str]:
    size = source.size(settings.resolution, settings.height)
    version, architecture = _names(source.family.name, source.v_prediction)
    values = {
        "ss_output_name": settings.name,
        "ss_sd_model_name": source.title,
        "ss_base_model_version": version,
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
        "modelspec.architecture": f"{architecture}/lora",
        "modelspec.implementation": STABILITY if source.family.name == "sdxl" else "diffusers",
    }
    return model_metadata(source, settings.name, size) | {key: str(value) for key, value in values.items()}
