"""The text encoders in a file: their tensors under transformers' names, and the configs that their shapes show."""

import re
from typing import Any

from dreamtune.models.flow.files.deferred import Deferrals, deferred_tensors
from dreamtune.models.flow.files.part import ConvertedPart, Shapes, reading_as, renamed
from dreamtune.models.flow.files.published import CONSTANTS, Config
from dreamtune.tensors.weight_files import WeightFile

IN_A_CHECKPOINT = r"(text_encoders|cond_stage_model)\.\w+\.transformer\."
LEVELS = {r"^((text_|language_)?model\.)+": "", r"^encoder\.embed_tokens\.": "shared."}  # in which files differ
# From llama.cpp's names, which GGUF files have.
GGUF_T5_NAMES = {
    r"^token_embd\.": "shared.",
    r"^enc\.output_norm\.": "encoder.final_layer_norm.",
    r"^enc\.blk\.": "encoder.block.",
    r"\.attn_([qkvo])\.": r".layer.0.SelfAttention.\1.",
    r"\.attn_rel_b\.": ".layer.0.SelfAttention.relative_attention_bias.",
    r"\.attn_norm\.": ".layer.0.layer_norm.",
    r"\.ffn_gate\.": ".layer.1.DenseReluDense.wi_0.",
    r"\.ffn_up\.": ".layer.1.DenseReluDense.wi_1.",
    r"\.ffn_down\.": ".layer.1.DenseReluDense.wo.",
    r"\.ffn_norm\.": ".layer.1.layer_norm.",
}
GGUF_QWEN_NAMES = {
    r"^token_embd\.": "embed_tokens.",
    r"^output_norm\.": "norm.",
    r"^output\.": "lm_head.",
    r"^blk\.": "layers.",
    r"\.attn_([qkv])\.": r".self_attn.\1_proj.",
    r"\.attn_([qk])_norm\.": r".self_attn.\1_norm.",
    r"\.attn_output\.": ".self_attn.o_proj.",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_(gate|up|down)\.": r".mlp.\1_proj.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
}
# llama.cpp keeps a vision tower in a second file, so only the stated architecture tells Qwen3-VL from Qwen3.
GGUF_TYPES = {"qwen3": "qwen3", "qwen3vl": "qwen3_vl", "qwen2vl": "qwen2_5_vl"}


def encoders_in(file: WeightFile) -> list[ConvertedPart]:
    """Returns the text encoders that the file holds. Of one that no family uses, the config has only "model_type"."""
    matches = (re.match(IN_A_CHECKPOINT, name) for name in file.shapes)
    prefixes = sorted({match[0] for match in matches if match}) or [""]
    encoders = []
    for prefix in prefixes:
        tensors = _under_plain_names(deferred_tensors(file, prefix))
        shapes = Shapes(tensors)
        with reading_as(file, "a text encoder"):
            if model_type := _model_type(shapes, file):
                config = _config(model_type, shapes) | {"model_type": model_type}
                encoders.append(ConvertedPart("text_encoder", file, prefix, config, converted=tensors))
    return encoders


def _under_plain_names(tensors: Deferrals) -> Deferrals:
    if "enc.blk.0.attn_q.weight" in tensors:
        return renamed(tensors, GGUF_T5_NAMES)
    if "blk.0.attn_q.weight" in tensors:
        return renamed(tensors, GGUF_QWEN_NAMES)
    return renamed(tensors, LEVELS)


def _model_type(shapes: Shapes, file: WeightFile) -> str | None:
    """Returns transformers' name for the kind of encoder."""
    if shapes.has("embeddings.token_embedding"):
        return "clip_text_model"
    if shapes.has("encoder.block.1.layer.0.SelfAttention.relative_attention_bias"):
        return "umt5"
    if shapes.has("encoder.block.0.layer.0.SelfAttention.q"):
        return "t5" if shapes.has("encoder.block.0.layer.1.DenseReluDense.wi_1") else "t5 1.0"
    if not shapes.has("layers.0.self_attn.q_proj"):
        return None
    if architecture := file.metadata.get("general.architecture"):
        return GGUF_TYPES.get(architecture, architecture)
    if shapes.has("layers.0.post_feedforward_layernorm"):
        return "gemma"
    if shapes.has("layers.0.self_attn.q_norm"):
        return "qwen3_vl" if shapes.has("visual.patch_embed.proj") else "qwen3"
    if shapes.has("visual.blocks.0.mlp.gate_proj"):
        return "qwen2_5_vl"
    return "llama, mistral or qwen2"


def _config(model_type: str, shapes: Shapes) -> Config:
    match model_type:
        case "clip_text_model":
            return _clip(shapes)
        case "t5":
            return CONSTANTS["t5"] | _t5(shapes)
        case "qwen3":
            return _language_model(shapes, CONSTANTS["qwen3"])
        case "qwen3_vl" | "qwen2_5_vl":
            constants = CONSTANTS[model_type]
            text = _language_model(shapes, constants["text_config"])
            vision = constants["vision_config"] | _vision_tower(shapes, text["hidden_size"])
            return constants | {
                "text_config": text,
                "vision_config": vision,
                "tie_word_embeddings": text["tie_word_embeddings"],
            }
    return {}


def _clip(shapes: Shapes) -> Config:
    vocabulary, width = shapes.of("embeddings.token_embedding")
    constants = CONSTANTS["clip_g" if width == CONSTANTS["clip_g"]["hidden_size"] else "clip_l"]
    return constants | {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": shapes.outputs("encoder.layers.0.mlp.fc1"),
        "num_hidden_layers": shapes.count("encoder.layers"),
        "max_position_embeddings": shapes.outputs("embeddings.position_embedding"),
        "projection_dim": shapes.outputs("text_projection") if shapes.has("text_projection") else width,
    }


def _t5(shapes: Shapes) -> Config:
    vocabulary, width = shapes.of("shared")
    buckets, heads = shapes.of("encoder.block.0.layer.0.SelfAttention.relative_attention_bias")
    return {
        "vocab_size": vocabulary,
        "d_model": width,
        "d_kv": shapes.outputs("encoder.block.0.layer.0.SelfAttention.q") // heads,
        "d_ff": shapes.outputs("encoder.block.0.layer.1.DenseReluDense.wi_1"),
        "num_layers": shapes.count("encoder.block"),
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
    }


def _language_model(shapes: Shapes, constants: dict[str, Any]) -> Config:
    vocabulary, width = shapes.of("embed_tokens")
    queries = shapes.outputs("layers.0.self_attn.q_proj")
    if shapes.has("layers.0.self_attn.q_norm"):
        head_width = shapes.outputs("layers.0.self_attn.q_norm")
    else:
        head_width = queries // constants["num_attention_heads"]
    return constants | {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": shapes.outputs("layers.0.mlp.up_proj"),
        "num_hidden_layers": shapes.count("layers"),
        "head_dim": head_width,
        "num_attention_heads": queries // head_width,
        "num_key_value_heads": shapes.outputs("layers.0.self_attn.k_proj") // head_width,
        "tie_word_embeddings": not shapes.has("lm_head"),
    }


def _vision_tower(shapes: Shapes, text_width: int) -> Config:
    if not shapes.has("visual.patch_embed.proj"):
        return {"out_hidden_size": text_width}
    width, _, frames, patch_size, _ = shapes.of("visual.patch_embed.proj")
    config: Config = {
        "out_hidden_size": text_width,
        "hidden_size": width,
        "depth": shapes.count("visual.blocks"),
        "patch_size": patch_size,
        "temporal_patch_size": frames,
    }
    if not shapes.has("visual.pos_embed"):  # Qwen2.5-VL's
        return config | {"intermediate_size": shapes.outputs("visual.blocks.0.mlp.up_proj")}
    if config["depth"] == 24:  # the 4B model's
        config["deepstack_visual_indexes"] = [5, 11, 17]
    return config | {
        "intermediate_size": shapes.outputs("visual.blocks.0.mlp.linear_fc1"),
        "num_position_embeddings": shapes.outputs("visual.pos_embed"),
    }
