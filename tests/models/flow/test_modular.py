"""Pipelines that have only modular_model_index.json, and what only Anima, FLUX.3 and Qwen-Image 2.1 have."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from dreamtune import DreamtuneError
from dreamtune.hub.repository import MODULAR_INDEX, folder
from dreamtune.models.registry import open_model
from dreamtune.models.sources.index import check_places
from dreamtune.models.sources.locate import locate
from dreamtune.runtime.device import Runtime
from tests.helpers import relative_error
from tests.models.flow.test_variants import prediction_error

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture(params=["anima"])
def family(request):
    return request.param


@pytest.fixture
def copy(family, tiny_flow, tmp_path):
    return shutil.copytree(tiny_flow(family), tmp_path / "copy")


def change(file, **entries):
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))


def list_vae(pipeline, home, subfolder):
    kind = ["diffusers", "AutoencoderKLQwenImage"]
    spec = {"type_hint": kind, "pretrained_model_name_or_path": home, "subfolder": subfolder}
    change(pipeline / MODULAR_INDEX, vae=[*kind, spec])


def test_a_copy_uses_its_own_parts_and_says_so_on_the_hub(copy):
    list_vae(copy, "someone/else", "vae")
    source = locate(str(copy))
    assert source.parts["vae"].paths()[0].parent == copy / "vae"
    assert not source.notes
    assert "someone/else" not in str(source.index)
    (note,) = check_places(replace(folder(copy), hub_id="me/mine"), ("vae",))
    assert "someone/else" in note
    assert not check_places(replace(folder(copy), hub_id="someone/else"), ("vae",))


@pytest.mark.parametrize("subfolder", ["vae", "better_vae"])
def test_a_part_that_lies_elsewhere_is_refused(copy, subfolder):
    list_vae(copy, "someone/else", subfolder)
    if subfolder == "vae":
        shutil.rmtree(copy / "vae")
    with pytest.raises(DreamtuneError, match=f"takes its vae from someone/else/{subfolder}"):
        locate(str(copy))


def test_cosmos_is_refused_though_it_has_animas_transformer(copy):
    change(
        copy / MODULAR_INDEX, _class_name="Cosmos2VideoToWorldPipeline", text_encoder=["transformers", "T5EncoderModel"]
    )
    with pytest.raises(DreamtuneError, match="is a Cosmos2VideoToWorldPipeline without a Qwen3Model"):
        locate(str(copy))


def test_animas_conditioner_and_second_tokenizer_are_in_every_digest(copy):
    def digests():
        source = locate(str(copy))
        return source.identity(), open_model(source, Runtime(CPU, "fp32")).text_key()

    seen = [*digests()]
    file = copy / "text_conditioner" / "diffusion_pytorch_model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(file).items()}, file)
    seen += digests()
    change(copy / "t5_tokenizer" / "tokenizer_config.json", model_max_length=500)
    seen += digests()
    assert len(set(seen)) == 6


def test_animas_conditioner_is_released_before_training(trainer, options):
    assert set(trainer(**options).model.loaded) == {"transformer"}


@torch.no_grad()
def test_anima_takes_images_beyond_the_positions_in_its_config(family, tiny_flow):
    model = open_model(locate(str(tiny_flow(family))), Runtime(CPU, "fp32"))
    noisy = torch.randn(1, *model.latent_shape((2304, 16)))
    assert model.predict(noisy, torch.tensor(0.5), model.encode_prompts(["a dog"])).shape == noisy.shape


@pytest.mark.parametrize("family", ["flux3"])
def test_the_distilled_flux3_is_refused(copy, train):
    change(copy / "transformer" / "config.json", flow_map=True)
    with pytest.raises(DreamtuneError, match=r"distilled FLUX\.3.*--model flux3-klein"):
        train(model=copy)


@pytest.mark.parametrize("family", ["flux3"])
def test_flux3s_reference_blocks_are_fine_tuned_only_in_an_edit(trainer, options, captioned):
    options |= {"method": "full", "layers": None}
    plain = set(trainer(**options).step.weights)
    editing = set(trainer(**options, references=[shutil.copytree(captioned, "before")], output="edit").step.weights)
    assert editing - plain == {name for name in editing if ".image_cond." in name} != set()


@pytest.mark.parametrize("family", ["qwen_image_21"])
@pytest.mark.parametrize(
    ("file", "entries", "reason"),
    [
        ("model_index.json", {"sample_sigmas": [1, 0.5]}, "is distilled"),
        ("transformer/config.json", {"causal_condition": False}, "without causal_condition"),
    ],
)
def test_a_qwen_image_21_that_would_be_run_wrongly_is_refused(copy, file, entries, reason):
    change(copy / file, **entries)
    with pytest.raises(DreamtuneError, match=reason):
        locate(str(copy))


@pytest.mark.parametrize("family", ["qwen_image_21"])
@torch.no_grad()
def test_padding_does_not_move_qwen_image_21s_image(family, tiny_flow, stock):
    model = open_model(locate(str(tiny_flow(family))), Runtime(CPU, "fp32"))
    prompts = ["", "a dog that runs over a green meadow"]
    assert len(set(map(model.text_length, prompts))) == 1
    assert prediction_error(model, stock, prompts) < 1e-5


@pytest.mark.filterwarnings("error:Mismatch dtype")
@pytest.mark.parametrize("family", ["anima", "flux3", "qwen_image_21"])
@torch.no_grad()
def test_bf16_predicts_nearly_what_fp32_does(family, tiny_flow):
    predictions = []
    for precision in ("bf16", "fp32"):
        model = open_model(locate(str(tiny_flow(family))), Runtime(CPU, precision))
        noisy = torch.randn(1, *model.latent_shape((96, 64)), generator=torch.Generator().manual_seed(0))
        predictions.append(model.predict(noisy, torch.tensor(0.5), model.encode_prompts(["a dog"])))
    assert relative_error(*predictions) < 0.03
