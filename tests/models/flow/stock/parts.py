"""Tiny random parts that several families share."""

import torch
from diffusers import AutoencoderKL, AutoencoderKLFlux2, AutoencoderKLQwenImage
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    Qwen2_5_VLConfig,
    Qwen2_5_VLForConditionalGeneration,
    Qwen2Tokenizer,
    Qwen2VLImageProcessorPil,
    Qwen3Config,
    Qwen3ForCausalLM,
    Qwen3VLConfig,
    Qwen3VLModel,
    Qwen3VLProcessor,
)

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
VOCABULARY = 256 + len(SPECIAL_TOKENS)
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}{% endif %}"
)
KL_VAE = {"block_out_channels": [8] * 4, "norm_num_groups": 2, "layers_per_block": 1}
KL_VAE |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
LANGUAGE_MODEL = {"vocab_size": VOCABULARY, "hidden_size": 8, "intermediate_size": 16, "head_dim": 8}
LANGUAGE_MODEL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
VISION_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 8}
VISION_TOWER |= {"initializer_range": 0.2}
VISION_TOKEN_IDS = {"vision_start_token_id": 259, "image_token_id": 260, "vision_end_token_id": 261}


def qwen_tokenizer(**options):
    """Every byte is a token."""
    vocabulary = {token: number for number, token in enumerate([*sorted(ByteLevel.alphabet()), *SPECIAL_TOKENS])}
    return Qwen2Tokenizer(
        vocabulary, [], extra_special_tokens=SPECIAL_TOKENS[1:], chat_template=CHAT_TEMPLATE, **options
    )


def qwen3(layers):
    return Qwen3ForCausalLM(Qwen3Config(**LANGUAGE_MODEL, num_hidden_layers=layers, tie_word_embeddings=True))


def qwen3_vl(layers, kind=Qwen3VLModel):
    """`kind` may also be Qwen3VLForConditionalGeneration."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = LANGUAGE_MODEL | {"num_hidden_layers": layers, "rope_parameters": rope}
    vision = VISION_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    return kind(Qwen3VLConfig(text_config=text, vision_config=vision, **VISION_TOKEN_IDS))


class _StillsProcessor(Qwen3VLProcessor):
    """Does without the processor of videos, which needs torchvision."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]

    def __init__(self, image_processor, tokenizer):
        super().__init__(image_processor, tokenizer, chat_template=tokenizer.chat_template)


def qwen3_vl_processor():
    images = Qwen2VLImageProcessorPil(patch_size=16, size={"shortest_edge": 32**2, "longest_edge": 4096**2})
    tokenizer = qwen_tokenizer()
    content = "(message.content if message.content is string else message.content[0].text)"
    tokenizer.chat_template = CHAT_TEMPLATE.replace("message.content", content)
    return _StillsProcessor(images, tokenizer)


def qwen25_vl():
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = LANGUAGE_MODEL | {"num_hidden_layers": 2, "num_attention_heads": 1, "rope_parameters": rope}
    text |= {"bos_token_id": None, "eos_token_id": None}
    vision = VISION_TOWER | {"fullatt_block_indexes": [1]}
    config = Qwen2_5_VLConfig(text_config=text, vision_config=vision, **VISION_TOKEN_IDS)
    return Qwen2_5_VLForConditionalGeneration(config)


def unmasked(encoded):
    """The conditioning of one prompt, without the positions that its mask hides."""
    return {"text": encoded["text"][:, encoded["text_mask"][0]]}


def qwen_vae(channels=4):
    statistics = {"latents_mean": torch.randn(channels).tolist(), "latents_std": (torch.rand(channels) + 2).tolist()}
    return AutoencoderKLQwenImage(base_dim=4, z_dim=channels, num_res_blocks=1, **statistics)


def qwen_latents(vae, pixels):
    """The normalised mean of the posterior of `qwen_vae`, without its axis of frames."""
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1) for name in ("latents_mean", "latents_std"))
    return (vae.encode(pixels[:, :, None]).latent_dist.mode()[:, :, 0] - mean) / std


def shifted_vae():
    """As FLUX.1, Z-Image and SD 3 have it."""
    without_convolutions = {"use_quant_conv": False, "use_post_quant_conv": False}
    return AutoencoderKL(**KL_VAE, **without_convolutions, latent_channels=3, scaling_factor=0.4, shift_factor=0.7)


def shifted_latents(vae, pixels):
    return (vae.encode(pixels).latent_dist.mode() - vae.config.shift_factor) * vae.config.scaling_factor


def flux2_vae():
    vae = AutoencoderKLFlux2(**KL_VAE, latent_channels=2)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.2, 3)
    return vae


@torch.no_grad()
def unsettled(network):
    """Moves the weights that start as constants, such as norms and gates, so that each of them matters."""
    for weight in network.parameters():
        if (weight == weight.flatten()[0]).all():
            weight.add_(0.2 * torch.randn_like(weight))
    return network
