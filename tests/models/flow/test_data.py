"""What is done with images and captions works for the flow families, whose text encoders never run in the step."""

import shutil
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from dreamtune import DreamtuneError
from dreamtune.data.cache import Cache
from dreamtune.models.flow.model import FlowModel
from dreamtune.models.model import Model
from dreamtune.models.registry import open_model
from dreamtune.models.sources.locate import locate
from dreamtune.runtime.device import Runtime
from dreamtune.sampling.sampler import Sampler
from tests.helpers import at_step, identical, photo, relative_error, result
from tests.models.flow.conftest import CAPTIONS

SOME_FAMILIES = ["klein", *(pytest.param(name, marks=pytest.mark.slow) for name in ("z_image", "qwen_image", "flux1"))]
only_klein = pytest.mark.parametrize("family", ["klein"])
TAGS = {"prompt": "a, b, c, d, e", "ignore_captions": True, "shuffle_tags": True}


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(Sampler, "steps", 1)


@pytest.mark.parametrize("family", SOME_FAMILIES)
def test_the_loss_with_buckets_masks_class_images_and_changed_captions_is_the_stock_one(trainer, options, stock):
    data = options["data"]
    photo((64, 96), 2).save(data / "2.png")
    mask = Image.new("L", (96, 64))
    mask.paste(255, (0, 0, 32, 64))
    mask.save(data / "0-masklabel.png")
    Path("class").mkdir()
    photo((80, 80), 7).save("class/dog.png")
    options |= {"crop": "bucket", "resolution": 80, "height": None, "bucket_step": 24, "trigger": "sks"}
    options |= {"mask": "files", "unmasked_weight": 0.25, "caption_dropout": 0.4}
    ours = trainer(**options, class_prompt="a cat", class_dir="class", class_images=1, prior_weight=0.5)
    batcher = ours.batcher
    for batch in batcher.batches(0):
        ours.step.accumulate(batch)

    sizes = {"0": (96, 64), "1": (96, 64), "2": (64, 96), "dog": (80, 80)}
    captions = {"0": "sks, a dog", "1": "sks, a red dog", "2": CAPTIONS[2], "dog": "a cat"}
    samples = batcher.order.samples(0)
    assert len(samples) == 6
    assert {bool(sample.caption) for sample in samples} == {True, False}
    loss = 0
    for sample in samples:
        name = Path(sample.view.example.entry.name).stem
        assert sample.view.size == sizes[name]
        assert sample.caption == captions[name] or (not sample.caption and name != "dog")
        inputs = batcher._batch(0, [sample])
        latents, noise, time = inputs["latents"], inputs["noise"], inputs["timesteps"]
        with torch.no_grad():
            prediction = stock.velocity((1 - time) * latents + time * noise, time, sample.caption)
        errors = (prediction - (noise - latents)).square()
        if name == "0":
            errors[..., errors.shape[-1] // 3 :] *= 0.25
        loss += errors.mean() / 3 * (0.5 if name == "dog" else 1)
    assert relative_error(ours.step.loss_sum, loss) < 1e-4


@pytest.mark.slow
@only_klein
@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_text_encoders_leave_before_the_transformer_comes(train, options, monkeypatch, listener, brief, method):
    loads = []
    load = Model._load_onto_device

    def noting(model, part):
        loads.append((model, part, set(model.loaded)))
        return load(model, part)

    monkeypatch.setattr(Model, "_load_onto_device", noting)
    options |= {"method": method, "layers": None, "class_prompt": "a dog", "class_images": 1, "caption_dropout": 0.3}
    run = train(**options | TAGS, steps=2, sample_prompt="a dog", sample_first=True, sample_every=1, validate_every=1)
    assert len(list(run.glob("samples/*.png"))) == 3
    models = dict.fromkeys(model for model, _, _ in loads if model.runtime.device.type == "cpu")
    large = [(part, loaded - {"vae"}) for model, part, loaded in loads if part != "vae" and model in models]
    assert large == [("text_encoder", set()), ("transformer", set())] * 2  # for the class images, and for training
    assert "tags varied in 4 ways" in listener.rows["Captions"]
    assert "stays loaded" not in listener.said


@pytest.mark.slow
@only_klein
def test_a_run_with_variants_and_two_resolutions_resumes_exactly_and_none_is_evicted(train, options, listener):
    options |= TAGS | {"tag_variants": 3, "extra_resolution": 64, "cache_gb": 0}
    at_step(listener, 1, Cache(0).trim)  # as when another run ends
    whole = train(**options, steps=4, output="whole")
    train(**options, steps=2)
    resumed = train(**options, steps=4)
    assert listener.rows["Cache"] == "up to 3 encoded captions, about 1 MB"
    assert "Continuing from step 2" in listener.said
    assert identical(result(resumed), result(whole))


@pytest.mark.slow
@only_klein
def test_encoded_captions_stay_on_the_disk_and_a_step_reads_only_its_own(trainer, options, monkeypatch):
    tensors = []
    held = []

    def watched(function):
        def call(*arguments):
            held.append(sum(tensor() is not None for tensor in tensors))
            returned = function(*arguments)
            if "text" in returned:
                tensors.append(weakref.ref(returned["text"]))
            return returned

        return call

    monkeypatch.setattr(FlowModel, "encode_prompts", watched(FlowModel.encode_prompts))
    monkeypatch.setattr(Cache, "get", watched(Cache.get))
    ours = trainer(**options | TAGS, tag_variants=12, steps=10)
    encoded = len(tensors)
    assert encoded >= 8
    for step in range(10):
        ours.batcher.batches(step)
    assert len(tensors) == encoded + 10 * 3
    assert max(held) <= 3


@pytest.mark.slow
@only_klein
def test_a_drive_without_room_for_the_captions_is_refused_before_it_fills(train, options, monkeypatch, tmp_path):
    caption_bytes = 512 * 24 * 4
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2.9 * caption_bytes))
    with pytest.raises(DreamtuneError, match=r"Encoding captions needs .* DREAMTUNE_CACHE"):
        train(**options)
    assert not list(tmp_path.glob("cache/encoded-*/??/*"))


@pytest.mark.slow
def test_the_width_of_an_encoded_text_is_known_from_the_configs(family, tiny_flow):
    model = open_model(locate(str(tiny_flow(family))), Runtime(torch.device("cpu"), "fp32"))
    assert model.encode_prompts(["a dog"])["text"][0, 0].numel() == model.source.text_width
