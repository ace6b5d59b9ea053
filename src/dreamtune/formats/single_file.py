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
class Average:
    unet: Tensors
    updates: int


def write_single_file(
    path: Path,
    source: Source,
    weights: Callable[[str], Tensors],
    metadata: Mapping[str, str],
    *,
    step: int = 0,
    average: Average | None = None,
) -> None:
    def renamed(part: str, prefix: str, tensors: Tensors) -> Tensors:
        open_clip = prefix.endswith(".model.")
        return prefixed(prefix, original_weights(part, tensors, source.config(part), open_clip=open_clip))

    tensors: dict[str, torch.Tensor] = {}
    for part, prefix in PREFIXES[source.family.name].items():
        tensors |= renamed(part, prefix, weights(part))
    if average:
        tensors |= {ema_name(name): tensor for name, tensor in renamed("unet", UNET, average.unet).items()}
        tensors[EMA + "decay"] = torch.tensor(0.9999)
        tensors[EMA + "num_updates"] = torch.tensor(average.updates, dtype=torch.int32)
    markers = {"v_pred": source.v_prediction, "ztsnr": source.noise_schedule["rescale_betas_zero_snr"]}
    tensors |= {name: torch.zeros(0) for name, marked in markers.items() if marked}
    metadata = {**metadata, EMBEDDED: _configs(source)}
    if WeightFile(path).pickled:
        save_pickle({"state_dict": tensors, "global_step": step, METADATA: metadata}, path)
    else:
        save_tensors(tensors, path, metadata)


def _configs(source: Source) -> str:
    """With these, a model of any width loads back. A vocabulary goes in only if it is not CLIP's."""
    usual = {name: read_text(TOKENIZER / name) for name in VOCABULARY}
    tokenizers = {
        part: {
            path.name: text
            for path in source.parts[part].paths()
            if (text := shareable_text(path)) != usual.get(path.name)
        }
        for part in source.tokenizers
    }
    return json.dumps(
        {
            "format": FORMAT,
            "index": index_without_extras(source),
            "scheduler": shareable(source.scheduler),
            "configs": {part: shareable(source.config(part)) for part in source.networks},
            "tokenizers": tokenizers,
        }
    )
