"""The published models at their full sizes, as headers without numbers: each is recognised, or refused by name."""

from functools import cache
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

from dreamtune import DreamtuneError
from dreamtune.models.flow.files import companions, tokenizers
from dreamtune.models.sources import locate as locating
from dreamtune.models.sources.loading import skeleton
from dreamtune.settings import ModelChoice
from dreamtune.tensors.weight_files import WeightFile
from tests.models.flow import comfy

pytestmark = pytest.mark.slow


def qwen(width, layers, heads, key_heads, inner, theta, **rope):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner, "head_dim": 128}
    rope_parameters = {"rope_type": "default", "rope_theta": theta, **rope}
    heads = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return sizes | heads | {"rope_parameters": rope_parameters, "rms_norm_eps": 1e-6}


def qwen3_vl(width, inner, vision_width, depth, vision_inner, deepstack):
    text = qwen(width, 36, 32, 8, inner, 5e6, mrope_section=[24, 20, 20], mrope_interleaved=True)
    vision = {"hidden_size": vision_width, "depth": depth, "intermediate_size": vision_inner, "out_hidden_size": width}
    return "Qwen3VLForConditionalGeneration", {
        "text_config": text,
        "vision_config": vision | {"deepstack_visual_indexes": deepstack},
    }


def clip(width, layers, heads, activation):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": 4 * width}
    return sizes | {"num_attention_heads": heads, "hidden_act": activation, "projection_dim": width, "eos_token_id": 2}


def klein(double, single, heads, text_width):
    blocks = {"num_layers": double, "num_single_layers": single, "num_attention_heads": heads}
    return "Flux2Transformer2DModel", blocks | {"joint_attention_dim": text_width, "guidance_embeds": False}


def sd3(layers, positions, **more):
    sizes = {"num_layers": layers, "num_attention_heads": layers, "caption_projection_dim": 64 * layers}
    return "SD3Transformer2DModel", sizes | {"pos_embed_max_size": positions, "qk_norm": "rms_norm"} | more


KL = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "sample_size": 1024}
KL |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
SHIFTED = KL | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
QWEN_25_TEXT = qwen(3584, 28, 28, 4, 18944, 1e6, mrope_section=[16, 24, 24]) | {"vocab_size": 152064}
QWEN_25_VISION = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584, "tokens_per_second": 2}
T5 = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
ANIMA = {"num_attention_heads": 16, "rope_scale": [1.0, 4.0, 4.0], "extra_pos_embed_type": None}
# The class of what each file holds, and where its config differs from the class's defaults.
NETWORKS = {
    "klein-4b": klein(5, 20, 24, 7680),
    "klein-9b": klein(8, 24, 32, 12288),
    "flux2-dev": ("Flux2Transformer2DModel", {}),
    "z_image": ("ZImageTransformer2DModel", {"axes_lens": [1536, 512, 512]}),
    "qwen_image": ("QwenImageTransformer2DModel", {}),
    "qwen_image_edit": ("QwenImageTransformer2DModel", {"zero_cond_t": True}),
    "flux1-dev": ("FluxTransformer2DModel", {"guidance_embeds": True}),
    "flux1-schnell": ("FluxTransformer2DModel", {}),
    "flux1-fill": ("FluxTransformer2DModel", {"in_channels": 384, "out_channels": 64}),
    "krea2": ("Krea2Transformer2DModel", {}),
    "sd35-medium": sd3(24, 384, dual_attention_layers=list(range(13))),
    "sd35-large": sd3(38, 192),
    "sd3-medium": sd3(24, 192, qk_norm=None),
    "anima": ("CosmosTransformer3DModel", ANIMA),
    "conditioner": ("AnimaTextConditioner", {}),
    "qwen_image_21": ("QwenImage21Transformer2DModel", {}),
    "flux3": ("Flux3Transformer2DModel", {}),
    "qwen_3_06b_base": ("Qwen3ForCausalLM", qwen(1024, 28, 16, 8, 3072, 1e6)),
    "qwen_3_4b": ("Qwen3ForCausalLM", qwen(2560, 36, 32, 8, 9728, 1e6)),
    "qwen_3_4b_cut": ("Qwen3ForCausalLM", qwen(2560, 27, 32, 8, 9728, 1e6)),
    "qwen_3_8b": ("Qwen3ForCausalLM", qwen(4096, 36, 32, 8, 12288, 1e6)),
    "qwen3vl_4b": qwen3_vl(2560, 9728, 1024, 24, 4096, [5, 11, 17]),
    "qwen3vl_8b": qwen3_vl(4096, 12288, 1152, 27, 4304, [8, 16, 24]),
    "qwen_25_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {"text_config": QWEN_25_TEXT, "vision_config": QWEN_25_VISION},
    ),
    "clip_l": ("CLIPTextModel", clip(768, 12, 12, "quick_gelu")),
    "clip_g": ("CLIPTextModelWithProjection", clip(1280, 32, 20, "gelu")),
    "t5xxl": ("T5EncoderModel", T5),
    "umt5_xxl": ("UMT5EncoderModel", T5),
    "gemma": ("Gemma2ForCausalLM", {}),
    "flux2-vae": ("AutoencoderKLFlux2", {"decoder_block_out_channels": [128, 256, 512, 512]}),
    "ae": ("AutoencoderKL", SHIFTED | {"scaling_factor": 0.3611, "shift_factor": 0.1159}),
    "sd35_vae": ("AutoencoderKL", SHIFTED | {"scaling_factor": 1.5305, "shift_factor": 0.0609}),
    "sdxl_vae": ("AutoencoderKL", KL),
    "qwen_image_vae": ("AutoencoderKLQwenImage", {}),
    "layered_vae": ("AutoencoderKLQwenImage", {"input_channels": 4}),
    "qwen_21_vae": ("AutoencoderKLQwenImage21", {}),
}
# The family of each transformer, its VAE, and its text encoders in the order of the pipeline's.
MODELS = {
    "klein-4b": ("klein", "flux2-vae", "qwen_3_4b"),
    "klein-9b": ("klein", "flux2-vae", "qwen_3_8b"),
    "z_image": ("z_image", "ae", "qwen_3_4b"),
    "qwen_image": ("qwen_image", "qwen_image_vae", "qwen_25_vl"),
    "qwen_image_edit": ("qwen_image_edit", "qwen_image_vae", "qwen_25_vl"),
    "flux1-dev": ("flux1", "ae", "clip_l", "t5xxl"),
    "flux1-schnell": ("flux1", "ae", "clip_l", "t5xxl"),
    "krea2": ("krea2", "qwen_image_vae", "qwen3vl_4b"),
    "sd35-medium": ("sd35", "sd35_vae", "clip_l", "clip_g", "t5xxl"),
    "sd35-large": ("sd35", "sd35_vae", "clip_l", "clip_g", "t5xxl"),
    "sd3-medium": ("sd35", "sd35_vae", "clip_l", "clip_g", "t5xxl"),
    "anima": ("anima", "qwen_image_vae", "qwen_3_06b_base"),
    "qwen_image_21": ("qwen_image_21", "qwen_21_vae", "qwen3vl_8b"),
    "flux3": ("flux3", "flux2-vae", "qwen3vl_4b"),
}
REFUSED = {"flux2-dev": ("klein",), "flux1-fill": ("flux1",)}


@cache
def network(name):
    class_name, config = NETWORKS[name]
    kind = getattr(diffusers, class_name, None) or getattr(transformers, class_name)
    with torch.device("meta"):
        return kind(**config) if hasattr(kind, "from_config") else kind(kind.config_class(**config))


def state(name):
    return network(name).state_dict()


@cache
def shapes_of(name):
    if name in MODELS | REFUSED:
        conditioner = state("conditioner") if name == "anima" else {}
        tensors = comfy.transformer((MODELS | REFUSED)[name][0], state(name), conditioner)
    else:
        tensors = (comfy.vae if "Autoencoder" in NETWORKS[name][0] else comfy.text_encoder)(dict(state(name)))
    return {key: tuple(tensor.shape) for key, tensor in tensors.items()}


@pytest.fixture
def locate(monkeypatch):
    """Locates a model from empty files that stand for those of NETWORKS, or for the shapes that it is given."""
    headers = {}

    class Header(WeightFile):
        metadata = {}  # noqa: RUF012
        shapes = property(lambda self: headers[self.path.stem])

    def file(name):
        path = Path(f"{name if isinstance(name, str) else 'other'}.safetensors")
        headers[path.stem] = shapes_of(name) if isinstance(name, str) else name
        path.touch()
        return str(path)

    def run(transformer, vae=None, *encoders):
        choice = ModelChoice(vae=vae and file(vae), text_encoder=tuple(map(file, encoders)))
        return locating.locate(file(transformer), choice)

    from_hub = tokenizers._published
    monkeypatch.setattr(tokenizers, "_published", lambda *_: from_hub("tokenizer", locating.FAMILIES["flux1"]))
    monkeypatch.setattr(locating, "open_weights", Header)
    monkeypatch.setattr(companions, "open_weights", Header)
    return run


def settings(config):
    """Every entry of a config that could change what its network computes."""
    entries = config.to_dict() if hasattr(config, "to_dict") else config
    idle = ("_", "bos_", "pad_", "tie_", "max_position", "scale_decoder")
    entries = {key: value for key, value in entries.items() if not str(key).startswith(idle)}
    if entries.get("model_type", "").startswith("qwen"):
        entries.pop("eos_token_id", None)
    return {
        key: settings(value) if isinstance(value, dict) else list(value) if isinstance(value, tuple) else value
        for key, value in entries.items()
    }


@pytest.mark.parametrize("name", MODELS)
def test_a_published_model_is_recognised_with_its_configs(locate, name):
    family, vae, *encoders = MODELS[name]
    source = locate(name, vae, *reversed(encoders))
    assert source.family.name == family
    assert source.latent_channels == source.family.latent_channels
    assert source.distilled == (name in ("flux1-schnell", "klein-4b", "klein-9b"))  # klein's bases say "base"
    for part, expected in zip(source.networks, (name, vae, *encoders, "conditioner"), strict=False):
        with torch.device("meta"):
            built = skeleton(source.family.networks[part], source.config(part))
        assert settings(built.config) == settings(network(expected).config), part


def test_the_qwen_vae_has_the_names_that_diffusers_expects_of_wans():
    ours = state("qwen_image_vae")
    assert convert_wan_vae_to_diffusers(comfy.vae(ours)).keys() == ours.keys()
    assert len(ours) == 194  # as in the published file


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["flux2-dev"], "is FLUX.2 dev, which"),
        (["flux1-fill"], "is FLUX.1 Fill"),
        (["klein-4b"], r"lacks Qwen3 4B \(qwen_3_4b.safetensors\). Give each with --text-encoder"),
        (["flux1-dev", "ae", "clip_l"], r"lacks T5-XXL \(t5xxl_fp16"),
        (["klein-4b", None, "qwen_3_4b"], r"holds no VAE.*\(flux2-vae.safetensors\).*--vae"),
        (["klein-9b", "flux2-vae", "qwen_3_4b"], "holds Qwen3 4B, but .* needs Qwen3 8B"),
        (["z_image", "ae", "qwen3vl_4b"], "holds Qwen3-VL 4B, but .* needs Qwen3 4B"),
        (["krea2", "qwen_image_vae", "qwen_3_4b"], "holds Qwen3 4B, but .* needs Qwen3-VL 4B"),
        (["z_image", "ae", "qwen_3_4b_cut"], "has 27 layers of the 36"),
        (["z_image", "ae", "gemma"], "holds a gemma encoder"),
        (["z_image", "ae", "ae"], "holds no text encoder"),
        (["flux1-dev", "ae", "clip_l", "umt5_xxl"], "holds a umt5 encoder"),
        (["flux1-dev", "ae", "clip_g", "t5xxl"], "holds CLIP-G"),
        (["flux1-dev", "ae", "clip_l", "clip_l"], "names CLIP-L twice"),
        (["klein-4b", "ae", "qwen_3_4b"], "holds the VAE of FLUX.1 or of SD 3, but .* needs FLUX.2's VAE"),
        (["z_image", "sdxl_vae", "qwen_3_4b"], "holds a VAE of Stable Diffusion"),
        (["z_image", "sd35_vae", "qwen_3_4b"], "holds SD 3's VAE, but"),
        (["sd35-large", "ae", "clip_l", "clip_g", "t5xxl"], "holds FLUX.1's VAE, but"),
        (["qwen_image", "layered_vae", "qwen_25_vl"], "holds the VAE of Qwen-Image-Layered"),
        (["qwen_image", "qwen_21_vae", "qwen_25_vl"], "holds Qwen-Image 2.1's VAE"),
        (["qwen_3_4b"], "is not an SD 1.x"),
    ],
)
def test_a_wrong_or_missing_file_is_named(locate, files, message):
    with pytest.raises(DreamtuneError, match=message):
        locate(*files)


@pytest.mark.parametrize(
    ("relative", "without", "added", "message"),
    [
        ("flux1-schnell", "_mod.", "distilled_guidance_layer.in_proj", "is Chroma"),
        ("flux1-schnell", "vector_in", None, "is LongCat-Image"),
        ("z_image", "pad_token", None, "is Lumina 2"),
        ("anima", "llm_adapter", None, "is Cosmos Predict2"),
        ("qwen_image", None, "time_text_embed.addition_t_embedding", "is Qwen-Image-Layered"),
        ("anima", "net.", "blocks.0.self_attn.norm_q", "is Wan"),
        ("flux1-dev", None, "controlnet_blocks.0", "relative of FLUX.1 .* controlnet_blocks.0.weight"),
        ("z_image", None, "control_layers.0.after_proj", "relative of Z-Image"),
        ("krea2", "blocks.3.", None, "looks like Krea 2, but lacks transformer_blocks.3"),
    ],
)
def test_a_relative_is_not_taken_for_the_family(locate, relative, without, added, message):
    shapes = {name: shape for name, shape in shapes_of(relative).items() if not without or without not in name}
    if added:
        shapes[f"{added}.weight"] = (8, 8)
    with pytest.raises(DreamtuneError, match=message):
        locate(shapes)
