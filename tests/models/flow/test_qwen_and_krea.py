"""What the table's tests do not reach of Qwen-Image, its editing models and Krea 2."""

import json
import shutil

import pytest
import torch
from diffusers import Krea2Transformer2DModel
from safetensors.torch import load_file

from dreamtune import DreamtuneError
from dreamtune.formats.pipeline import index_without_extras
from dreamtune.models.registry import open_model
from dreamtune.models.sources.locate import locate
from dreamtune.runtime.device import Runtime
from tests.helpers import distance, photo, relative_error
from tests.models.flow.stock import stock_class
from tests.models.flow.test_against_diffusers import SIZE, sample

pytestmark = pytest.mark.slow


def opened(folder, precision="fp32"):
    return open_model(locate(str(folder)), Runtime(torch.device("cpu"), precision))


@pytest.fixture
def variant(tiny_flow, tmp_path):
    """Returns a copy of a family's tiny pipeline, with changes to its index and to its transformer's config."""

    def copy(family, index=None, config=None):
        folder = shutil.copytree(tiny_flow(family), tmp_path / "variant")
        for name, changes in {"model_index.json": index, "transformer/config.json": config}.items():
            (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | (changes or {})))
        return folder

    return copy


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen_image", "krea2"])
def test_a_caption_that_is_too_long_is_cut_as_the_pipeline_cuts_it(family, tiny_flow, stock):
    caption = "a red dog, " * 100
    found = stock.comparable(opened(tiny_flow(family)).encode_prompts([caption]))
    assert relative_error(found["text"], stock.text(caption)["text"]) < 1e-4


@torch.no_grad()
def test_2509_is_known_by_its_pipeline_and_edits_as_that_does(variant):
    folder = variant("qwen_image_edit", config={"zero_cond_t": False})
    model = opened(folder)
    stock = stock_class("qwen_image_edit")(folder)
    references = [photo((48, 80), 1)]  # an odd number of tokens each way, and taller than the noisy image
    noisy = torch.randn(1, 4, 6, 6)
    time = torch.tensor([0.3])
    conditioning = model.encode_instruction("a dog", references)
    conditioning["references"] = stock.latents(stock.pipeline.image_processor.preprocess(references))[None]
    expected = stock.velocity(noisy, time, "a dog", references)
    assert relative_error(model.predict(noisy, time, conditioning), expected) < 1e-5


@pytest.mark.parametrize(
    ("index", "config", "message"),
    [
        ({"_class_name": "QwenImageEditPipeline"}, {}, "first Qwen-Image-Edit.*2509"),
        ({"_class_name": "QwenImageLayeredPipeline"}, {"use_layer3d_rope": True}, "in layers"),
    ],
)
def test_qwen_images_other_relatives_are_refused(variant, index, config, message):
    with pytest.raises(DreamtuneError, match=message):
        locate(str(variant("qwen_image", index, config)))


def test_the_tiny_encoder_has_the_older_names_of_the_published_one(tiny_flow):
    names = load_file(tiny_flow("qwen_image_edit") / "text_encoder" / "model.safetensors")
    assert {"visual.patch_embed.proj.weight", "model.layers.0.mlp.up_proj.weight"} <= names.keys()


def test_krea_turbo_generates_in_8_steps_at_one_shift(variant):
    folder = variant("krea2", {"is_distilled": True})
    expected = stock_class("krea2")(folder).image("a dog", steps=8, guidance=1, size=SIZE, seed=1)
    assert distance(sample(folder, prompt="a dog", seed=1), expected) < 0.02


@torch.no_grad()
def test_kreas_norms_are_as_exact_in_bf16_as_diffusers_which_keeps_them_in_fp32(tiny_flow):
    folder = tiny_flow("krea2")
    stock = Krea2Transformer2DModel.from_pretrained(folder / "transformer", dtype=torch.bfloat16).final_layer.norm
    ours = opened(folder, "bf16").network("transformer").final_layer.norm
    assert (ours.weight.dtype, stock.weight.dtype) == (torch.bfloat16, torch.float32)
    stock.weight.copy_(ours.weight)
    hidden = torch.randn(50, 32).bfloat16()
    assert torch.equal(ours(hidden), stock(hidden))


def test_all_of_kreas_linear_layers_learn_with_dropout_and_diffusers_loads_them(train, tiny_flow, captioned):
    folder = tiny_flow("krea2")
    run = train(data=captioned, model=folder, resolution=64, layers="all", dropout=0.1, batch_size=2, steps=2)
    stock = stock_class("krea2")(folder)
    linears = [layer for layer in stock.transformer.modules() if isinstance(layer, torch.nn.Linear)]
    stock.load_lora(run / "lora.safetensors")
    ups = [weight for name, weight in stock.transformer.named_parameters() if "lora_B" in name]
    assert len(ups) == len(linears)
    assert all(up.any() for up in ups)


def test_a_copy_of_krea_reads_the_same_layers_of_its_encoder(tiny_flow):
    assert index_without_extras(locate(str(tiny_flow("krea2"))))["text_encoder_select_layers"] == [1, 3, 5]
