"""Every flow family against its own pipeline in diffusers, and against a step of diffusers and peft."""

import numpy as np
import pytest
import torch
from peft import LoraConfig
from PIL import Image
from safetensors.torch import load_file

import dreamtune
from dreamtune.models.registry import open_model
from dreamtune.models.sources.locate import locate
from dreamtune.runtime.device import Runtime
from tests.helpers import distance, photo, randomise_up_weights, relative_error
from tests.models.flow.conftest import CAPTIONS

SIZE = (96, 64)
ON_CPU = {"precision": "fp32", "device": "cpu", "reporter": dreamtune.Reporter()}


@pytest.fixture
def model(family, tiny_flow):
    return open_model(locate(str(tiny_flow(family))), Runtime(torch.device("cpu"), "fp32"))


def sample(source, **options):
    (file,) = dreamtune.sample(source, resolution=SIZE[0], height=SIZE[1], output="images", **ON_CPU, **options)
    return Image.open(file)


def each_sample(ours):
    """Yields the caption and the tensors of each sample of the first step."""
    batcher = ours.batcher
    for samples, batch in zip(batcher._local_split(batcher.order.samples(0)), batcher.batches(0), strict=True):
        for index, one in enumerate(samples):
            yield one.caption, {name: tensor[index : index + 1] for name, tensor in batch.items()}


@torch.no_grad()
def test_the_text_conditioning_is_the_pipelines(model, stock):
    for prompt in ["", *CAPTIONS]:
        encoded = model.encode_prompts([prompt])
        assert encoded["text"].shape[1] == model.text_length(prompt)
        found = stock.comparable(encoded)
        for name, expected in stock.text(prompt).items():
            assert found[name].shape == expected.shape
            assert relative_error(found[name], expected) < 1e-4, (prompt, name)


@torch.no_grad()
def test_the_latents_are_the_pipelines_and_strips_decode_as_the_whole(model, stock):
    pixels = torch.tensor(np.asarray(photo((64, 160)))).permute(2, 0, 1)[None] / 127.5 - 1
    latents = model.encode_images(pixels)["mean"]
    assert latents.shape[1:] == model.latent_shape((64, 160))
    assert relative_error(latents, stock.latents(pixels)) < 1e-4
    assert relative_error(model.decode(latents, in_strips=True), model.decode(latents)) < 1e-4


@pytest.mark.parametrize("guidance", [1, 4])
def test_the_generated_image_is_the_pipelines(family, tiny_flow, stock, guidance):
    ours = sample(tiny_flow(family), prompt=CAPTIONS[2], steps=3, guidance=guidance, seed=5)
    expected, other = (stock.image(text, steps=3, guidance=guidance, size=SIZE, seed=5) for text in CAPTIONS[:0:-1])
    assert distance(ours, expected.convert("RGB")) < min(0.02, distance(expected, other) / 10)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_loss_and_gradients_are_those_of_a_stock_step(trainer, options, stock, method):
    adapter = {"alpha": 6, "gradient_checkpointing": True} if method == "lora" else {"layers": None}
    ours = trainer(method=method, **options | adapter)
    randomise_up_weights(ours.step.weights)
    for batch in ours.batcher.batches(0):
        ours.step.accumulate(batch)

    if method == "lora":
        stock.transformer.requires_grad_(False).add_adapter(LoraConfig(r=4, lora_alpha=6, target_modules=stock.layers))
    weights = {
        name.replace("lora_A.default.weight", "down").replace("lora_B.default.weight", "up"): weight
        for name, weight in stock.transformer.named_parameters("transformer")
        if weight.requires_grad
    }
    if method == "lora":
        assert weights.keys() == ours.step.weights.keys()
        for name, weight in ours.step.weights.items():
            weights[name].data.copy_(weight)
    loss = 0
    for caption, inputs in each_sample(ours):
        latents, noise, time = inputs["latents"], inputs["noise"], inputs["timesteps"]
        prediction = stock.velocity((1 - time) * latents + time * noise, time, caption)
        loss += (prediction - (noise - latents)).square().mean() / len(CAPTIONS)
    loss.backward()

    names = [name for name, weight in weights.items() if weight.grad is not None]
    names = [name for name in names if name in ours.step.weights or weights[name].grad.any()]  # see `Model.unused`
    assert relative_error(ours.step.loss_sum, loss) < 1e-4
    assert relative_error([ours.step.weights[n].grad for n in names], [weights[n].grad for n in names]) < 1e-4


def test_diffusers_loads_every_layer_of_the_lora_and_generates_what_sample_does(train, options, stock):
    run = train(**options, lr=0.1, rank=3, alpha=2)
    generate = {"prompt": CAPTIONS[1], "steps": 2, "guidance": 1, "seed": 1}
    without = stock.image(size=SIZE, **generate)
    stock.load_lora(run / "lora.safetensors")
    loaded = [weight for name, weight in stock.transformer.named_parameters() if "lora_" in name]
    tensors = load_file(run / "lora.safetensors").values()
    assert sum(weight.numel() for weight in loaded) == sum(tensor.numel() for tensor in tensors)
    expected = stock.image(size=SIZE, **generate)
    assert distance(sample(run, **generate), expected.convert("RGB")) < 0.02 < 1 < distance(expected, without)
