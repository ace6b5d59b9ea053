"""Models with the published architectures and seeded random weights. They show speed and memory, never quality."""

import json
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from dreamtune.hub.silence import import_quietly, quiet
from dreamtune.models.family import SDXL
from dreamtune.models.sd.published import SCHEDULER, TOKENIZER, Config, pipeline_index

import_quietly("bitsandbytes")  # before diffusers does, and it asks the Hub for kernels


def network(part: str, config: Config) -> Any:
    """A network with random weights, on torch's default device."""
    if part.startswith("text"):
        return getattr(transformers, SDXL.class_name(part))(transformers.CLIPTextConfig(**config))
    return getattr(diffusers, SDXL.class_name(part))(**config)


def write_standin(
    folder: Path,
    family: str,
    prediction_type: str,
    configs: dict[str, Config],
    *,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> None:
    """Writes a pipeline folder. Its networks are made one at a time on `device`, and stored as `dtype`."""
    torch.manual_seed(0)
    for part, config in configs.items():
        if part in SDXL.networks:
            with quiet(), torch.device(device):
                network(part, config).to(dtype).save_pretrained(folder / part, max_shard_size="20GB")
        else:
            # Not the folder's permissions: an installed package may be read-only.
            (folder / part).mkdir(parents=True, exist_ok=True)
            for file in TOKENIZER.iterdir():
                shutil.copyfile(file, folder / part / file.name)
            (folder / part / "tokenizer_config.json").write_text(json.dumps(config))
    diffusers.DDIMScheduler(**SCHEDULER, prediction_type=prediction_type).save_pretrained(folder / "scheduler")
    (folder / "model_index.json").write_text(json.dumps(pipeline_index(family)))
