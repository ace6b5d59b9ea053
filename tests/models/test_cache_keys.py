"""A model's cache keys change with whatever shapes an encoding, and with nothing else."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import torch

from dreamtune.models.registry import open_model
from dreamtune.models.sd.rows import SD2
from dreamtune.models.sources.locate import locate
from dreamtune.models.table import MINIATURE_FOLDER
from dreamtune.runtime.device import Runtime
from dreamtune.settings import ModelChoice


def changes(source, than):
    """Returns whether the text's key differs, and whether the image's does."""
    first, second = (open_model(each, Runtime(torch.device("cpu"), "fp32")) for each in (source, than))
    return first.text_key() != second.text_key(), first.image_key() != second.image_key()


def test_the_family_and_the_clip_skip_count_but_not_where_the_model_lies():
    usual = locate("miniature")
    assert changes(locate(str(shutil.copytree(MINIATURE_FOLDER, "copy"))), usual) == (False, False)
    assert changes(locate("miniature", ModelChoice(prediction_type="epsilon")), usual) == (False, False)
    assert changes(locate("miniature", ModelChoice(clip_skip=2)), usual) == (True, False)
    assert changes(replace(usual, family=SD2), usual) == (True, True)


def test_one_vae_file_under_two_models_that_scale_latents_differently():
    config = Path(shutil.copytree(MINIATURE_FOLDER, "rescaled"), "vae/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"scaling_factor": 0.5}))
    choice = ModelChoice(
        vae=shutil.copy(MINIATURE_FOLDER / "vae/diffusion_pytorch_model.safetensors", "vae.safetensors")
    )
    assert changes(locate("./rescaled", choice), locate("miniature", choice)) == (False, True)
