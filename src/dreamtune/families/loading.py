"""Builds a network from wherever its weights are stored."""

from collections.abc import Collection
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from dreamtune.errors import DreamtuneError, first_line
from dreamtune.families.parts import NETWORKS, FilePart, FolderPart
from dreamtune.families.single_file import EMA, ema_name, has_ema, with_average
from dreamtune.families.source import Source
from dreamtune.runtime.libraries import import_quietly, quiet
from dreamtune.runtime.tensors import Tensors, prefixed, under

TEXT_MODEL = "text_model."


def load_network(source: Source, name: str, dtype: torch.dtype) -> Any:
    """Frozen, and on the CPU."""
    part = source.parts[name]
    with quiet():
        try:
            load: Any = _from_folder if isinstance(part, FolderPart) else _from_file
            network, missing = load(part, dtype)
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            reason = " ".join(str(error).split())[:200] if "size mismatch" in str(error) else first_line(error)
            raise DreamtuneError(f"The {name} in {part.paths()[-1]} cannot be loaded: {reason}") from error
    # The libraries would fill these with random numbers, and only warn.
    if missing:
        raise DreamtuneError(f"{part.paths()[-1]} lacks {len(missing)} tensors of its {name}, such as {min(missing)}.")
    return network.eval().requires_grad_(False)


def skeleton(name: str, config: dict[str, Any]) -> Any:
    """A network without its weights."""
    from accelerate import init_empty_weights

    kind = _kind(name)
    with quiet(), init_empty_weights(), torch.random.fork_rng(devices=[]):
        return kind(kind.config_class.from_dict(config)) if name.startswith("text") else kind.from_config(config)


def _kind(name: str) -> Any:
    import_quietly("bitsandbytes")
    with quiet():
        return getattr(import_module("transformers" if name.startswith("text") else "diffusers"), NETWORKS[name])


def stored_weights(source: Source, name: str) -> Tensors:
    """A network's tensors in the type that they are stored in, or in fp32 if they are of several."""
    part = source.parts[name]
    prefix = part.prefix if isinstance(part, FilePart) else ""
    stored = (
        tensor
        for file in part.weight_files()
        for key, tensor in file.tensors(prefix).items()
        if "position_ids" not in key
    )
    kinds = {tensor.dtype for tensor in stored if tensor.is_floating_point() and tensor.ndim}
    (dtype,) = kinds if kinds in ({torch.float16}, {torch.bfloat16}) else {torch.float32}
    return file_weights(name, load_network(source, name, dtype))


def stored_average(source: Source) -> tuple[Tensors, int]:
    """The moving average of the UNet in a single file, and how many updates are behind it. Empty if it has none."""
    unet = source.parts["unet"]
    if not isinstance(unet, FilePart) or not has_ema(unet.file):
        return {}, 0
    updates = sum(int(count) for count in unet.file.tensors(EMA + "num_updates").values())
    return prefixed("unet.", stored_weights(with_average(source), "unet")), updates


def file_weights(name: str, network: nn.Module) -> dict[str, Tensor]:
    """Under the names of the published files. transformers 5 drops one level of them in memory."""
    flattened = name.startswith("text") and not hasattr(network, "text_model")
    return prefixed(TEXT_MODEL * flattened, network.state_dict())


def updated(stored: Tensors, changes: Tensors) -> dict[str, Tensor]:
    """`stored` has a file's names, and `changes` those in memory."""
    return {**stored, **{name if name in stored else TEXT_MODEL + name: tensor for name, tensor in changes.items()}}


def _from_folder(part: FolderPart, dtype: torch.dtype) -> tuple[Any, Collection[str]]:
    weights = part.paths()[1]
    network, report = _kind(part.name).from_pretrained(
        weights.parent,
        dtype=dtype,
        variant=part.chosen_variant,
        use_safetensors=".safetensors" in weights.name,
        output_loading_info=True,
    )
    return network, report["missing_keys"]


def _from_file(part: FilePart, dtype: torch.dtype) -> tuple[Any, Collection[str]]:
    network, text = skeleton(part.name, part.config), part.name.startswith("text")
    weights = _renamed(part, network)
    if text and not hasattr(network, "text_model"):
        weights = {name.removeprefix(TEXT_MODEL): tensor for name, tensor in weights.items()}
    wanted = network.state_dict().keys()
    cast = {name: tensor.to(dtype) for name, tensor in weights.items() if name in wanted}
    return network, network.load_state_dict(cast, strict=False, assign=True).missing_keys


def _renamed(part: FilePart, network: Any) -> Tensors:
    from diffusers.loaders import single_file_utils as converters

    tensors = part.file.tensors(part.prefix)
    if part.ema:
        averages = part.file.tensors(EMA)
        tensors = {name: averages[ema_name(name)] for name in tensors}
    renamed: Tensors
    if part.name == "unet":
        renamed = converters.convert_ldm_unet_checkpoint(tensors, network.config)
    elif part.name == "vae":
        plain = under(part.prefix, tensors)
        already = "encoder.mid_block.resnets.0.conv1.weight" in plain
        renamed = plain if already else converters.convert_ldm_vae_checkpoint(plain, network.config)
    elif part.prefix.endswith("transformer."):
        renamed = under(part.prefix, tensors)
    else:
        renamed = converters.convert_open_clip_checkpoint(network, tensors, part.prefix)
    return renamed
