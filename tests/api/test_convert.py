"""Single files, LoRA layouts and merging."""

import json
import shutil
import sys
import types
from collections import defaultdict
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers import StableDiffusionPipeline, StableDiffusionXLPipeline
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import dreamtune
from benchmarks import standins
from dreamtune import DreamtuneError, Stopped
from dreamtune.formats.lora import kohya
from dreamtune.formats.lora.reading import read_lora
from dreamtune.models.sd import single_file
from dreamtune.models.sources.loading import load_network
from dreamtune.models.sources.locate import SHORT_NAMES, locate
from dreamtune.settings import ModelChoice
from tests.formats.foreign import single_file_tensors
from tests.helpers import (
    PROMPT,
    at_step,
    identical,
    metrics,
    randomise_up_weights,
    relative_error,
    result,
    stock_pipeline,
)


def convert(source, target, **options):
    return dreamtune.convert(source, target, reporter=dreamtune.Reporter(), **options)


def weights(folder):
    return {
        f"{file.parent.name}.{name.removeprefix('text_model.')}": tensor
        for file in Path(folder).glob("*/*.safetensors")
        for name, tensor in load_file(file).items()
    }


def exactly(first, second):
    return identical(first, second) and all(first[name].dtype == second[name].dtype for name in first)


@pytest.fixture
def foreign(tiny, monkeypatch):
    """A single file as other tools write it, with no config. The published sizes are shrunk to match."""

    def make(kind, name="model.safetensors", extra=None, metadata=None):
        monkeypatch.setattr(single_file, "CONFIGS", {standins.KINDS[kind][0]: standins.configs(kind, tiny=True)})
        save_file(single_file_tensors(stock_pipeline(tiny(kind)), kind, litter=True) | (extra or {}), name, metadata)
        return name

    return make


@pytest.mark.parametrize("suffix", [".safetensors", ".ckpt"])
@pytest.mark.parametrize("kind", ["sd15", "sd21-v", "sdxl", "miniature"])
def test_a_model_goes_to_one_file_and_back_exactly(tiny, kind, suffix):
    folder = SHORT_NAMES.get(kind) if kind == "miniature" else tiny(kind)
    back = convert(convert(folder, f"one{suffix}"), "back")
    assert exactly(weights(back), weights(folder))
    first, second = stock_pipeline(folder), stock_pipeline(back)
    assert second.scheduler.config.prediction_type == first.scheduler.config.prediction_type
    assert (
        second.tokenizer("A dog!", padding="max_length").input_ids
        == first.tokenizer("A dog!", padding="max_length").input_ids
    )
    assert str(Path(folder).parent).encode() not in Path(f"one{suffix}").read_bytes()


@pytest.mark.parametrize("kind", ["sd15", "sd21-v", "sdxl"])
def test_diffusers_reads_our_single_file(tiny, kind):
    file = convert(tiny(kind), "one.safetensors")
    stock, reader = stock_pipeline(tiny(kind)), StableDiffusionXLPipeline if kind == "sdxl" else StableDiffusionPipeline
    # It tells text encoders apart by their published widths, so at this size it is handed them.
    encoders = {name: part for name, part in stock.components.items() if name.startswith("text_encoder")}
    read = reader.from_single_file(str(file), config=str(tiny(kind)), local_files_only=True, **encoders)
    assert identical(read.unet.state_dict(), stock.unet.state_dict())
    assert identical(read.vae.state_dict(), stock.vae.state_dict())
    names = load_file(file)
    assert names["first_stage_model.decoder.mid.attn_1.q.weight"].ndim == 4
    assert ("v_pred" in names) == (kind == "sd21-v")


@pytest.mark.parametrize("kind", ["sd15", "sd21-base", "sdxl"])
def test_single_files_are_read_and_written_as_the_original_code_names_them(tiny, foreign, kind):
    assert exactly(weights(convert(foreign(kind), "folder", prediction_type="epsilon")), weights(tiny(kind)))
    expected = single_file_tensors(stock_pipeline(tiny(kind)), kind, litter=False)
    assert exactly(load_file(convert(tiny(kind), "ours.safetensors")), expected)


@pytest.mark.parametrize("kind", ["sd15", "sd21-base", "sdxl"])
@pytest.mark.slow
def test_a_file_without_configs_trains_as_its_folder_does(train, tiny, foreign, kind):
    options = {"train_text_encoder": True, "prediction_type": "epsilon", "steps": 1}
    file, folder = train(model=foreign(kind), **options), train(model=tiny(kind), output="b", **options)
    assert metrics(file)[0]["loss"] == pytest.approx(metrics(folder)[0]["loss"], rel=1e-6)
    assert relative_error(result(file).values(), result(folder).values()) < 1e-5


def test_how_v_prediction_is_found(foreign):
    def found(name, **choice):
        return locate(name, ModelChoice(**choice)).noise_schedule

    bare = foreign("sd21-base")
    with pytest.raises(DreamtuneError, match="--prediction-type"):
        convert(bare, "x")
    assert found(bare, prediction_type="v_prediction")["prediction_type"] == "v_prediction"
    assert locate(bare, ModelChoice(prediction_type="v_prediction")).native_resolution == 768
    Path("model.yaml").write_text("model:\n  params:\n    parameterization: 'v'")
    assert found(bare)["prediction_type"] == "v_prediction"
    assert (
        found(foreign("sd21-base", "a.safetensors", metadata={"modelspec.prediction_type": "v"}))["prediction_type"]
        == "v_prediction"
    )
    marked = found(foreign("sdxl", "b.safetensors", extra={"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}))
    assert (marked["prediction_type"], marked["rescale_betas_zero_snr"]) == ("v_prediction", True)


@pytest.mark.windows
def test_a_lightning_checkpoint_loads_without_running_its_code(foreign, tiny, monkeypatch):
    module = types.ModuleType("lightning_like")
    module.ran = []
    exec(
        "class ModelCheckpoint:\n    def __init__(self): self.best = 1\n    def __setstate__(self, "
        "state): ran.append(1)\n"
        "class AttributeDict(dict): pass\ndef hook(): ran.append(1)\n"
        "class Hooked:\n    def __reduce__(self): return hook, ()",
        vars(module),
    )
    monkeypatch.setitem(sys.modules, module.__name__, module)
    content = {
        "state_dict": load_file(foreign("sd15")),
        "callbacks": {module.ModelCheckpoint: {"score": np.float64(0.5), "self": module.ModelCheckpoint()}},
        "hyper_parameters": module.AttributeDict(lr=1, cache=defaultdict(list, a=[1]), hook=module.Hooked()),
    }
    torch.save(content, "lightning.ckpt")
    assert exactly(weights(convert("lightning.ckpt", "folder")), weights(tiny()))
    assert module.ran == []
    assert AutoTokenizer.from_pretrained("folder/tokenizer")("a dog").input_ids == [49406, 320, 1929, 49407]


def test_the_moving_average_is_taken_only_when_asked_for(foreign, tiny, listener):
    plain = load_file(foreign("sd15"))
    prefix = "model.diffusion_model."
    average = {
        "model_ema.diffusion_model" + name[len(prefix) :].replace(".", ""): t + 1
        for name, t in plain.items()
        if name.startswith(prefix)
    }
    file = foreign("sd15", "both.safetensors", extra=average)
    assert exactly(weights(dreamtune.convert(file, "plain", reporter=listener)), weights(tiny()))
    assert "The plain ones are used" in listener.said
    assert torch.equal(
        weights(convert(file, "average", ema=True))["unet.conv_in.bias"], weights(tiny())["unet.conv_in.bias"] + 1
    )


@pytest.mark.parametrize("form", ["folder", "pipeline", "file"])
@pytest.mark.slow
def test_a_replacement_vae_is_trained_with_and_saved(train, tiny, form):
    other = stock_pipeline(tiny())
    other.vae.encoder.conv_in.bias.data += 1
    other.save_pretrained("other")
    vae = {"folder": "other/vae", "pipeline": "other", "file": "vae.pt"}[form]
    whole = load_file(convert("other", "other.safetensors"))
    torch.save(
        {
            "state_dict": {
                name.removeprefix("first_stage_model."): t for name, t in whole.items() if "first_stage" in name
            }
        },
        "vae.pt",
    )
    run = train(model=tiny(), vae=vae, method="full", steps=1)
    assert identical(
        weights(run / "model"), weights(train(model="other", method="full", steps=1, output="b") / "model")
    )


def test_a_file_without_a_vae_takes_the_one_that_is_given(foreign, tiny):
    tensors = load_file(foreign("sd15"))
    save_file({name: t for name, t in tensors.items() if "first_stage" not in name}, "bare.safetensors")
    with pytest.raises(DreamtuneError, match=r"holds no VAE\. Give one with --vae"):
        convert("bare.safetensors", "x")
    for number, vae in enumerate([str(tiny() / "vae"), "model.safetensors"]):
        assert exactly(weights(convert("bare.safetensors", f"whole-{number}", vae=vae)), weights(tiny()))


@pytest.mark.slow
def test_a_kohya_command_takes_a_file_without_a_vae_too(foreign, tiny, photos, listener):
    tensors = load_file(foreign("sd15"))
    save_file({name: t for name, t in tensors.items() if "first_stage" not in name}, "bare.safetensors")
    shutil.copytree(photos, "img/1_sks dog")
    common = "train_network.py --train_data_dir=img --network_module=networks.lora --max_train_steps=2 --resolution=64"
    for output, model in {
        "whole": ["model.safetensors"],
        "bare": ["bare.safetensors", "--vae", tiny() / "vae"],
    }.items():
        words = [*common.split(), "--output_dir", output, "--pretrained_model_name_or_path", *model]
        dreamtune.run_script(words, reporter=listener)
    whole, bare = (load_file(f"{output}/last.safetensors") for output in ("whole", "bare"))
    assert relative_error(bare.values(), whole.values()) < 1e-5


def test_both_spellings_of_sdxls_text_projection_give_what_open_clip_computes(foreign):
    tensors = load_file(foreign("sdxl"))
    name = "conditioner.embedders.1.model.text_projection"
    matrix = tensors.pop(name)
    save_file(tensors | {f"{name}.weight": matrix.T.contiguous()}, "linear.safetensors")
    pooled = torch.randn(2, 16)
    assert relative_error(pooled @ matrix.T, pooled @ matrix) > 0.5
    for file in ("model.safetensors", "linear.safetensors"):
        encoder = load_network(locate(file), "text_encoder_2", torch.float32)
        assert relative_error(encoder.text_projection(pooled), pooled @ matrix) < 1e-6


@pytest.mark.parametrize(("marker", "name"), [("edm_mean", "Playground 2.5"), ("edm_vpred.sigma_max", "CosXL")])
def test_a_file_with_an_edm_schedule_is_refused_by_name(foreign, marker, name):
    file = foreign("sdxl", extra={marker: torch.ones(1)})
    for prediction in (None, "v_prediction"):
        with pytest.raises(DreamtuneError, match=name):
            locate(file, ModelChoice(prediction_type=prediction))


@pytest.mark.parametrize(
    ("scheduler", "vae", "name"),
    [
        (lambda usual: diffusers.EDMDPMSolverMultistepScheduler(), {}, "Playground 2.5"),
        (lambda usual: diffusers.EDMDPMSolverMultistepScheduler.from_config(usual.config), {}, "Playground 2.5"),
        (lambda usual: usual, {"latents_mean": [-1.7, 0.9, 0.3, 0.3]}, "Playground 2.5"),
        (lambda usual: diffusers.EDMEulerScheduler(prediction_type="v_prediction"), {}, "CosXL"),
    ],
)
def test_a_folder_with_an_edm_schedule_is_refused_by_name(tiny, scheduler, vae, name):
    folder = shutil.copytree(tiny("sdxl"), Path("edm"))
    scheduler(diffusers.DDIMScheduler.from_pretrained(folder / "scheduler")).save_pretrained(folder / "scheduler")
    config = folder / "vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | vae))
    with pytest.raises(DreamtuneError, match=name):
        locate("edm", ModelChoice(vae=str(tiny("sdxl") / "vae")))


@pytest.fixture
def lora(trainer, tiny):
    def make(kind="sd15", **options):
        ours = trainer(model=tiny(kind), train_text_encoder=True, steps=1, **options)
        randomise_up_weights(ours.step.weights)
        return ours.train()[0]

    return make


def fused(folder, file, strength=1.0):
    pipeline = stock_pipeline(folder)
    pipeline.load_lora_weights(Path(file).parent, weight_name=Path(file).name)
    pipeline.fuse_lora(lora_scale=strength)
    pipeline.unload_lora_weights()
    networks = {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
    return {
        f"{part}.{name.removeprefix('text_model.')}": t
        for part in networks
        for name, t in networks[part].state_dict().items()
    }


def difference(first, second):
    return max((first[name] - second[name]).abs().max() for name in second)


@pytest.mark.parametrize("kind", ["sd15", "sdxl"])
@pytest.mark.slow
def test_kohya_and_diffusers_layouts_round_trip_and_merge_as_diffusers_does(lora, tiny, kind):
    file = lora(kind, layers="transformer", alpha=3)
    theirs = convert(file, "folder") / "pytorch_lora_weights.safetensors"
    assert exactly(load_file(convert("folder", "back.safetensors")), load_file(file))
    expected = fused(tiny(kind), file, 0.5)
    assert difference(expected, weights(tiny(kind))) > 1e-3
    assert difference(fused(tiny(kind), theirs, 0.5), expected) < 1e-6
    assert difference(weights(convert(tiny(kind), "merged", lora=theirs, strength=0.5)), expected) < 1e-6
    assert (
        difference(weights(convert(convert(file.parent, "run.ckpt", merge=True, strength=0.5), "run-folder")), expected)
        < 1e-6
    )


@pytest.mark.parametrize("layers", ["attention", "attention-geglu"])
def test_cloneofsimos_layouts_round_trip(lora, layers):
    file = lora(layers=layers, rank=4)
    assert exactly(load_file(convert(convert(file, "a.pt"), "a.safetensors")), load_file(file))
    assert len(torch.load("a.text_encoder.pt")) == 24
    convert(file, "b.safetensors", layout="cloneofsimo")
    assert exactly(load_file(convert("b.safetensors", "c.safetensors")), load_file(file))
    with safe_open("b.safetensors", "pt") as opened:
        assert ("GEGLU" in json.loads(opened.metadata()["unet"]), opened.metadata()["unet:127:rank"]) == (
            "geglu" in layers,
            "4",
        )


def test_cloneofsimos_order_before_diffusers_0_15_is_recognised(lora):
    file = lora(layers="attention-geglu", rank=4, alpha=8)
    listed = torch.load(convert(file, "new.pt"))
    order = [9 * block + layer for block in range(16) for layer in (0, 1, 2, 3, 8, 4, 5, 6, 7)]
    torch.save([torch.nn.Parameter(listed[2 * index + half]) for index in order for half in (0, 1)], "old.pt")
    expected = read_lora([file])
    for layer_id, layer in read_lora([Path("old.pt")]).items():
        assert torch.equal(layer.up * layer.scale, expected[layer_id].up * 2)


def test_diffusers_older_spellings_are_read():
    layer = "down_blocks.0.attentions.0.transformer_blocks.0.attn1"
    text = "text_encoder.text_model.encoder.layers.0.self_attn"
    spellings = {
        f"{layer}.processor.to_out_lora.%s.weight": ("unet", f"{layer}.to_out.0"),
        f"unet.{layer}.processor.to_q_lora.%s.weight": ("unet", f"{layer}.to_q"),
        f"{text}.to_out_lora.%s.weight": ("text_encoder", "encoder.layers.0.self_attn.out_proj"),
    }
    save_file({key % role: torch.ones(2, 2) for key in spellings for role in ("down", "up")}, "old.safetensors")
    assert read_lora([Path("old.safetensors")]).keys() == set(spellings.values())


@pytest.mark.parametrize(("kind", "family"), [("sd15", "sd1"), ("sdxl", "sdxl")])
def test_every_layer_of_a_unet_is_found_again_from_its_kohya_name(kind, family):
    with torch.device("meta"):
        unet = standins.network("unet", standins.configs(kind)["unet"])
    places = [
        ("unet", path)
        for path, module in unet.named_modules()
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d) and "block" in path
    ]
    tensors = {
        f"{kohya.layer_name(place, family)}.lora_{role}.weight": torch.ones(1, 1)
        for place in places
        for role in ("down", "up")
    }
    assert list(kohya.from_tensors(tensors)) == places


@pytest.mark.slow
def test_training_goes_on_from_a_lora_at_the_strength_it_had(lora, train, tiny):
    file = convert(lora(rank=2, alpha=5, layers="transformer"), "start") / "pytorch_lora_weights.safetensors"
    before, after = (
        load_file("run/lora.safetensors"),
        result(train(model=tiny(), start_from=file, train_text_encoder=True, lr=1e-9, output="b")),
    )
    assert before.keys() == after.keys()
    assert relative_error([after[name] for name in before], before.values()) < 1e-7
    generated = [
        dreamtune.sample(source, prompt=PROMPT, steps=2, output="out", reporter=dreamtune.Reporter(), **extra)[0]
        for source, extra in (("run", {}), (tiny(), {"lora": file}))
    ]
    assert Image.open(generated[0]).tobytes() == Image.open(generated[1]).tobytes()


def header(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def trained_tensors(path, method):
    """Those of a LoRA's file or of a model's folder."""
    return weights(path) if method == "full" else load_file(path)


def result_of(run, method):
    return trained_tensors(run / ("model" if method == "full" else "lora.safetensors"), method)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_checkpoint_converts_to_what_a_run_of_that_length_gives(train, method):
    short = result_of(train(method=method, steps=1, output="short"), method)
    run = train(method=method, steps=2, checkpoint_every=1)
    assert not identical(result_of(run, method), short)
    target = convert(run, "early" if method == "full" else "early.safetensors", checkpoint=1, dtype="fp32")
    assert identical(trained_tensors(target, method), short)
    whole = convert(run, "whole.safetensors", checkpoint=1, merge=method == "lora")
    assert identical(load_file(whole), load_file(convert("short", "short.safetensors", merge=method == "lora")))
    assert header(whole)["dreamtune.step"] == "1"
    with pytest.raises(DreamtuneError, match="no checkpoint of step 7"):
        convert(run, "none.safetensors", checkpoint=7)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_that_was_extended_and_stopped_says_which_step_it_converts(train, listener, method):
    run = train(method=method, steps=1)
    finished = load_file(convert(run, "finished.safetensors"))
    at_step(listener, 2, Path("run/STOP").touch)
    with pytest.raises(Stopped):
        train(method=method, steps=9)
    sources = [run, run / ("model" if method == "full" else "lora.safetensors")]
    for number, source in enumerate(sources):
        listener.said = ""
        file = dreamtune.convert(source, f"{number}.safetensors", reporter=listener)
        assert "result is step 1, the last of 1. Training has since reached step 3" in listener.said
        assert identical(load_file(file), finished)
        assert header(file)["dreamtune.step"] == "1"
    listener.said = ""
    latest = dreamtune.convert(run, "latest.safetensors", checkpoint=3, reporter=listener)
    assert "Training has since" not in listener.said
    assert not identical(load_file(latest), finished)
    assert header(latest)["dreamtune.step"] == "3"


def test_wrong_files_are_explained_and_nothing_is_written(lora, tiny):
    file = lora(layers="transformer")
    Path("cut.ckpt").write_bytes(convert(tiny(), "whole.ckpt").read_bytes()[:9000])
    Path("page.ckpt").write_text("<html>Log in to download</html>")
    save_file(
        load_file(file) | {"lora_unet_mid_block_attentions_0_proj_in.dora_scale": torch.ones(1)}, "dora.safetensors"
    )
    for source, target, options, message in [
        (file, "x.pt", {}, "cloneofsimo's layout holds"),
        (file, "whole.ckpt", {}, "already exists"),
        (file, "x.gguf", {}, "no format .gguf"),
        ("cut.ckpt", "x", {}, "damaged"),
        ("page.ckpt", "x", {}, "damaged"),
        ("dora.safetensors", "x.ckpt", {}, "dora_scale of"),
        ("miniature", "x", {"lora": file}, "made for another model"),
        (tiny(), "x", {"ema": True}, "no moving average"),
    ]:
        with pytest.raises(DreamtuneError, match=message):
            convert(source, target, **options)
    assert not list(Path().glob("x*")) + list(Path().rglob(".draft*"))
    with pytest.raises(DreamtuneError, match="a LoRA, not a base model"):
        locate(str(file))
