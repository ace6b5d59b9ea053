"""The flow families at full size: their networks' configurations, and pipeline folders with random weights.

To add a model, give `KINDS` its family and whatever in its configurations differs from the classes' defaults.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dreamtune.models.sources.loading import skeleton
from dreamtune.models.table import FAMILIES
from dreamtune.tensors.named import save_tensors

Config = dict[str, Any]

SHARD_BYTES = 10**9  # no more than this is in RAM at once
RANDOM_VALUES = 1_000_003  # a larger tensor repeats them, which is far quicker. A prime keeps its rows different.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Kind(NamedTuple):
    family: str
    configs: dict[str, Config]  # by part


def _qwen3(width: int, layers: int, heads: int, feed_forward: int, *, tied: bool) -> Config:
    return {
        "vocab_size": 151_936,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": feed_forward,
        "tie_word_embeddings": tied,
    }


def _klein(double_blocks: int, single_blocks: int, heads: int, encoder: Config) -> Kind:
    transformer = {
        "num_layers": double_blocks,
        "num_single_layers": single_blocks,
        "num_attention_heads": heads,
        "joint_attention_dim": 3 * encoder["hidden_size"],
        "guidance_embeds": False,
    }
    return Kind("klein", {"transformer": transformer, "text_encoder": encoder})


def _clip(width: int, layers: int) -> Config:
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": width // 64}


def _with_vision(text: Config, vision: Config, mrope: Config) -> Config:
    vision = vision | {"out_hidden_size": text["hidden_size"]}
    text = text | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, **mrope}}
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id")
    token_ids = {name: 256 + number for number, name in enumerate(names, SPECIAL_TOKENS.index("<|vision_start|>"))}
    return {"text_config": text, "vision_config": vision, **token_ids}


QWEN3_06B = _qwen3(1024, 28, 16, 3072, tied=True)
QWEN3_4B = _qwen3(2560, 36, 32, 9728, tied=True)
QWEN3_8B = _qwen3(4096, 36, 32, 12288, tied=False)
QWEN3_MROPE = {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
QWEN3_VL_4B = _with_vision(QWEN3_4B, {"hidden_size": 1024, "depth": 24, "intermediate_size": 4096}, QWEN3_MROPE)
QWEN3_VL_8B = _with_vision(QWEN3_8B, {}, QWEN3_MROPE)
QWEN25_VL_7B = _with_vision(
    _qwen3(3584, 28, 28, 18944, tied=False) | {"vocab_size": 152_064, "num_key_value_heads": 4},
    {"hidden_size": 1280, "depth": 32},
    {"mrope_section": [16, 24, 24]},
)
T5_XXL = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"}
FLUX1_VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
SD35_MEDIUM = {
    "num_layers": 24,
    "num_attention_heads": 24,
    "caption_projection_dim": 1536,
    "pos_embed_max_size": 384,
    "dual_attention_layers": list(range(13)),
    "qk_norm": "rms_norm",
}
ANIMA = {"num_attention_heads": 16, "rope_scale": [1, 4, 4], "extra_pos_embed_type": None}

KINDS = {
    "klein-4b": _klein(5, 20, 24, QWEN3_4B),
    "klein-9b": _klein(8, 24, 32, QWEN3_8B),
    "z-image": Kind("z_image", {"text_encoder": QWEN3_4B, "vae": FLUX1_VAE}),
    "flux1": Kind(
        "flux1",
        {
            "transformer": {"guidance_embeds": True},
            "text_encoder": _clip(768, 12),
            "text_encoder_2": T5_XXL,
            "vae": FLUX1_VAE,
        },
    ),
    "sd35": Kind(
        "sd35",
        {
            "transformer": SD35_MEDIUM,
            "text_encoder": _clip(768, 12),
            "text_encoder_2": _clip(1280, 32),
            "text_encoder_3": T5_XXL,
            "vae": FLUX1_VAE,
        },
    ),
    "qwen-image": Kind("qwen_image", {"text_encoder": QWEN25_VL_7B}),
    "qwen-image-edit": Kind("qwen_image_edit", {"transformer": {"zero_cond_t": True}, "text_encoder": QWEN25_VL_7B}),
    "krea2": Kind("krea2", {"text_encoder": QWEN3_VL_4B}),
    "anima": Kind("anima", {"transformer": ANIMA, "text_encoder": QWEN3_06B}),
    "qwen-image-2.1": Kind("qwen_image_21", {"text_encoder": QWEN3_VL_8B}),
    "flux3-klein": Kind("flux3", {"text_encoder": QWEN3_VL_4B}),
}


def write_standin(kind: str, folder: Path, *, weights: bool = True) -> None:
    """Writes a pipeline folder in bf16, or with empty files for its weights. Its tokenizers count single bytes."""
    write_pipeline(KINDS[kind], folder, weights=weights)


def write_pipeline(kind: Kind, folder: Path, *, weights: bool = True, words: Sequence[str] = ()) -> None:
    """Writes the folder of any configurations. Each of `words` is one token."""
    from diffusers import FlowMatchEulerDiscreteScheduler

    family = FAMILIES[kind.family]
    index: dict[str, Any] = {"_class_name": family.pipeline_class}
    generator = torch.Generator().manual_seed(0)
    for part, network_class in family.networks.items():
        with torch.device("cpu" if weights else "meta"):
            network = skeleton(network_class, kind.configs.get(part, {}))
        if hasattr(network, "save_config"):  # diffusers'
            network.save_config(folder / part)
            stem = folder / part / "diffusion_pytorch_model"
        else:
            network.config.save_pretrained(folder / part)
            stem = folder / part / "model"
        if weights:
            _write_weights(network, stem, generator)
        else:
            save_tensors({}, stem.with_suffix(".safetensors"))
        index[part] = network_class.split(":")
    for part in family.tokenizers:
        tokenizer = _byte_tokenizer()
        tokenizer.add_tokens(list(words))
        tokenizer.save_pretrained(folder / part)
        index[part] = ["transformers", "Qwen2Tokenizer"]
    if family.text_sees_references:
        _image_processor(folder).save_pretrained(folder / "processor")
    FlowMatchEulerDiscreteScheduler(shift=3, use_dynamic_shifting=True).save_pretrained(folder / "scheduler")
    index["scheduler"] = ["diffusers", "FlowMatchEulerDiscreteScheduler"]
    (folder / "model_index.json").write_text(json.dumps(index))


def _image_processor(folder: Path) -> Any:
    """Returns the one that suits the vision tower of the folder's text encoder."""
    from transformers import AutoConfig, Qwen2VLImageProcessorPil

    patch_size = AutoConfig.from_pretrained(folder / "text_encoder").vision_config.patch_size
    return Qwen2VLImageProcessorPil(patch_size=patch_size, size={"shortest_edge": 32**2, "longest_edge": 4096**2})


def _byte_tokenizer() -> Any:
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    vocabulary = {token: number for number, token in enumerate([*sorted(ByteLevel.alphabet()), *SPECIAL_TOKENS])}
    return Qwen2Tokenizer(vocabulary, [], extra_special_tokens=SPECIAL_TOKENS[1:], chat_template=CHAT_TEMPLATE)


def _write_weights(network: Any, stem: Path, generator: torch.Generator) -> None:
    shards = _shards(network)
    file_of = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem.name}-{number:05d}-of-{len(shards):05d}.safetensors"
        tensors = {name: _values(name, tensor, generator) for name, tensor in shard.items()}
        save_tensors(tensors, stem.with_name(file))
        file_of |= dict.fromkeys(shard, file)
    stem.with_suffix(".safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))


def _shards(network: Any) -> list[dict[str, Tensor]]:
    """Returns the network's tensors, cut into shards. Tied weights come once."""
    shards: list[dict[str, Tensor]] = [{}]
    seen = set()
    for name, tensor in network.state_dict(keep_vars=True).items():
        if id(tensor) in seen:
            continue
        seen.add(id(tensor))
        shard_bytes = sum(2 * each.numel() for each in (*shards[-1].values(), tensor))
        if shards[-1] and shard_bytes > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor
    return shards


def _values(name: str, tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Returns values that keep activations near 1. What the skeleton holds already, such as a norm's ones, stays."""
    if not tensor.is_meta:
        return tensor.detach().bfloat16() if tensor.is_floating_point() else tensor
    if tensor.ndim == 1:
        return torch.full(tensor.shape, 0 if name.endswith("bias") else 1, dtype=torch.bfloat16)
    bound = 1 / math.sqrt(math.prod(tensor.shape[1:]))
    count = tensor.numel()
    values = torch.empty(min(count, RANDOM_VALUES), dtype=torch.bfloat16).uniform_(-bound, bound, generator=generator)
    return values.repeat(math.ceil(count / len(values)))[:count].view(tensor.shape)
