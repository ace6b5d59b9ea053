"""The configurations of the published models. Whatever is not listed is the library's default."""

from typing import Any

from dreamtune.models.sd.rows import SDXL
from dreamtune.models.table import FAMILIES, MINIATURE_FOLDER

Config = dict[str, Any]

TOKENIZER = MINIATURE_FOLDER / "tokenizer"  # CLIP's, which all of them share

SCHEDULER: Config = {
    "num_train_timesteps": 1000,
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "steps_offset": 1,
    "clip_sample": False,
    "set_alpha_to_one": False,
}
VAE: Config = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
    "scaling_factor": 0.18215,
    "sample_size": 512,
}


def _clip(width: int, layers: int, activation: str, projection: int) -> Config:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 64,
        "hidden_act": activation,
        "projection_dim": projection,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }


def _tokenizer(padding: str) -> Config:
    return {"tokenizer_class": "CLIPTokenizer", "model_max_length": 77, "pad_token": padding}


CLIP_L = _clip(768, 12, "quick_gelu", 768)
CONFIGS: dict[str, dict[str, Config]] = {
    "sd1": {
        "unet": {
            "sample_size": 64,
            "block_out_channels": [320, 640, 1280, 1280],
            "attention_head_dim": 8,  # diffusers' name for the number of heads
            "cross_attention_dim": 768,
        },
        "vae": VAE,
        "text_encoder": CLIP_L,
        "tokenizer": _tokenizer("<|endoftext|>"),
    },
    "sd2": {
        "unet": {
            "sample_size": 64,
            "block_out_channels": [320, 640, 1280, 1280],
            "attention_head_dim": [5, 10, 20, 20],
            "cross_attention_dim": 1024,
            "use_linear_projection": True,
        },
        "vae": VAE | {"sample_size": 768},
        "text_encoder": _clip(1024, 23, "gelu", 512),
        "tokenizer": _tokenizer("!"),
    },
    "sdxl": {
        "unet": {
            "sample_size": 128,
            "block_out_channels": [320, 640, 1280],
            "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
            "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
            "transformer_layers_per_block": [1, 2, 10],
            "attention_head_dim": [5, 10, 20],
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
        },
        "vae": VAE | {"scaling_factor": 0.13025, "sample_size": 1024},
        "text_encoder": CLIP_L,
        "text_encoder_2": _clip(1280, 32, "gelu", 1280),
        "tokenizer": _tokenizer("<|endoftext|>"),
        "tokenizer_2": _tokenizer("!"),
    },
}
V_PREDICTION_UNET: Config = {"sample_size": 96, "upcast_attention": True}  # where SD 2 at 768 px differs


def pipeline_index(family_name: str) -> Config:
    """Returns the model_index.json of the family's published models, without a safety checker."""
    family = FAMILIES[family_name]
    index: Config = {"scheduler": ["diffusers", "DDIMScheduler"]}
    for part, network_class in family.networks.items():
        index[part] = network_class.split(":")
    for part in family.tokenizers:
        index[part] = ["transformers", "CLIPTokenizer"]
    if family == SDXL:
        return index | {"_class_name": family.pipeline_class, "force_zeros_for_empty_prompt": True}
    unchecked = {"safety_checker": [None, None], "feature_extractor": [None, None], "requires_safety_checker": False}
    return index | unchecked | {"_class_name": family.pipeline_class}
