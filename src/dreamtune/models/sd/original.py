"""The names that the original code gives to Stable Diffusion's tensors, as single files hold them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dreamtune.models.sources.parts import FilePart
from dreamtune.tensors.lazy import LazyTensors
from dreamtune.tensors.weight_files import WeightFile

if TYPE_CHECKING:
    from torch import Tensor

UNET = "model.diffusion_model."
EMA = "model_ema."
VAE = "first_stage_model."
PREFIXES = {
    "sd1": {"unet": UNET, "vae": VAE, "text_encoder": "cond_stage_model.transformer."},
    "sd2": {"unet": UNET, "vae": VAE, "text_encoder": "cond_stage_model.model."},
    "sdxl": {
        "unet": UNET,
        "vae": VAE,
        "text_encoder": "conditioner.embedders.0.transformer.",
        "text_encoder_2": "conditioner.embedders.1.model.",
    },
}
PROJECTION = "text_projection.weight"


def ema_name(name: str) -> str:
    """Returns the name of the moving average of one of the UNet's tensors."""
    return EMA + name.removeprefix("model.").replace(".", "")


def has_ema(file: WeightFile) -> bool:
    return ema_name(UNET + "out.2.weight") in file.shapes


def under_diffusers_names(part: FilePart, network: Any) -> "Mapping[str, Tensor]":
    """Returns a single file's tensors of one network, under the names that `network` has for them."""
    from diffusers.loaders import single_file_utils as converters

    if part.name == "unet":
        return _unet_tensors(part, network)
    if part.prefix.endswith("transformer."):  # transformers' own CLIP
        return part.tensors()
    if part.name == "vae":
        tensors = part.tensors()
        if "encoder.mid_block.resnets.0.conv1.weight" in tensors:  # a VAE that diffusers wrote
            return tensors
        return dict(converters.convert_ldm_vae_checkpoint(tensors, network.config))
    open_clip = part.file.tensors(part.prefix)
    converted = dict(converters.convert_open_clip_checkpoint(network, open_clip, part.prefix))
    # OpenCLIP's `text_projection` has been transposed by now. Under a linear layer's name it needs no transpose.
    if part.prefix + PROJECTION in open_clip:
        converted.setdefault(PROJECTION, open_clip[part.prefix + PROJECTION])
    return converted


def _unet_tensors(part: FilePart, network: Any) -> "Mapping[str, Tensor]":
    from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint

    tensors = part.file.tensors((part.prefix, EMA) if part.ema else part.prefix)
    # The converter only moves its values about. Given names in place of tensors, it says where each is, and reads none.
    names = {name: ema_name(name) if part.ema else name for name in tensors if name.startswith(part.prefix)}
    stored_names = convert_ldm_unet_checkpoint(names, network.config)
    present = [name for name, stored_name in stored_names.items() if stored_name in tensors]
    return LazyTensors(present, lambda name: tensors[stored_names[name]])
