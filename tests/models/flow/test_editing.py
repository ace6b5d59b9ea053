"""Every family that edits against its own pipeline in diffusers, and against a step of diffusers and peft."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from PIL import Image

import dreamtune
from dreamtune.models.registry import open_model
from dreamtune.models.sources.locate import locate
from dreamtune.runtime.device import Runtime
from tests.capture import NoHostMethods, NoHostOperations
from tests.helpers import distance, identical, photo, randomise_up_weights, relative_error, result
from tests.models.flow.conftest import CAPTIONS
from tests.models.flow.stock import EDITING_FAMILIES

SIZE = (96, 64)
ON_CPU = {"precision": "fp32", "device": "cpu", "reporter": dreamtune.Reporter()}


@pytest.fixture(params=EDITING_FAMILIES)
def family(request):
    return request.param


def references_of(number, count=2):
    """The references of the image with this number."""
    return [photo(SIZE, 10 * (index + 1) + number) for index in range(count)]


@pytest.fixture
def folders(tmp_path):
    """Two folders of references for the three captioned images."""
    folders = [tmp_path / "first", tmp_path / "second"]
    for index, folder in enumerate(folders):
        folder.mkdir()
        for number in range(len(CAPTIONS)):
            references_of(number)[index].save(folder / f"{number}.png")
    return folders


@pytest.mark.slow
@torch.no_grad()
def test_the_text_conditioning_is_the_pipelines(family, tiny_flow, stock):
    model = open_model(locate(str(tiny_flow(family))), Runtime(torch.device("cpu"), "fp32"))
    for prompt, count in [("", 1), (CAPTIONS[1], 1), (CAPTIONS[2], 2)]:
        references = references_of(0, count)
        if model.source.family.text_sees_references:
            encoded = model.encode_instruction(prompt, references)
            assert encoded["text"].shape[1] == model.instruction_length(prompt, [SIZE] * count)
        else:
            encoded = model.encode_prompts([prompt])
        found = stock.comparable(encoded)
        for name, expected in stock.text(prompt, references).items():
            assert found[name].shape == expected.shape
            assert relative_error(found[name], expected) < 1e-4, (prompt, name)


@pytest.mark.parametrize(
    ("count", "guidance", "size"), [(2, 4, SIZE), pytest.param(1, 1, (64, 96), marks=pytest.mark.slow)]
)
def test_the_edited_image_is_the_pipelines(family, tiny_flow, stock, folders, count, guidance, size):
    generate = {"prompt": CAPTIONS[1], "steps": 2, "guidance": guidance, "seed": 5}
    files = [folder / "0.png" for folder in folders[:count]]
    (file,) = dreamtune.sample(
        tiny_flow(family), reference=files, resolution=size[0], height=size[1], output="images", **generate, **ON_CPU
    )
    expected, other = (stock.image(size=size, references=references_of(n, count), **generate) for n in (0, 1))
    assert distance(Image.open(file), expected.convert("RGB")) < min(0.02, distance(expected, other) / 10)


@pytest.mark.parametrize("count", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_loss_and_gradients_are_those_of_a_stock_step(trainer, options, stock, folders, count):
    """Some captions are dropped, and their references stay."""
    ours = trainer(**options, references=folders[:count], alpha=6, caption_dropout=0.4, gradient_checkpointing=True)
    randomise_up_weights(ours.step.weights)
    batcher = ours.batcher
    for batch in batcher.batches(0):
        ours.step.accumulate(batch)

    layers = stock.editing_layers or stock.layers
    stock.transformer.requires_grad_(False).add_adapter(LoraConfig(r=4, lora_alpha=6, target_modules=layers))
    weights = {
        name.replace("lora_A.default.weight", "down").replace("lora_B.default.weight", "up"): weight
        for name, weight in stock.transformer.named_parameters("transformer")
        if weight.requires_grad
    }
    for name, weight in ours.step.weights.items():
        weights[name].data.copy_(weight)
    samples = batcher.order.samples(0)
    assert {bool(sample.caption) for sample in samples} == {True, False}
    loss = 0
    for sample in samples:
        inputs = batcher._batch(0, [sample])
        latents, noise, time = inputs["latents"], inputs["noise"], inputs["timesteps"]
        references = references_of(int(Path(sample.view.example.entry.name).stem), count)
        prediction = stock.velocity((1 - time) * latents + time * noise, time, sample.caption, references)
        loss += (prediction - (noise - latents)).square().mean() / len(CAPTIONS)
    loss.backward()

    names = [name for name, weight in weights.items() if weight.grad is not None]
    assert relative_error(ours.step.loss_sum, loss) < 1e-4
    assert relative_error([ours.step.weights[n].grad for n in names], [weights[n].grad for n in names]) < 1e-4


@pytest.mark.slow
def test_one_caption_is_encoded_for_each_pair_only_if_the_encoder_sees_references(trainer, options, folders, listener):
    ours = trainer(**options, references=folders, ignore_captions=True)
    assert listener.totals["Encoding captions"] == (3 if ours.model.source.family.text_sees_references else 1)


@pytest.mark.slow
def test_the_step_reads_nothing_back_to_the_host(trainer, options, folders):
    ours = trainer(**options, references=folders, precision="bf16")
    batches = ours.batcher.batches(0)
    with NoHostMethods(), NoHostOperations() as guard:
        ours.runner(batches, 0.5)
    assert guard.operators > 500
    assert ours.step.metrics[0] > 0


@pytest.mark.slow
def test_a_captured_run_that_is_resumed_equals_an_unbroken_eager_one(train, options, folders, recorder, listener):
    options |= {"references": folders, "previews": [{"prompt": "a dog", "steps": 1}], "sample_every": 5}
    eager = train(output="eager", steps=10, eager=True, validate_every=5, **options)
    assert not recorder.replays
    train(steps=5, **options)
    captured = train(steps=10, **options)
    assert "Continuing from step 5" in listener.said
    assert "No preview" not in listener.said
    assert len(recorder.replays) >= 10
    assert identical(result(captured), result(eager))
