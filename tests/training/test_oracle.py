"""The trainer's inputs, loss and gradients against stock diffusers and peft."""

from functools import partial

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_snr
from peft import LoraConfig
from PIL import Image, ImageOps
from safetensors.torch import load_file

from benchmarks import standins
from dreamtune import Settings
from dreamtune.adapters.lora import apply_lora
from dreamtune.formats.lora.layers import LoraLayer
from dreamtune.models.noise.discrete import DiscreteProcess
from dreamtune.runtime import attention, cpu_layers
from dreamtune.training.objective import Objective
from tests.helpers import (
    KINDS,
    PROMPT,
    photo,
    randomise_up_weights,
    relative_error,
    stock_pipeline,
    stock_prediction,
)

TARGETS = {"unet": ["to_q", "to_k", "to_v", "to_out.0"], "text": ["q_proj", "k_proj", "v_proj", "out_proj"]}


def folder_of(path, *images):
    path.mkdir()
    for number, image in enumerate(images):
        image.save(path / f"{number}.png")
    return path


def stock_weights(pipeline, method, text_encoder):
    weights = {}
    for part in ("unet", "text_encoder", "text_encoder_2")[: 3 if text_encoder else 1]:
        if (network := getattr(pipeline, part, None)) is not None:
            if method == "lora":
                network.requires_grad_(False)
                network.add_adapter(LoraConfig(r=4, lora_alpha=6, target_modules=TARGETS[part[:4]]))
            named = {name: weight for name, weight in network.named_parameters(part) if weight.requires_grad}
            for name, weight in named.items():
                weights[name.replace("lora_A.default.weight", "down").replace("lora_B.default.weight", "up")] = weight
    return weights


@pytest.mark.parametrize("text_encoder", [False, True], ids=["unet", "text"])
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("kind", KINDS)
def test_loss_and_gradients_with_prior_preservation_and_min_snr(trainer, tiny, tmp_path, kind, method, text_encoder):
    ours = trainer(
        folder_of(tmp_path / "subject", photo(seed=1), photo(seed=2)),
        class_dir=folder_of(tmp_path / "class", photo(seed=3), photo(seed=4)),
        class_prompt="a dog",
        class_images=2,
        prior_weight=0.7,
        min_snr=0.5,
        noise_offset=0.1,
        model=tiny(kind),
        method=method,
        train_text_encoder=text_encoder,
        batch_size=2,
        accumulate=1,
        **{"alpha": 6} if method == "lora" else {},
    )
    randomise_up_weights(ours.step.weights)
    (batch,) = ours.batcher.batches(0)
    ours.step.accumulate(batch)

    pipeline = stock_pipeline(tiny(kind))
    weights = stock_weights(pipeline, method, text_encoder)
    for name, weight in ours.step.weights.items():
        if method == "lora":
            weights[name].data.copy_(weight)
    scheduler = DDPMScheduler.from_config(pipeline.scheduler.config)
    latents = batch["latents"]
    noise = batch["noise"]
    timesteps = batch["timesteps"]
    time_ids = torch.tensor([[64.0, 64, 0, 0, 64, 64]] * 4)
    noisy = scheduler.add_noise(latents, noise, timesteps)
    prediction = stock_prediction(pipeline, noisy, timesteps, [PROMPT] * 2 + ["a dog"] * 2, time_ids)
    snr = compute_snr(scheduler, timesteps)
    assert snr.min() < 0.5 < snr.max(), "the cap must bind for some rows and not for others"
    target, divisor = (scheduler.get_velocity(latents, noise, timesteps), snr + 1) if kind == "sd21-v" else (noise, snr)
    errors = ((prediction - target) ** 2).mean(dim=(1, 2, 3)) * snr.clamp(max=0.5) / divisor
    loss = errors[:2].mean() + 0.7 * errors[2:].mean()
    loss.backward()

    expected = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
    assert ours.step.weights.keys() == expected.keys()
    assert relative_error(ours.step.loss_sum, loss) < 1e-4
    for part in {name.split(".")[0] for name in expected}:
        names = [name for name in expected if name.startswith(f"{part}.")]
        assert relative_error([ours.step.weights[n].grad for n in names], [expected[n] for n in names]) < 1e-4, part


def test_latents_are_fresh_samples_of_the_stock_posterior(trainer, tiny, tmp_path):
    image = photo()
    ours = trainer(folder_of(tmp_path / "one", image), model=tiny(), steps=200)
    vae = stock_pipeline(tiny()).vae
    with torch.no_grad():
        posterior = vae.encode(torch.tensor(np.asarray(image)).permute(2, 0, 1)[None] / 127.5 - 1).latent_dist
    latents = torch.cat([ours.batcher.batches(step)[0]["latents"] for step in range(200)])
    scores = (latents / 0.18215 - posterior.mean) / posterior.std
    assert abs(scores.mean()) < 0.02
    assert abs(scores.std(dim=0).mean() - 1) < 0.02
    (stored,) = [entry for path in tmp_path.glob("cache/encoded*/??/*") if "mean" in (entry := load_file(path))]
    assert relative_error(stored["mean"], posterior.mean * 0.18215) < 1e-5
    assert relative_error(stored["std"], posterior.std * 0.18215) < 1e-5


def test_sdxl_is_told_the_crop_that_was_really_taken(trainer, tiny, tmp_path):
    image = photo((256, 128))
    ours = trainer(folder_of(tmp_path / "one", image), model=tiny("sdxl"), crop="random", flip=True, steps=12)
    seen = set()
    for step in range(12):
        (sample,) = ours.batcher.order.samples(step)
        height, width, top, left, *size = ours.batcher.batches(step)[0]["time_ids"][0].int().tolist()
        assert (height, width, top, size) == (128, 256, 0, [64, 64])
        scaled = image.resize((128, 64), Image.Resampling.LANCZOS)
        expected = (ImageOps.mirror(scaled) if sample.view.flip else scaled).crop((left, 0, left + 64, 64))
        assert sample.view.render().tobytes() == expected.tobytes()
        seen.add((left, sample.view.flip))
    assert len({left for left, _ in seen}) > 3
    assert {flip for _, flip in seen} == {False, True}


def test_noise_offset_is_one_number_for_each_channel():
    objective = Objective(DiscreteProcess({"prediction_type": "epsilon"}), "cpu", Settings(data="-", noise_offset=0.5))
    rng = np.random.default_rng(0)
    samples = [objective.sample_noise(rng, (4, 32, 32)) for _ in range(2000)]
    noise, timesteps = (torch.stack([sample[name] for sample in samples]) for name in ("noise", "timesteps"))
    assert noise.mean(dim=(2, 3)).std() == pytest.approx(0.5, abs=0.02)
    assert noise.mean(dim=(1, 2, 3)).std() == pytest.approx(0.25, abs=0.02)
    assert noise.std(dim=(2, 3)).mean() == pytest.approx(1, abs=0.01)
    assert torch.bincount(timesteps // 250).tolist() == pytest.approx([500] * 4, abs=60)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_gradient_checkpointing_changes_no_gradient(trainer, tiny, method):
    gradients = []
    for checkpointing in (False, True):
        ours = trainer(model=tiny("sdxl"), method=method, train_text_encoder=True, gradient_checkpointing=checkpointing)
        randomise_up_weights(ours.step.weights)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(1) or x, lambda x: x):
            ours.step.accumulate(ours.batcher.batches(0)[0])
        gradients.append(([weight.grad for weight in ours.step.weights.values()], len(saved)))
    (plain, kept), (recomputed, kept_when_checkpointing) = gradients
    assert relative_error(recomputed, plain) < 1e-6
    assert kept_when_checkpointing < kept / 2


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.1), ("fp16", 0.02)])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_half_precision_follows_fp32_with_fp32_weights(trainer, method, precision, tolerance):
    gradients = []
    for chosen in ("fp32", precision):
        ours = trainer(method=method, train_text_encoder=True, precision=chosen)
        assert {weight.dtype for weight in ours.step.weights.values()} == {torch.float32}
        assert ours.model.dtype("vae") != torch.float16
        randomise_up_weights(ours.step.weights)
        ours.step.loss_scale.clamp_(max=1024)
        ours.step.accumulate(ours.batcher.batches(0)[0])
        gradients.append([weight.grad / ours.step.loss_scale for weight in ours.step.weights.values()])
    assert 0 < relative_error(gradients[1], gradients[0]) < tolerance


@pytest.mark.parametrize(
    ("kind", "counts"),
    [
        ("sd15", {"unet": 859_520_964, "vae": 83_653_863, "text_encoder": 123_060_480}),
        ("sd21-v", {"unet": 865_910_724, "text_encoder": 340_387_840}),
        ("sdxl", {"unet": 2_567_463_684, "text_encoder_2": 694_659_840}),
    ],
)
def test_stand_ins_have_the_published_sizes(kind, counts):
    with torch.device("meta"):
        networks = {part: standins.network(part, standins.configs(kind)[part]) for part in counts}
    assert {part: sum(map(torch.numel, network.parameters())) for part, network in networks.items()} == counts


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("keys", [77, 600])
def test_attention_in_chunks_is_attention(monkeypatch, keys, keep):
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 100 * keys)
    generator = torch.Generator().manual_seed(0)
    gradients = []
    *inputs, upstream = (torch.randn(2, 3, length, 8, generator=generator) for length in (250, keys, keys, 250))
    for attend in (partial(attention.attend_in_chunks, keep=keep), torch.nn.functional.scaled_dot_product_attention):
        for dtype in (torch.float32, torch.bfloat16):
            leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
            outputs = attend(*leaves)
            gradients.append([outputs, *torch.autograd.grad(outputs, leaves, upstream.to(dtype))])
    ours, ours_in_bf16, exact, _ = gradients
    for index in range(4):
        assert relative_error(ours[index], exact[index]) < 1e-5
        assert relative_error(ours_in_bf16[index], exact[index]) < 1e-2


def test_a_lora_of_mixed_ranks_and_on_convolutions_acts_as_if_merged(trainer, tiny):
    model = trainer(model=tiny(), method="full").model
    generator = torch.Generator().manual_seed(0)
    stock = stock_pipeline(tiny()).unet
    lora = {}
    for number, (path, module) in enumerate(stock.named_modules()):
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            rank = 1 + number // 7 % 3
            outputs, *inputs = module.weight.shape
            down, up = (0.05 * torch.randn(shape, generator=generator) for shape in ((rank, *inputs), (outputs, rank)))
            lora["unet", path] = LoraLayer(down, up, 1.5)
            module.weight.data += 1.5 / rank * (up @ down.flatten(1)).view(module.weight.shape)
    apply_lora(model, lora)
    noisy = torch.randn(2, 4, 9, 8, generator=generator)
    text = torch.randn(2, 77, 16, generator=generator)
    with torch.no_grad():
        found = model.predict(noisy, torch.tensor([5, 700]), {"text": text})
        assert relative_error(found, stock(noisy, torch.tensor([5, 700]), text).sample) < 1e-4


@pytest.mark.parametrize(
    ("kernel", "layer", "shape"),
    [
        (cpu_layers.convolve_by_product, torch.nn.Conv2d(5, 7, 3, padding=1), (2, 5, 4, 6)),
        *(
            (lambda layer, x: cpu_layers.convolve_to_few(x, layer.weight) + 0, layer, (2, 5, 4, 6))
            for layer in (torch.nn.Conv2d(5, 3, 3, padding=1, bias=False), torch.nn.Conv2d(5, 3, 1, bias=False))
        ),
        (cpu_layers.multiply_by_convolution, torch.nn.Linear(400, 500), (2, 3, 400)),
    ],
)
def test_a_layer_on_another_kernel_is_the_same_layer(kernel, layer, shape):
    inputs = torch.randn(shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    ours, stock = (
        [outputs, *torch.autograd.grad(outputs.sin().sum(), [inputs, *layer.parameters()])]
        for outputs in (kernel(layer, inputs), layer(inputs))
    )
    assert ours[0].grad_fn.name() != stock[0].grad_fn.name()
    assert max(map(relative_error, ours, stock)) < 1e-5
