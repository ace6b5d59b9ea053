"""8-bit AdamW gives exactly what bitsandbytes' own optimizer gives, without its waits and with fewer launches."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from dreamtune.memory.planner import Planner
from dreamtune.training.state_file import read_state
from tests.helpers import identical

bitsandbytes = pytest.importorskip("bitsandbytes")

from dreamtune.training import eight_bit  # noqa: E402

# Three with whole blocks, one that ends in part of a block, two more, three with fp32 moments, and a last one.
SHAPES = [(4, 1280), (1280, 4), (16, 32, 3, 3), (13, 640), (64, 64), (64, 64), (4, 320), (320, 4), (4, 640), (64, 64)]


def packed(device):
    """Weights and gradients that lie end to end, as an adapter's do."""
    sizes = [torch.Size(shape).numel() for shape in SHAPES]
    values = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0)).to(device)
    pieces = zip(SHAPES, values.split(sizes), torch.zeros_like(values).split(sizes), strict=True)
    weights = []
    for shape, value, gradient in pieces:
        weights.append(torch.nn.Parameter(value.view(shape)))
        weights[-1].grad = gradient.view(shape)
    return weights


def five_steps(kind, device="cpu"):
    """The weights and all of their state afterwards."""
    weights = packed(device)
    optimizer = kind([{"params": weights}], lr=1e-2, betas=(0.8, 0.95), weight_decay=0.1)
    generator = torch.Generator().manual_seed(1)
    for _ in range(5):
        for scale, weight in enumerate(weights, 1):
            weight.grad.copy_(torch.randn(weight.shape, generator=generator) * scale**3)
        optimizer.step()
    return {
        (place, key): torch.as_tensor(value)
        for place, weight in enumerate(weights)
        for key, value in (optimizer.state[weight] | {"weight": weight}).items()
    }


@pytest.fixture
def calls(monkeypatch):
    """Counts the library's waits and its launches."""
    spied = Mock()
    for module, name in [
        (bitsandbytes.optim.optimizer, "sync_gpu"),
        (bitsandbytes.functional, "optimizer_update_32bit"),
        (bitsandbytes.functional, "optimizer_update_8bit_blockwise"),
    ]:
        getattr(spied, name).side_effect = getattr(module, name)
        monkeypatch.setattr(module, name, getattr(spied, name))
    return spied


@pytest.mark.parametrize(("most_joined", "launches"), [(eight_bit.MOST_JOINED, 4), (11_000, 6)])
def test_the_librarys_numbers_without_its_waits(calls, monkeypatch, most_joined, launches):
    monkeypatch.setattr(eight_bit, "MOST_JOINED", most_joined)
    theirs = five_steps(bitsandbytes.optim.AdamW8bit)
    assert calls.sync_gpu.call_count == 5 * len(SHAPES)
    calls.reset_mock()
    assert identical(five_steps(eight_bit.AdamW8bit), theirs)
    assert calls.sync_gpu.call_count == 0
    assert len(calls.mock_calls) == 5 * launches


@pytest.mark.gpu
def test_the_same_on_a_card_from_any_stream():
    theirs = five_steps(bitsandbytes.optim.AdamW8bit, "cuda")
    assert identical(five_steps(eight_bit.AdamW8bit, "cuda"), theirs)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert identical(five_steps(eight_bit.AdamW8bit, "cuda"), theirs)


def test_a_loras_step_takes_a_few_launches(trainer, calls):
    ours = trainer(optimizer="adamw8bit", rank=128, layers="attention", train_text_encoder=False)
    calls.reset_mock()
    ours.runner(ours.batcher.batches(0), 1.0)
    assert calls.sync_gpu.call_count == 0
    assert 0 < len(calls.mock_calls) < len(ours.step.weights) / 10


@pytest.mark.parametrize(
    ("options", "rounded"),
    [
        ({"rank": 64, "layers": "all", "lora_plus": 2, "train_text_encoder": True, "text_encoder_steps": 3}, False),
        ({"method": "full"}, False),
        ({"method": "full", "precision": "bf16"}, True),
    ],
)
@pytest.mark.slow
def test_a_run_begun_with_the_librarys_own_step_resumes_exactly(train, listener, monkeypatch, options, rounded):
    """Checkpoints of version 0.2 were made that way."""
    options = options | {"optimizer": "adamw8bit", "schedule": "constant", "lr": 1e-4}
    choose = Planner.choose
    monkeypatch.setattr(Planner, "choose", lambda *a, **k: replace(choose(*a, **k), bf16_weights=rounded))
    with monkeypatch.context() as patch:
        patch.setattr(eight_bit.AdamW8bit, "_prepare", lambda *_: [])
        for kind in (eight_bit.RoundingAdamW8bit, eight_bit.AdamW8bit):  # torch gives each class a `step` of its own
            patch.setattr(kind, "step", bitsandbytes.optim.AdamW8bit.step)
        unbroken = train(output="unbroken", steps=4, **options)
        train(steps=2, **options)
    resumed = train(steps=4, **options)
    assert "Continuing from step 2" in listener.said
    found, expected = (read_state(run / "checkpoints/step-000004") for run in (resumed, unbroken))
    assert {torch.uint8, torch.float32} <= {found[name].dtype for name in found if name.endswith("/state1")}
    assert any(tensor.dtype == torch.bfloat16 for tensor in found.values()) == rounded
    assert identical(found, expected)
