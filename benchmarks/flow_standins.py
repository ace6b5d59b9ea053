"""The flow families at full size: their networks' configurations, and pipeline folders with random weights.

To add a model, give `KINDS` its family and whatever in its configurations differs from the classes' defaults.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dreamtune.models.sources.loading import skeleton
from dreamtune.models.table import FAMILIES
from dreamtune.tensors.named import save_tensors

Config = dict[str, Any]

SHARD_BYTES = 10**9  # no more than this is in RAM at once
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


QWEN3_4B = _qwen3(2560, 36, 32, 9728, tied=True)
QWEN3_8B = _qwen3(4096, 36, 32, 12288, tied=False)
KINDS = {
    "klein-4b": _klein(5, 20, 24, QWEN3_4B),
    "klein-9b": _klein(8, 24, 32, QWEN3_8B),
}


def skeletons(kind: str) -> Iterator[tuple[str, Any]]:
    """Yields each network without its weights, after its part's name."""
    family, configs = KINDS[kind]
    for part, network_class in FAMILIES[family].networks.items():
        yield part, skeleton(network_class, configs.get(part, {}))


def write_standin(kind: str, folder: Path) -> None:
    """Writes a pipeline folder in bf16. Its tokenizers take each byte for a token."""
    from diffusers import FlowMatchEulerDiscreteScheduler

    family = FAMILIES[KINDS[kind].family]
    index: dict[str, Any] = {"_class_name": family.pipeline_class}
    generator = torch.Generator().manual_seed(0)
    for part, network in skeletons(kind):
        write_config(network, folder / part)
        _write_weights(network, folder / part, generator)
        index[part] = family.networks[part].split(":")
    for part in family.tokenizers:
        byte_tokenizer().save_pretrained(folder / part)
        index[part] = ["transformers", "Qwen2Tokenizer"]
    FlowMatchEulerDiscreteScheduler(shift=3, use_dynamic_shifting=True).save_pretrained(folder / "scheduler")
    index["scheduler"] = ["diffusers", "FlowMatchEulerDiscreteScheduler"]
    (folder / "model_index.json").write_text(json.dumps(index))


def byte_tokenizer() -> Any:
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer

    vocabulary = {token: number for number, token in enumerate([*sorted(ByteLevel.alphabet()), *SPECIAL_TOKENS])}
    return Qwen2Tokenizer(vocabulary, [], extra_special_tokens=SPECIAL_TOKENS[1:], chat_template=CHAT_TEMPLATE)


def write_config(network: Any, folder: Path) -> None:
    if hasattr(network, "save_config"):  # diffusers'
        network.save_config(folder)
    else:
        network.config.save_pretrained(folder)


def _write_weights(network: Any, folder: Path, generator: torch.Generator) -> None:
    stem = "model" if folder.name.startswith("text") else "diffusion_pytorch_model"
    shards = _shards(network)
    file_of = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
        tensors = {name: _values(name, tensor, generator) for name, tensor in shard.items()}
        save_tensors(tensors, folder / file, {"format": "pt"})
        file_of |= dict.fromkeys(shard, file)
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))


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
    values = torch.empty(tensor.shape, dtype=torch.bfloat16)
    if tensor.ndim == 1:
        return values.fill_(0 if name.endswith("bias") else 1)
    bound = 1 / math.sqrt(math.prod(tensor.shape[1:]))
    return values.uniform_(-bound, bound, generator=generator)
