"""Builds a network from wherever its weights are stored."""

import re
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from dreamtune.errors import DreamtuneError, first_line
from dreamtune.families.clip import text_model
from dreamtune.families.parts import NETWORKS, FilePart, Part
from dreamtune.families.single_file import EMA, ema_name, has_ema, with_average
from dreamtune.families.source import Source
from dreamtune.runtime.lazy_tensors import LazyTensors
from dreamtune.runtime.libraries import import_quietly, quiet
from dreamtune.runtime.tensors import Tensors, prefixed, under

TEXT_MODEL = "text_model."
PROJECTION = "text_projection.weight"
# The published VAEs of SD 1 and 2 still have the names that diffusers once gave to attention's layers.
OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def load_network(source: Source, name: str, dtype: torch.dtype) -> Any:
    """Frozen, and on the CPU."""
    network, weights = open_network(source, name, dtype)
    network.load_state_dict(weights, assign=True)
    return network


def open_network(source: Source, name: str, dtype: torch.dtype) -> tuple[Any, Tensors]:
    """A frozen network without its weights, and those weights, each read and cast when it is asked for.

    diffusers' `from_pretrained` would either map the file, or hold all of it in RAM beside the cast copy.
    """
    part = source.parts[name]
    path = part.paths()[-1]
    try:
        network = skeleton(name, part.config).eval().requires_grad_(False)
        stored = _renamed(part, network) if isinstance(part, FilePart) else _joined(part)
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        raise DreamtuneError(f"The {name} in {path} cannot be loaded: {first_line(error)}") from error
    shapes = {key: weight.shape for key, weight in network.state_dict().items()}
    stored_names = {_plain_name(key): key for key in stored}
    if missing := [key for key in shapes if _plain_name(key) not in stored_names]:
        raise DreamtuneError(f"{path} lacks {len(missing)} tensors of its {name}, such as {min(missing)}.")

    def read(key: str) -> Tensor:
        tensor = stored[stored_names[_plain_name(key)]]
        if tensor.shape != shapes[key]:
            reason = f"{key} has the shape {list(tensor.shape)}, not {list(shapes[key])}"
            raise DreamtuneError(f"The {name} in {path} cannot be loaded: {reason}.")
        return tensor.to(dtype).contiguous()

    return network, LazyTensors(shapes, read)


def skeleton(name: str, config: dict[str, Any]) -> Any:
    """A network without its weights."""
    kind = _kind(name)
    # torch's device context holds for this thread alone. accelerate's `init_empty_weights` patches every thread.
    with quiet(), torch.device("meta"):
        if not name.startswith("text"):
            return kind.from_config(config)
        text_config = kind.config_class.from_dict(config)
        text_config.dtype = None  # transformers would make it the default of the whole process
        encoder = kind(text_config)
    # No file holds this buffer.
    text_model(encoder).embeddings.position_ids = torch.arange(text_config.max_position_embeddings)[None]
    return encoder


def _kind(name: str) -> Any:
    import_quietly("bitsandbytes")
    with quiet():
        return getattr(import_module("transformers" if name.startswith("text") else "diffusers"), NETWORKS[name])


def stored_weights(source: Source, name: str, dtype: torch.dtype | None = None) -> Tensors:
    """A network's tensors under the names of the published files, each read when it is asked for.

    Without `dtype` they have the type that they are stored in, or fp32 if they are of several.
    """
    network, weights = open_network(source, name, dtype or _stored_dtype(source.parts[name]))
    if name.startswith("text") and not hasattr(network, "text_model"):  # transformers 5 drops that level in memory
        return LazyTensors([TEXT_MODEL + key for key in weights], lambda key: weights[key.removeprefix(TEXT_MODEL)])
    return weights


def _stored_dtype(part: Part) -> torch.dtype:
    prefix = part.prefix if isinstance(part, FilePart) else ""
    kinds = {
        dtype
        for file in part.weight_files()
        for key, dtype in file.dtypes.items()
        if key.startswith(prefix) and "position_ids" not in key and dtype.is_floating_point and file.shapes[key]
    }
    return kinds.pop() if kinds in ({torch.float16}, {torch.bfloat16}) else torch.float32


def stored_average(source: Source) -> tuple[Tensors, int]:
    """The moving average of the UNet in a single file, and how many updates are behind it. Empty if it has none."""
    unet = source.parts["unet"]
    if not isinstance(unet, FilePart) or not has_ema(unet.file):
        return {}, 0
    updates = sum(int(count) for count in unet.file.tensors(EMA + "num_updates").values())
    return prefixed("unet.", stored_weights(with_average(source), "unet")), updates


def updated(stored: Tensors, changes: Tensors) -> dict[str, Tensor]:
    """`stored` has a file's names, and `changes` those in memory. A tensor that is replaced is not read."""
    changed = {name if name in stored else TEXT_MODEL + name: tensor for name, tensor in changes.items()}
    return {name: changed[name] if name in changed else stored[name] for name in stored}


def _plain_name(name: str) -> str:
    """The same for every name that versions of the libraries have given to one tensor."""
    if old := re.fullmatch(r"(.*\.attentions\.\d+)\.(query|key|value|proj_attn)\.(\w+)", name):
        return f"{old[1]}.{OLD_ATTENTION[old[2]]}.{old[3]}"
    return name.removeprefix(TEXT_MODEL)


def _joined(part: Part) -> Tensors:
    """The tensors of all of a folder's shards."""
    shards = [file.tensors() for file in part.weight_files()]
    holders = {name: shard for shard in shards for name in shard}
    return LazyTensors(holders, lambda name: holders[name][name])


def _renamed(part: FilePart, network: Any) -> Tensors:
    """A single file's tensors of one network, under diffusers' names."""
    from diffusers.loaders import single_file_utils as converters

    tensors = part.file.tensors((part.prefix, EMA) if part.ema else part.prefix)
    renamed: Tensors
    if part.name == "unet":
        # This converter only moves its values about, so it can be given their names in their place.
        keys = {key: ema_name(key) if part.ema else key for key in tensors if key.startswith(part.prefix)}
        moved = converters.convert_ldm_unet_checkpoint(keys, network.config)
        renamed = LazyTensors([name for name, key in moved.items() if key in tensors], lambda x: tensors[moved[x]])
    elif part.name == "vae":
        plain = under(part.prefix, tensors)
        already = "encoder.mid_block.resnets.0.conv1.weight" in plain
        renamed = plain if already else converters.convert_ldm_vae_checkpoint(plain, network.config)
    elif part.prefix.endswith("transformer."):
        renamed = under(part.prefix, tensors)
    else:
        converted = converters.convert_open_clip_checkpoint(network, tensors, part.prefix)
        # OpenCLIP's `text_projection` has been transposed by now. Under a linear layer's name it needs no transpose.
        if part.prefix + PROJECTION in tensors:
            converted.setdefault(PROJECTION, tensors[part.prefix + PROJECTION])
        renamed = converted
    return renamed
