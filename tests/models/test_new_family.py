"""A family that dreamtune has never heard of trains, resumes and samples: a tiny flow-matching transformer."""

import json
import shutil
from pathlib import Path
from statistics import NormalDist

import pytest
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import pixel_shuffle, pixel_unshuffle
from transformers import CLIPTextModel, CLIPTokenizer

import dreamtune
from dreamtune import DreamtuneError
from dreamtune.models.family import FAMILIES, MINIATURE_FOLDER, Family
from dreamtune.models.footprint import Block, Footprint
from dreamtune.models.model import Model
from dreamtune.models.noise.process import Coefficients, NoiseProcess
from dreamtune.settings.presets import Preset
from dreamtune.settings.recipes import FamilyRecipes
from tests.helpers import PROMPT, distance, identical, metrics, relative_error, result

SHIFT = 0.3  # of the VAE's latents
TOY = Family(
    name="toy",
    title="Toy",
    denoiser="transformer",
    denoiser_title="transformer",
    networks={
        "transformer": "diffusers:FluxTransformer2DModel",
        "vae": "diffusers:AutoencoderKL",
        "text_encoder": "transformers:CLIPTextModel",
    },
    pipeline_class="FluxPipeline",
    model_class=f"{__name__}:Toy",
    footprint_class=f"{__name__}:ToyFootprint",
    noise_class=f"{__name__}:Flow",
    resolution=64,
    latent_channels=4,
    latent_scale=8,
    size_multiple=16,
    text_tokens=12,
    guidance=3.0,
    recipes=FamilyRecipes({"object": Preset(4, "attention", 1e-2, False, 2, (6, 6))}),
    layer_sets={"attention": r"attn\.(to_[qkv]|to_out\.0|add_[qkv]_proj)"},
)


class Toy(Model):
    def _ids(self, text, **options):
        return CLIPTokenizer.from_pretrained(self.source.parts["tokenizer"].paths()[0].parent)(
            text, **options
        ).input_ids

    def count_tokens(self, text):
        return len(self._ids(text))

    def tokenize(self, text, max_tokens=None):
        return torch.tensor([[self._ids(text, padding="max_length", max_length=TOY.text_tokens, truncation=True)]])

    def encode_text(self, batch):
        output = self.network_for_pass("text_encoder", batch)(batch["tokens"][:, 0, 0])
        return {"text": output.last_hidden_state, "pooled": output.pooler_output}

    @torch.no_grad()
    def encode_images(self, pixels):
        posterior = self.network("vae").encode(pixels).latent_dist
        return {"mean": posterior.mean - SHIFT, "std": posterior.std}

    @torch.no_grad()
    def decode(self, latents, in_strips=False):
        return self.network("vae").decode(latents + SHIFT).sample

    def predict(self, noisy, timesteps, conditioning):
        patches = pixel_unshuffle(noisy, 2)
        rows, columns = (torch.arange(side) for side in patches.shape[2:])
        (tokens,) = self.network_for_pass("transformer", conditioning)(
            patches.flatten(2).transpose(1, 2),
            conditioning["text"],
            conditioning["pooled"],
            timesteps.expand(len(noisy)),
            img_ids=torch.cartesian_prod(torch.tensor([0]), rows, columns),
            txt_ids=torch.zeros(TOY.text_tokens, 3),
            return_dict=False,
        )
        return pixel_shuffle(tokens.transpose(1, 2).reshape(patches.shape), 2)


class ToyFootprint(Footprint):
    def walk(self):
        values = 16 * (self.size[0] * self.size[1] // 256 + self.text_length)
        for name in ("transformer_blocks.0", "single_transformer_blocks.0"):
            yield Block(name, saved=30 * values, inputs=values, working=10 * values, lora_width=200)


class Flow(NoiseProcess):
    """A time is the share of noise, and is logit-normal."""

    solver_title = "Euler"

    def sample_time(self, rng, shape):
        return self.time_at(rng.uniform(), shape)

    def time_at(self, quantile, shape):
        return torch.tensor(NormalDist().inv_cdf(quantile)).sigmoid()

    def coefficients(self, times):
        ones = torch.ones_like(times)
        return Coefficients(1 - times, times, -ones, ones, snr=(1 / times - 1).square(), progress=times)

    def loss_weights(self, snr, min_snr, debiased):
        return torch.ones_like(snr)

    def solve(self, predict, noise, steps):
        latents = noise
        for time in torch.linspace(1, 1 / steps, steps):
            latents = latents - predict(latents, time) / steps
        return latents


@pytest.fixture
def toy(monkeypatch):
    """A pipeline folder of the family, with the miniature's VAE and text encoder."""
    monkeypatch.setitem(FAMILIES, TOY.name, TOY)
    folder = Path("toy").absolute()
    for part in ("vae", "text_encoder", "tokenizer"):
        shutil.copytree(MINIATURE_FOLDER / part, folder / part)
    torch.manual_seed(0)
    widths = {"joint_attention_dim": 24, "pooled_projection_dim": 24, "attention_head_dim": 8}
    counts = {"in_channels": 16, "num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    FluxTransformer2DModel(**widths, **counts, axes_dims_rope=(2, 2, 4)).save_pretrained(folder / "transformer")
    FlowMatchEulerDiscreteScheduler().save_pretrained(folder / "scheduler")
    index = {part: network_class.split(":") for part, network_class in TOY.networks.items()}
    (folder / "model_index.json").write_text(json.dumps(index | {"_class_name": "FluxPipeline"}))
    return folder


def flux_pipeline(folder):
    pipeline = FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(),
        vae=AutoencoderKL.from_pretrained(folder / "vae", scaling_factor=1.0, shift_factor=SHIFT),
        text_encoder=CLIPTextModel.from_pretrained(folder / "text_encoder"),
        tokenizer=CLIPTokenizer.from_pretrained(folder / "tokenizer"),
        text_encoder_2=None,
        tokenizer_2=None,
        transformer=FluxTransformer2DModel.from_pretrained(folder / "transformer"),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def flux_text(pipeline, texts):
    """Returns the states and the pooled states."""
    tokens = pipeline.tokenizer(texts, padding="max_length", max_length=TOY.text_tokens, return_tensors="pt")
    return pipeline.text_encoder(tokens.input_ids)[:2]


def flux_image(pipeline, steps):
    text, pooled = flux_text(pipeline, [PROMPT])
    uncond_text, uncond_pooled = flux_text(pipeline, [""])
    return pipeline(
        prompt_embeds=text,
        pooled_prompt_embeds=pooled,
        negative_prompt_embeds=uncond_text,
        negative_pooled_prompt_embeds=uncond_pooled,
        true_cfg_scale=TOY.guidance,
        width=64,
        height=64,
        num_inference_steps=steps,
        generator=torch.Generator().manual_seed(0),
    ).images[0]


def test_its_loss_is_that_of_flow_matching(toy, trainer):
    ours = trainer(model=toy, batch_size=5, resolution=72)
    batches = ours.batcher.batches(0)
    assert ours.settings.resolution == 64
    assert all(side % 2 == 0 for batch in batches for side in batch["latents"].shape[2:])

    batch = max(batches, key=lambda batch: len(batch["latents"]))
    count, channels, height, width = batch["latents"].shape
    pipeline = flux_pipeline(toy)
    latents = pipeline._pack_latents(batch["latents"], count, channels, height, width)
    noise = pipeline._pack_latents(batch["noise"], count, channels, height, width)
    times = batch["timesteps"]
    prediction = pipeline.transformer(
        torch.lerp(latents, noise, times[:, None, None]),
        *flux_text(pipeline, [PROMPT] * count),
        times,
        pipeline._prepare_latent_image_ids(count, height // 2, width // 2, "cpu", torch.float32),
        torch.zeros(TOY.text_tokens, 3),
    ).sample
    expected = (prediction - (noise - latents)).square().mean() * batch["weight"].sum()
    assert relative_error(ours._loss(batch), expected) < 1e-5


def test_it_trains_a_lora_resumes_and_samples_as_diffusers_does(toy, train, listener):
    options = {"model": toy, "preset": "object", "lr": 0.05, "schedule": "constant", "validate_every": 2}
    options |= {"previews": [{"prompt": "a dog", "steps": 2}], "class_prompt": "a dog", "class_images": 1}
    unbroken = train(output="unbroken", steps=4, **options)
    train(steps=2, gradient_checkpointing=True, **options)
    run = train(steps=4, gradient_checkpointing=True, **options)
    assert "Continuing from step 2" in listener.said
    assert identical(result(run), result(unbroken))
    assert metrics(run)[-1]["validation_loss"] < metrics(run)[1]["validation_loss"]
    assert "Sampler: Euler, CFG scale: 3," in Image.open(run / "samples/step-000004-1.png").info["parameters"]
    assert (run / "report.html").is_file()
    assert "transformer.transformer_blocks.0.attn.to_q.lora_A.weight" in load_file(run / "lora.safetensors")

    (ours,) = dreamtune.sample(run, prompt=PROMPT, steps=3, precision="fp32", device="cpu", reporter=listener)
    pipeline = flux_pipeline(toy)
    without_lora = flux_image(pipeline, steps=3)
    pipeline.load_lora_weights(run / "lora.safetensors")
    assert (
        distance(Image.open(ours), flux_image(pipeline, steps=3)) < 0.1 < 2 < distance(Image.open(ours), without_lora)
    )


def test_its_lora_is_never_written_under_stable_diffusions_names(toy, train, listener):
    run = train(model=toy, steps=1)
    lone = shutil.copy(run / "lora.safetensors", "lone.safetensors")
    with pytest.raises(DreamtuneError, match="Name the base with --model"):
        dreamtune.convert(lone, "guessed.safetensors", reporter=listener)
    converted = dreamtune.convert(lone, "named.safetensors", model=toy, reporter=listener)
    assert identical(load_file(converted), result(run))
    with pytest.raises(DreamtuneError, match="cannot write Toy as a single file"):
        dreamtune.convert(run, "merged.safetensors", merge=True, reporter=listener)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("clip_skip", 2),
        ("prediction_type", "epsilon"),
        ("token", "sks"),
        ("method", "dora"),
        ("layers", "all"),
        ("preset", "style"),
    ],
)
def test_what_its_row_lacks_is_refused(toy, train, option, value):
    with pytest.raises(DreamtuneError, match=f"--{option.replace('_', '-')} .*Toy"):
        train(model=toy, **{option: value})
