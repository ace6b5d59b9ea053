"""A model from ComfyUI's separate files is the model from its pipeline's folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import dreamtune
from dreamtune import DreamtuneError
from dreamtune.models.flow.files import published
from dreamtune.models.registry import open_model
from dreamtune.models.sources.loading import stored_weights
from dreamtune.models.sources.locate import locate
from dreamtune.runtime.device import Runtime
from dreamtune.settings import HardwareSettings, ModelChoice
from dreamtune.tensors.quantised import ScaledFile
from tests.helpers import identical, result
from tests.models.flow import comfy

# Where the tiny models differ from the libraries' defaults in what no shape shows.
UNSTATED = ("latents_mean", "latents_std", "batch_norm_eps", "zero_cond_t", "min_sequence_length", "rope_theta")
slow = pytest.mark.slow


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def publish(monkeypatch, constants, config, also=()):
    """Gives the published constants the tiny model's values. It adds nothing that should be read from shapes."""
    for key in (*constants, *also):
        if key.endswith("_config"):
            publish(monkeypatch, constants[key], config[key])
        elif key in config:
            monkeypatch.setitem(constants, key, config[key])


@pytest.fixture
def files_of(tiny_flow, tmp_path, monkeypatch):
    """Returns the options that name a family's tiny model as separate files."""

    def write(family):
        pipeline = tiny_flow(family)
        publish(monkeypatch, published.PUBLISHED[family].vae.config, config_of(pipeline / "vae"), UNSTATED)
        for network in (pipeline / "transformer", *pipeline.glob("text_*")):
            config = config_of(network)
            kind = config.get("_class_name") or config["model_type"]
            if kind == "clip_text_model":
                kind = "clip_g" if network.name == "text_encoder_2" else "clip_l"
                monkeypatch.setitem(published.CONSTANTS, kind, dict(published.CONSTANTS[kind]))
            publish(monkeypatch, published.CONSTANTS[kind], config, UNSTATED)
        return comfy.write_files(family, pipeline, tmp_path / family)

    return write


def located(options, **changes):
    options = options | changes
    return locate(str(options.pop("model")), ModelChoice(**options))


def computed(source):
    """What each network makes of the same input."""
    model = open_model(source, Runtime.choose(HardwareSettings(device="cpu", precision="fp32")))
    pixels = torch.rand(1, 3, 64, 96, generator=torch.Generator().manual_seed(0)) * 2 - 1
    latents = model.encode_images(pixels)
    text = model.encode_prompts(["a red dog"])
    with torch.no_grad():
        prediction = model.predict(latents["mean"], torch.tensor([0.7]), text)
    return text | latents | {"prediction": prediction, "pixels": model.decode(latents["mean"])}


def as_its_makers_read_it(family, pipeline, copy):
    """SD 3 reads CLIP-L without its projection, and the tiny pipeline has a random one."""
    if family != "sd35":
        return pipeline
    shutil.copytree(pipeline, copy)
    tensors = comfy.stored(copy / "text_encoder")
    tensors["text_projection.weight"] = torch.eye(len(tensors["text_projection.weight"]))
    comfy.write({name: tensor.clone() for name, tensor in tensors.items()}, copy / "text_encoder/model.safetensors")
    return copy


def test_the_files_give_what_the_folder_gives(family, files_of, tiny_flow, tmp_path):
    ours = located(files_of(family))
    theirs = locate(str(as_its_makers_read_it(family, tiny_flow(family), tmp_path / "copy")))
    assert ours.family.name == family
    assert list(ours.parts) == list(theirs.parts)
    for part in theirs.networks:
        assert identical(dict(stored_weights(ours, part)), dict(stored_weights(theirs, part))), part
    assert identical(computed(ours), computed(theirs))
