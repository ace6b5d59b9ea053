"""Tells from the names of a file's tensors which model it holds. It needs no torch."""

from dataclasses import dataclass

from dreamtune.errors import DreamtuneError
from dreamtune.models.table import family_titles
from dreamtune.tensors.weight_files import WeightFile

PREFIXES = ("", "model.diffusion_model.", "diffusion_model.", "net.", "model.", "transformer.")


@dataclass(frozen=True)
class Found:
    family: str  # the name of its row
    prefix: str  # of the transformer's tensors
    converter: str | None  # diffusers' function for these names, or None if they are its own


# Each mark is a layer that the models further down lack. First the makers' names, with diffusers' converter for them.
ORIGINAL_MARKS = {
    "double_stream_modulation_img.lin": ("klein", "flux2"),
    "txt_mode_blocks.0.q_proj": ("flux3", "flux3"),
    "double_blocks.0.img_attn.qkv": ("flux1", "flux"),
    "joint_blocks.0.context_block.attn.qkv": ("sd35", "sd3"),
    "noise_refiner.0.attention.qkv": ("z_image", "z_image"),
    "txtfusion.projector": ("krea2", "krea2"),
    "llm_adapter.blocks.0.cross_attn.q_proj": ("anima", "cosmos"),
    "transformer_blocks.0.img_mlp.gate_up": ("qwen_image_21", "qwen_image21"),
}
DIFFUSERS_MARKS = {
    "double_stream_modulation_img.linear": "klein",
    "txt_mode_blocks.0.attn.to_q": "flux3",
    "single_transformer_blocks.0.proj_mlp": "flux1",
    "transformer_blocks.0.norm1_context.linear": "sd35",
    "all_x_embedder.2-1": "z_image",
    "text_fusion.projector": "krea2",
    "transformer_blocks.0.img_mlp.gate_layer": "qwen_image_21",
    "transformer_blocks.0.img_mod.1": "qwen_image",
}

# Models that dreamtune does not take: a layer that each has, and one that it lacks if one of ours has the first too.
OTHER_MODELS = (
    ("Chroma", "distilled_guidance_layer.in_proj", None),
    ("Hunyuan Video or Hunyuan Image", "txt_in.individual_token_refiner.blocks.0.norm1", None),
    ("Ovis-Image", "double_blocks.0.img_mlp.gate_proj", None),
    ("HiDream", "double_stream_blocks.0.block.adaLN_modulation.1", None),
    ("Wan", "blocks.0.self_attn.norm_q", None),
    ("Cosmos", "blocks.block0.blocks.0.block.attn.to_q.0", None),
    ("Cosmos Predict2", "blocks.0.mlp.layer1", "llm_adapter.blocks.0.cross_attn.q_proj"),
    ("Qwen-Image-Layered", "time_text_embed.addition_t_embedding", None),
    ("OmniGen2", "time_caption_embed.timestep_embedder.linear_1", None),
    ("AuraFlow", "double_layers.0.attn.w1q", None),
    ("LTX-Video or PixArt", "adaln_single.linear", None),
    ("PixArt or Sana", "t_block.1", None),
    ("Hunyuan DiT", "mlp_t5.0", None),
    ("Stable Cascade", "clf.1", None),
)


def recognise(file: WeightFile) -> Found | None:
    """Returns which transformer the file holds, or None if it is unknown. Refuses another model that it can name."""
    for prefix in PREFIXES:
        shapes = {name.removeprefix(prefix): shape for name, shape in file.shapes.items() if name.startswith(prefix)}
        if other := _other_model(shapes):
            advice = f"It takes {family_titles('and')} base models."
            raise DreamtuneError(f"{file.path} is {other}, which dreamtune does not take. {advice}")
        for mark, (family, converter) in ORIGINAL_MARKS.items():
            if f"{mark}.weight" in shapes:
                return Found(family, prefix, f"convert_{converter}_transformer_checkpoint_to_diffusers")
        for mark, family in DIFFUSERS_MARKS.items():
            if f"{mark}.weight" in shapes:
                return Found(family, prefix, None)
    return None


def _other_model(shapes: dict[str, tuple[int, ...]]) -> str | None:
    def has(layer: str | None) -> bool:
        return f"{layer}.weight" in shapes

    for title, present, absent in OTHER_MODELS:
        if has(present) and not has(absent):
            return title
    if has("cap_embedder.1") and "cap_pad_token" not in shapes:
        return "Lumina 2"
    is_flux2 = has("double_stream_modulation_img.lin") or has("double_stream_modulation_img.linear")
    if is_flux2 and (has("guidance_in.in_layer") or has("time_guidance_embed.guidance_embedder.linear_1")):
        return "FLUX.2 dev"
    is_flux1 = has("double_blocks.0.img_mod.lin") and has("img_in") and has("final_layer.linear")
    if is_flux1 and shapes["img_in.weight"][-1] != shapes["final_layer.linear.weight"][0]:
        return "FLUX.1 Fill, Canny or Depth, or Flex.2"
    if is_flux1 and not has("vector_in.in_layer"):
        return "LongCat-Image"
    return None
