"""A whole model in one .safetensors or .ckpt file, as ComfyUI, A1111 and the original code read it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from dreamtune.files import read_text
from dreamtune.formats.original_names import original_weights
from dreamtune.formats.pipeline import index_without_extras, shareable, shareable_text
from dreamtune.models.sd.original import EMA, PREFIXES, UNET, ema_name
from dreamtune.models.sd.published import TOKENIZER
from dreamtune.models.sd.single_file import EMBEDDED, FORMAT
from dreamtune.models.source import Source
from dreamtune.models.sources.parts import VOCABULARY
from dreamtune.tensors.named import Tensors, prefixed, save_pickle, save_tensors
from dreamtune.tensors.weight_files import METADATA, WeightFile


@dataclass(frozen=True)
class MovingAverage:
    """What some formats hold besides the weights, when those are a moving average."""

    unaveraged: Callable[[str], Tensors]  # a network's tensors as they were trained, by its name
    updates: int


def write_single_file(
    path: Path,
    source: Source,
    weights: Callable[[str], Tensors],
    metadata: Mapping[str, str],
    *,
    step: int = 0,
    average: MovingAverage | None = None,
) -> None:
    """Writes the model. With an `average`, the UNet goes in both ways, and the other networks only averaged."""

    def renamed(part: str, prefix: str, tensors: Tensors) -> Tensors:
        open_clip = prefix.endswith(".model.")
        return prefixed(prefix, original_weights(part, tensors, source.config(part), open_clip=open_clip))

    tensors: dict[str, torch.Tensor] = {}
    for part, prefix in PREFIXES[source.family.name].items():
        network_weights = average.unaveraged if average and part == "unet" else weights
        tensors |= renamed(part, prefix, network_weights(part))
    if average:
        tensors |= {ema_name(name): tensor for name, tensor in renamed("unet", UNET, weights("unet")).items()}
        tensors[EMA + "decay"] = torch.tensor(0.9999)
        tensors[EMA + "num_updates"] = torch.tensor(average.updates, dtype=torch.int32)
    # Other programs look only for whether these two are there.
    if source.v_prediction:
        tensors["v_pred"] = torch.zeros(0)
    if source.noise_schedule["rescale_betas_zero_snr"]:
        tensors["ztsnr"] = torch.zeros(0)
    metadata = {**metadata, EMBEDDED: _configs(source)}
    if WeightFile(path).pickled:
        save_pickle({"state_dict": tensors, "global_step": step, METADATA: metadata}, path)
    else:
        save_tensors(tensors, path, metadata)


def _configs(source: Source) -> str:
    """JSON with which a model of any width loads back. A vocabulary goes in only if it is not CLIP's."""
    clip_vocabulary = {name: read_text(TOKENIZER / name) for name in VOCABULARY}
    tokenizers = {}
    for part in source.tokenizers:
        texts = {path.name: shareable_text(path) for path in source.parts[part].paths()}
        tokenizers[part] = {name: text for name, text in texts.items() if text != clip_vocabulary.get(name)}
    return json.dumps(
        {
            "format": FORMAT,
            "index": index_without_extras(source),
            "scheduler": shareable(source.scheduler),
            "configs": {part: shareable(source.config(part)) for part in source.networks},
            "tokenizers": tokenizers,
        }
    )
