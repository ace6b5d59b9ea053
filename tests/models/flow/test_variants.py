"""What only Z-Image, FLUX.1 and SD 3 have: their variants, their padding, their guidance and their unused weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dreamtune import DreamtuneError
from dreamtune.models.family import Sampling
from dreamtune.models.registry import open_model
from dreamtune.models.sources.locate import locate
from dreamtune.runtime.device import Runtime
from tests.helpers import distance, relative_error
from tests.models.flow.stock import stock_class
from tests.models.flow.test_against_diffusers import SIZE, sample

pytestmark = pytest.mark.slow


def opened(folder, precision="fp32"):
    return open_model(locate(str(folder)), Runtime(torch.device("cpu"), precision))


@pytest.fixture
def changed(tiny_flow, tmp_path):
    """Returns a copy of a family's pipeline, with these entries in one of its JSON files."""

    def copy(family, file, **entries):
        folder = shutil.copytree(tiny_flow(family), tmp_path / "changed")
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | entries))
        return folder

    return copy


@torch.no_grad()
def prediction_error(model, stock, prompts, size=SIZE):
    """Returns the greatest error of a batch's predictions, against the pipeline's for each alone."""
    noisy = torch.randn(len(prompts), *model.latent_shape(size), generator=torch.Generator().manual_seed(0))
    times = torch.tensor([0.25, 0.75])[: len(prompts)]
    ours = model.predict(noisy, times, model.encode_prompts(prompts))
    expected = [stock.velocity(noisy[[index]], times[[index]], prompt)[0] for index, prompt in enumerate(prompts)]
    return max(map(relative_error, ours, expected))


@pytest.mark.parametrize("size", [(128, 64), (112, 96), (64, 16 * 75)], ids=["32 tokens", "42 tokens", "300 tokens"])
@pytest.mark.parametrize("family", ["z_image"])
def test_z_image_pads_text_and_image_as_its_pipeline_does(family, tiny_flow, stock, size):
    model = opened(tiny_flow(family))
    filling = "x" * (32 - stock.text("")["text"].shape[1])
    assert (model.text_length(filling), model.text_length(filling + "x")) == (32, 64)
    for prompts in (["a", filling], [filling + "x"], ["a dog " * 100]):
        assert prediction_error(model, stock, prompts, size) < 1e-4


@pytest.mark.parametrize("family", ["flux1", "sd35"])
def test_a_text_beyond_clips_and_t5s_limits_is_cut_as_the_pipeline_cuts_it(family, tiny_flow, stock):
    assert prediction_error(opened(tiny_flow(family)), stock, ["a dog, " * 100]) < 1e-4


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("family", ["z_image", "flux1", "sd35"])
def test_half_precision_predicts_nearly_what_fp32_does(family, tiny_flow, stock, precision):
    model = opened(tiny_flow(family), precision)
    assert 0 < prediction_error(model, stock, ["a dog"]) < 0.1


@pytest.mark.parametrize("family", ["flux1"])
def test_a_t5_whose_activations_pass_the_range_of_fp16_still_encodes(family, tiny_flow, stock, changed):
    folder = changed(family, "text_encoder_2/config.json", tie_word_embeddings=False)
    file = folder / "text_encoder_2" / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    weights.pop("encoder.embed_tokens.weight", None)  # the published files have it only as "shared"
    for layer in ("wi_1", "wo"):
        weights[f"encoder.block.0.layer.1.DenseReluDense.{layer}.weight"] *= 1e4
    save_file(weights, file, {"format": "pt"})
    expected = stock_class(family)(folder).text("a dog")["text"]
    assert relative_error(opened(folder, "fp16").encode_prompts(["a dog"])["text"].float(), expected) < 0.1


def test_z_image_turbo_is_told_by_its_shift(tiny_flow, changed):
    assert locate(str(tiny_flow("z_image"))).sampling == Sampling(30, 4)
    assert locate(str(changed("z_image", "scheduler/scheduler_config.json", shift=3.0))).sampling == Sampling(8, 1)


def test_a_language_model_may_be_listed_with_its_head(changed):
    folder = changed("z_image", "model_index.json", text_encoder=["transformers", "Qwen3ForCausalLM"])
    assert locate(str(folder)).family.name == "z_image"


@pytest.mark.parametrize(
    ("family", "file", "entries", "named"),
    [
        ("z_image", "transformer/config.json", {"siglip_feat_dim": 8}, "Omni"),
        ("flux1", "model_index.json", {"_class_name": "FluxKontextPipeline"}, "Kontext"),
        ("flux1", "transformer/config.json", {"in_channels": 24, "out_channels": 12}, "Fill, Canny and Depth"),
    ],
)
def test_a_variant_that_takes_an_image_is_refused(changed, family, file, entries, named):
    with pytest.raises(DreamtuneError, match=named):
        locate(str(changed(family, file, **entries)))


@pytest.mark.parametrize("family", ["flux1"])
def test_embedded_guidance_is_the_pipelines_guidance_scale(family, tiny_flow, stock):
    generate = {"prompt": "a dog", "steps": 2, "seed": 3}
    ours = sample(tiny_flow(family), embedded_guidance=2, **generate)
    expected, usual = (stock.image(guidance=1, size=SIZE, guidance_scale=scale, **generate) for scale in (2, 3.5))
    assert distance(ours, expected) < min(0.02, distance(expected, usual) / 10)
    assert "CFG scale: 1," in ours.info["parameters"]
    assert "Distilled CFG Scale: 2" in ours.info["parameters"]


def test_schnell_generates_in_four_steps_from_256_tokens_and_takes_no_embedded_guidance(tmp_path):
    oracle = stock_class("flux1")
    folder = tmp_path / "schnell"
    oracle.build(folder, schnell=True)
    expected = oracle(folder).image("a dog", steps=4, guidance=1, size=SIZE, seed=0, max_sequence_length=256)
    assert distance(sample(folder, prompt="a dog"), expected) < 0.02
    with pytest.raises(DreamtuneError, match="--embedded-guidance has no effect"):
        sample(folder, prompt="a dog", embedded_guidance=2)


def test_a_preview_with_embedded_guidance_is_refused_for_another_family(train):
    with pytest.raises(DreamtuneError, match="--embedded-guidance has no effect"):
        train(previews=[{"prompt": "a dog", "embedded_guidance": 2}])


@pytest.mark.parametrize(("name", "qk_norm", "steps"), [("3.5-large-turbo", "rms_norm", 4), ("3-medium", None, 40)])
def test_sd_35_large_and_sd_3_predict_as_their_pipelines(tmp_path, name, qk_norm, steps):
    oracle = stock_class("sd35")
    oracle.build(tmp_path / name, dual_attention_layers=(), qk_norm=qk_norm)
    model = opened(tmp_path / name)
    assert prediction_error(model, oracle(tmp_path / name), ["a dog", "a cat"]) < 1e-4
    assert model.source.sampling.steps == steps


@pytest.mark.parametrize("family", ["z_image", "flux1", "sd35"])
def test_full_fine_tuning_holds_only_weights_that_get_a_gradient(trainer, options):
    ours = trainer(**options | {"method": "full", "layers": None})
    for batch in ours.batcher.batches(0):
        ours.step.accumulate(batch)
    assert [name for name, weight in ours.step.weights.items() if not weight.grad.any()] == []


def test_sd_35_refuses_a_side_beyond_its_table_of_positions(tiny_flow):
    model = opened(tiny_flow("sd35"))
    text = model.encode_prompts(["a dog"])
    model.predict(torch.zeros(1, *model.latent_shape((256, 64))), torch.ones(1), text)
    with pytest.raises(DreamtuneError, match="256 pixels"):
        model.predict(torch.zeros(1, *model.latent_shape((272, 64))), torch.ones(1), text)
