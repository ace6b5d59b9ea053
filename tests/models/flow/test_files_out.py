"""The files that a flow family's run writes hold what was trained, for ComfyUI, for diffusers and for dreamtune."""

import json
import re
import shlex
import shutil
from pathlib import Path
from textwrap import dedent
from unittest.mock import patch

import pytest
import torch
from diffusers.loaders import single_file_utils
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import Qwen2Tokenizer

import dreamtune
from dreamtune import DreamtuneError
from dreamtune.cli import main
from dreamtune.models.sources.loading import stored_weights
from dreamtune.models.table import FAMILIES as ROWS
from dreamtune.report.usage import usage
from dreamtune.run import keeping
from dreamtune.run.folder import RunFolder
from dreamtune.run.model_card import ModelCard
from dreamtune.run.state import read_status
from dreamtune.tensors.unmapped import read_metadata
from tests.helpers import contents, distance, identical, photo, relative_error, result
from tests.models.flow import comfy_lora
from tests.models.flow.stock import stock_class
from tests.models.flow.stock.anima import with_torchvision
from tests.models.flow.test_comfy_files import files_of, located  # noqa: F401

QUIET = {"reporter": dreamtune.Reporter()}
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
SLOW = pytest.mark.slow


def trained_weights(run, base, scale):
    """The adapted layers' weights, worked out from the last checkpoint's state."""
    state = load_file(max(run.glob("checkpoints/*/state.safetensors")))
    roles = {key.removeprefix("weights/transformer."): value for key, value in state.items() if "weights/" in key}
    weights = {}
    for path in {key.rpartition(".")[0] for key in roles}:
        down, up, outer, magnitude = (roles.get(f"{path}.{role}") for role in ("down", "up", "outer", "magnitude"))
        change = down if up is None else scale * up @ down
        weight = base[f"{path}.weight"] + (change if outer is None else torch.kron(outer, change))
        if magnitude is not None:
            weight *= magnitude[:, None] / weight.norm(dim=1, keepdim=True)
        weights[f"{path}.weight"] = weight
    return weights


def assert_same_change(found, expected, base):
    found, expected = ([weights[name] - base[name] for name in expected] for weights in (found, expected))
    assert relative_error(found, expected) < 1e-4


def instructions(run):
    folder = RunFolder(run)
    return usage(folder, folder.settings(), read_status(folder).result)


def run_program(code, family):
    """Some pipelines need torchvision, and these tests do without. They get the stand-ins that their oracles have."""
    if family in ("qwen_image_edit", "qwen_image_21"):
        code = re.sub(r"diffusers\.\w+\.from_pretrained", "from_oracle", code)
    names = {"from_oracle": lambda folder, **_: stock_class(family)(Path(folder)).pipeline}
    as_processor = patch.object(Qwen2Tokenizer, "tokenizer", property(lambda self: self), create=True)  # for FLUX.3
    with with_torchvision(), as_processor, patch.object(pipeline_qwenimage_edit_plus, "VAE_IMAGE_SIZE", 96 * 64):
        exec(code, names)
    return names


def assert_generates_what_sample_does(code, run, family):
    """Runs a program for diffusers, but small, seeded, in fp32 and on the CPU."""
    steps = f"num_inference_steps={ROWS[family].sampling.steps}"
    assert steps in code
    small = "num_inference_steps=2, width=96, height=64, generator=torch.Generator().manual_seed(1)"
    photo((96, 64)).save("reference-1.png")
    names = run_program(code.replace(steps, small).replace("bfloat16", "float32").replace("cuda", "cpu"), family)
    options = {"steps": 2, "seed": 1, "resolution": 96, "height": 64, "precision": "fp32", "device": "cpu"}
    prompt = code.partition("prompt='")[2].partition("'")[0]
    reference = ["reference-1.png"] if "references" in names else []
    (file,) = dreamtune.sample(run, prompt=prompt, reference=reference, output="images", **options, **QUIET)
    image = Image.alpha_composite(Image.new("RGBA", (96, 64), "white"), names["image"].convert("RGBA"))
    assert distance(Image.open(file), image.convert("RGB")) < (0.5 if names["image"].mode == "RGBA" else 0.02)


def check_adapter(train, options, family, method):
    options |= {"method": method, "rank": 3, "alpha": 2, "lr": 0.05, "steps": 2}
    run = train(**options)
    base = load_file(options["model"] / WEIGHTS)
    trained = trained_weights(run, base, 2 / 3)

    in_comfyui = comfy_lora.patched(family, base, result(run))
    assert in_comfyui.keys() >= trained.keys()  # a layer that no prediction depends on is not in the state
    assert_same_change(in_comfyui, {name: trained.get(name, base[name]) for name in in_comfyui}, base)

    dreamtune.convert(run, "merged", merge=True, **QUIET)
    assert_same_change(load_file(Path("merged", WEIGHTS)), trained, base)
    (step,) = instructions(run)["diffusers"]
    assert_generates_what_sample_does(step.code, run, family)

    shutil.copy(run / "lora.safetensors", "alone.safetensors")
    dreamtune.convert("alone.safetensors", "copy.safetensors", **QUIET)
    assert identical(load_file("copy.safetensors"), result(run))
    return run, base, trained


@pytest.mark.parametrize("method", ["dora", pytest.param("lokr", marks=SLOW)])
def test_comfyui_diffusers_and_dreamtune_all_read_the_trained_adapter(train, options, family, method):
    check_adapter(train, options, family, method)


@SLOW
@pytest.mark.parametrize(("family", "method"), [("klein", "lora"), ("anima", "dora"), ("z_image", "lokr")])
def test_a_run_starts_from_our_file_with_the_trained_weights_and_alpha(train, options, family, method):
    run, base, trained = check_adapter(train, options, family, method)
    again = train(**options | {"start_from": run, "output": "again", "steps": 1, "lr": 1e-9})
    assert RunFolder(again).settings().alpha == pytest.approx(2)
    assert_same_change(trained_weights(again, base, 2 / 3), trained, base)


@pytest.mark.parametrize("family", ["klein"])
def test_the_header_the_card_and_the_refusals_of_a_lora(train, options, family):
    run = train(**options, lr=0.05, steps=1)
    header = read_metadata(run / "lora.safetensors")
    assert header["modelspec.architecture"].startswith("Flux.2-klein")
    assert not any(word in json.dumps(header) for word in ("epsilon", "Stability", "ss_v2", "clip_skip"))
    steps = instructions(run)
    assert list(steps) == ["ComfyUI", "diffusers"]
    assert "LoraLoaderModelOnly" in steps["ComfyUI"][1].words

    settings = RunFolder(run).settings()
    card = ModelCard(str(run), run / "lora.safetensors", settings, ROWS[family], str(options["model"]), ["a dog"])
    assert_generates_what_sample_does(dedent(card.text().partition("applies.\n\n")[2]), run, family)

    for target, more in [("x.pt", {}), ("x.safetensors", {"layout": "cloneofsimo"})]:
        with pytest.raises(DreamtuneError, match="klein is not written in the cloneofsimo layout"):
            dreamtune.convert(run, target, **more, **QUIET)
    with pytest.raises(DreamtuneError, match=r"not written as \.ckpt"):
        dreamtune.convert(run, "x.ckpt", merge=True, **QUIET)


@SLOW
def test_a_full_fine_tune_loads_in_diffusers_and_holds_the_frozen_networks_as_they_were(train, options, family):
    base = Path(shutil.copytree(options["model"], "base")).absolute()
    encoder = base / "text_encoder/model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(encoder).items()}, encoder, {"format": "pt"})
    run = train(**options | {"model": base, "method": "full", "layers": None, "lr": 0.01, "steps": 1})
    written = contents(run / "model")
    for name, digest in contents(base).items():
        if name.endswith(".safetensors"):
            assert (written[name] == digest) == (name != WEIGHTS)
    dreamtune.convert(run, "from-checkpoint", checkpoint=1, **QUIET)
    assert contents(Path("from-checkpoint")) == written

    shutil.rmtree(base)  # so that nothing can come from there
    assert identical(stock_class(family)(run / "model").transformer.state_dict(), result(run))
    assert not any(str(options["model"]) in path.read_text() for path in run.glob("model/**/*.json"))
    (step,) = instructions(run)["diffusers"]
    assert_generates_what_sample_does(step.code, run, family)


@SLOW
@pytest.mark.parametrize("family", ["klein"])
@pytest.mark.parametrize("method", ["dora", "full"])
def test_keeping_a_checkpoint_gives_the_result_that_training_to_it_does(train, options, method):
    options |= {"method": method, "layers": None, "schedule": "constant", "checkpoint_every": 1}
    short = train(**options, steps=1, output="short")
    name = "model" if method == "full" else "lora.safetensors"
    Path("kept").mkdir()
    keeping._export(RunFolder(train(**options, steps=2)), 1, name, Path("kept", name))
    assert identical(result(Path("kept")), result(short))
    assert contents(Path("kept/model")) == contents(short / "model")


CONVERTERS = {"klein": "flux2", "flux1": "flux", "sd35": "sd3", "anima": "cosmos", "qwen_image_21": "qwen_image21"}


def test_diffusers_converter_turns_the_single_file_back_into_the_transformer(family, tiny_flow, monkeypatch):
    if family == "flux3":
        with pytest.raises(DreamtuneError, match=r"cannot write FLUX\.3 klein as a single file"):
            dreamtune.convert(tiny_flow(family), "x.safetensors", **QUIET)
        return
    tensors = load_file(dreamtune.convert(tiny_flow(family), "x.safetensors", **QUIET))
    if family == "anima":
        conditioner = load_file(tiny_flow(family) / "text_conditioner/diffusion_pytorch_model.safetensors")
        assert identical({name: tensors.pop(f"llm_adapter.{name}") for name in conditioner}, conditioner)
    if family in ("qwen_image", "qwen_image_edit"):  # whose names are diffusers'
        config = json.loads((tiny_flow(family) / "transformer/config.json").read_text())
        assert (tensors.pop("__index_timestep_zero__", None) is not None) == config["zero_cond_t"]
    else:
        if family == "flux1":  # its converter has the published width built in
            split = torch.split
            monkeypatch.setattr(torch, "split", lambda x, sizes, dim: split(x, [size // 96 for size in sizes], dim))
        names = set(tensors)
        convert = f"convert_{CONVERTERS.get(family, family)}_transformer_checkpoint_to_diffusers"
        tensors = getattr(single_file_utils, convert)(tensors)
        assert names != set(tensors)
    assert identical(tensors, load_file(tiny_flow(family) / WEIGHTS))


@SLOW
def test_a_run_on_separate_files_is_merged_for_diffusers_and_for_comfyui(train, options, family, files_of):  # noqa: F811
    files = files_of(family)
    run = train(**options | files, lr=0.05, steps=1)
    command, program = instructions(run)["diffusers"]
    main(shlex.split(command.code)[1:])
    if family != "krea2":  # its tiny text encoder lacks the published one's layers, which no file can say
        assert_generates_what_sample_does(program.code, run, family)
    if family != "flux3":
        source = located(files, model=dreamtune.convert(run, "x.safetensors", merge=True, **QUIET))
        (merged,) = Path().glob(f"*-merged/{WEIGHTS}")
        assert identical(dict(stored_weights(source, "transformer")), load_file(merged))
