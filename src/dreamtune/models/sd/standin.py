"""Models with the published architectures and seeded random weights. They show speed and memory, never quality."""

import json
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from dreamtune.hub.silence import import_quietly, quiet
from dreamtune.models.sd.published import CONFIGS, SCHEDULER, TOKENIZER, Config, pipeline_index
from dreamtune.models.sd.rows import SD1, SDXL

import_quietly("bitsandbytes")  # before diffusers does, and it asks the Hub for kernels

# The self-test's stand-in, and the options of `train` that go with it.
SELFTEST_OPTIONS = {"prediction_type": "epsilon", "resolution": 512}
UNET_PARAMETERS = 860e6
HALF_WIDTH = {"block_out_channels": [160, 320, 640, 640], "attention_head_dim": 4}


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


def write_selftest_standin(folder: Path, max_parameters: float) -> str:
    """Writes a stand-in for SD 1.5, and returns its description.

    The UNet is half as wide if it would have more than `max_parameters`, as for a 4 GB card that must train in fp32.
    """
    configs = dict(CONFIGS[SD1.name])
    description = "random SD 1.5 at 512 px"
    if max_parameters < UNET_PARAMETERS:
        configs["unet"] = configs["unet"] | HALF_WIDTH
        description += ", at half width for lack of VRAM"
    write_standin(folder, SD1.name, "epsilon", configs, dtype=torch.float16)
    return description
