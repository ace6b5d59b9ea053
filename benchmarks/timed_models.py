"""The flow models whose steps are timed: a true transformer, with a share of its blocks or all, and little else.

Text and images are encoded before the first step, so the encoders keep only the widths of their outputs.
"""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks import flow_standins
from benchmarks.flow_standins import Config, Kind
from dreamtune.models.flow import qwen_image, qwen_image_21, qwen_image_edit
from dreamtune.models.table import FAMILIES

Depth = Literal["full", "shallow", "tiny"]  # a tiny transformer is shallow and narrow

CAPTION_TOKENS = 56  # a chat's template makes them 61 to 64
CAPTION = " ".join(["dog"] * CAPTION_TOKENS)
VOCABULARY = 512


class Cut(NamedTuple):
    """How a transformer is cut, for a step of a few seconds on two cores."""

    share: str  # of its blocks
    shallow: Config
    narrow: Config = {"num_attention_heads": 1}  # noqa: RUF012 - it is only read


CUTS = {
    "klein-4b": Cut("1 of 5 double and 2 of 20 single blocks", {"num_layers": 1, "num_single_layers": 2}),
    "z-image": Cut(
        "3 of 30 blocks and 0 of 4 refiners",
        {"n_layers": 3, "n_refiner_layers": 0},
        {"dim": 384, "n_heads": 3, "n_kv_heads": 3},
    ),
    "qwen-image": Cut("4 of 60 blocks", {"num_layers": 4}),
    "qwen-image-edit": Cut("2 of 60 blocks", {"num_layers": 2}),
    "flux1": Cut("1 of 19 double and 2 of 38 single blocks", {"num_layers": 1, "num_single_layers": 2}),
    "krea2": Cut(
        "1 of 28 blocks and 0 of 4 text blocks",
        {"num_layers": 1, "num_layerwise_text_blocks": 0, "num_refiner_text_blocks": 0},
        {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 256},
    ),
    "sd35": Cut(
        "4 of 13 blocks with two attentions and 4 of 11 with one",
        {"num_layers": 8, "dual_attention_layers": [0, 1, 2, 3], "pos_embed_max_size": 96},
        {"num_attention_heads": 2, "caption_projection_dim": 128},
    ),
    "anima": Cut("8 of 28 blocks", {"num_layers": 8}),
    "qwen-image-2.1": Cut("3 of 32 blocks", {"num_layers": 3}),
    "flux3-klein": Cut("1 of 5 early and 4 of 28 single blocks", {"num_layers": 1, "num_single_layers": 4}),
}

SMALL_VAE = {"block_out_channels": [8] * 4, "layers_per_block": 1, "norm_num_groups": 2}
SMALL_CLIP = {"num_hidden_layers": 1, "intermediate_size": 16, "vocab_size": VOCABULARY}
SMALL_PARTS: dict[str, Config] = {  # by class, for all but the language models
    "AutoencoderKL": SMALL_VAE | {"mid_block_add_attention": False},
    "AutoencoderKLFlux2": SMALL_VAE | {"mid_block_add_attention": False},
    "AutoencoderKLQwenImage": {"base_dim": 8, "num_res_blocks": 1},
    "AutoencoderKLQwenImage21": {"base_dim": 8, "decoder_base_dim": 8, "num_res_blocks": 1},
    "AnimaTextConditioner": {"num_layers": 1, "target_vocab_size": VOCABULARY},
    "CLIPTextModel": SMALL_CLIP,
    "CLIPTextModelWithProjection": SMALL_CLIP,
    "T5EncoderModel": {"num_layers": 1, "num_heads": 1, "d_ff": 16, "vocab_size": VOCABULARY},
}


def build(kind: str, folder: Path, depth: Depth) -> Path:
    """Writes a pipeline folder, unless it is already there."""
    if not (folder / "model_index.json").exists():
        flow_standins.write_pipeline(_configs(kind, depth), folder, words=_template_words())
    return folder


def _configs(kind: str, depth: Depth) -> Kind:
    name, full_size = flow_standins.KINDS[kind]
    family = FAMILIES[name]
    configs = {part: dict(full_size.get(part, {})) for part in family.networks}
    if depth != "full":
        configs["transformer"] |= CUTS[kind].shallow
    if depth == "tiny":
        configs["transformer"] |= CUTS[kind].narrow
    for part, config in configs.items():
        if family.class_name(part) in SMALL_PARTS:
            config |= SMALL_PARTS[family.class_name(part)]
        elif part != "transformer":
            configs[part] = _small_language_model(config, family.class_name(part))
    return Kind(name, configs)


def _small_language_model(config: Config, class_name: str) -> Config:
    """Returns a Qwen of the same width. Qwen3 keeps its layers, as several are read, but they are nearly empty."""
    text = config.get("text_config", config) | {"vocab_size": VOCABULARY, "intermediate_size": 16}
    vision: Config = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 16}
    if class_name.startswith("Qwen3"):
        text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
        vision["deepstack_visual_indexes"] = []
        if "rope_parameters" in text:
            text["rope_parameters"] = text["rope_parameters"] | {"mrope_section": [4, 2, 2]}
    else:  # its heads always fill its width
        text["num_hidden_layers"] = 1
    if "text_config" not in config:
        return text
    return config | {"text_config": text, "vision_config": config["vision_config"] | vision}


def _template_words() -> list[str]:
    """Returns the words that must be one token each, so that texts are as long as with the published tokenizers."""
    texts = (qwen_image.OPENING, qwen_image.CLOSING, qwen_image_edit.OPENING, qwen_image_21.SYSTEM_TURN, CAPTION)
    plain = re.sub(r"<\|\w+\|>", "\n", "\n".join([*texts, "Picture"]))
    return sorted(set(re.findall(r" ?[A-Za-z]+|'s| \(|\),", plain)))
