"""Real CUDA graphs, against the eager step on the same card and against the CPU."""

import gc
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

import dreamtune
from dreamtune.memory.planner import Planner
from dreamtune.models.flow.rows import FLOW_FAMILIES
from dreamtune.models.memory_plan import Storage
from dreamtune.models.table import FAMILIES
from dreamtune.selftest.checks import FROZEN_TOLERANCES
from dreamtune.selftest.frozen_trial import largest_error
from tests.helpers import RECIPES, distance, losses, metrics, relative_error, result
from tests.models.frozen import STREAMED, stored_as

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def empty_card():
    """Earlier tests leave models and graphs in reference cycles, and a cuBLAS workspace for each thread and stream.

    A workspace is up to 32 MiB, and `empty_cache` frees neither. The graphs go first, as they point into them.
    """
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


@pytest.mark.parametrize(
    ("kind", "options", "graphs"),
    [
        ("sd15", {"schedule": "cosine", "warmup_steps": 3, "ema": True}, 3),
        ("sd15", {"batch_size": 2, "accumulate": 2, "class_prompt": "a dog", "class_images": 3}, 3),
        ("sd21-v", {"method": "full", "train_text_encoder": True, "min_snr": 5, "lr": 1e-4}, 3),
        ("sdxl", {"train_text_encoder": True, "gradient_checkpointing": True, "crop": "center"}, 1),
        ("sd15", {"precision": "bf16", "sample_prompt": "a dog", "sample_every": 10}, 3),
        ("sd15", {"precision": "fp16", "accumulate": 2}, 3),
        ("sd15", RECIPES, 3),
        ("sd15", {"method": "lokr", "layers": "all", "shuffle_tags": True, "prompt": "a, b, " * 30}, 3),
        ("sdxl", {"precision": "fp16", "method": "full", "train_text_encoder": True, "lr": 1e-4}, 3),
    ],
)
def test_a_captured_run_follows_an_eager_one(train, trainer, tiny, listener, kind, options, graphs):
    options = {"model": tiny(kind), "device": "cuda", "steps": 30} | options
    eager = train(output="eager", eager=True, **options)
    ours = trainer(**options)
    start = [weight.detach().clone() for weight in ours.step.weights.values()]
    captured = ours.train()[0].parent
    assert "without a CUDA graph" not in listener.said
    assert len(ours.runner.graphs) >= graphs
    assert sum(row["skipped"] for row in metrics(captured)) < 10
    assert relative_error(ours.step.weights.values(), start) > 1e-4
    tolerance = 2e-2 if "precision" in options else 1e-3
    assert losses(captured) == pytest.approx(losses(eager), rel=tolerance)
    assert relative_error(result(captured).values(), result(eager).values()) < tolerance


def test_the_card_agrees_with_the_cpu_and_resumes_under_capture(train, listener):
    run = partial(train, schedule="constant")  # any other would fall faster in the shorter run
    cpu = run(output="cpu", steps=40)
    run(device="cuda", steps=20)
    assert losses(run(device="cuda", steps=40)) == pytest.approx(losses(cpu), rel=2e-3)
    assert "Continuing from step 20" in listener.said
    assert "without a CUDA graph" not in listener.said


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@pytest.mark.parametrize("options", [{}, {"method": "full"}, {"method": "full", "shard": True}], ids=str)
def test_two_cards_follow_one(train, options):
    common = {"device": "cuda", "steps": 20, "lr": 1e-4, "method": options.get("method", "lora")}
    alone = train(output="alone", batch_size=2, **common)
    assert losses(train(processes=2, **common | options)) == pytest.approx(losses(alone), rel=1e-2)


def test_8_bit_adamw_steps_outside_the_graph(train, listener):
    pytest.importorskip("bitsandbytes")
    options = {"device": "cuda", "steps": 20, "method": "full", "optimizer": "adamw8bit", "lr": 1e-5}
    assert losses(train(**options)) == pytest.approx(losses(train(output="eager", eager=True, **options)), rel=1e-2)
    assert "without a CUDA graph" not in listener.said


def test_replaying_never_waits_for_the_card(trainer):
    ours = trainer(device="cuda", steps=30, precision="fp16", ema=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(10):
            ours.runner(ours.batcher.batches(step), 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ours.step.updates > 0


def test_the_card_generates_what_the_cpu_generates():
    from PIL import Image

    options = {"prompt": "a red circle on blue", "precision": "fp32", "reporter": dreamtune.Reporter()}
    cpu, card = (Image.open(dreamtune.sample("miniature", device=name, **options)[0]) for name in ("cpu", "cuda"))
    assert distance(cpu, card) < 1


@pytest.mark.parametrize("method", ["full", "dora"])
def test_offloading_the_optimizer_trains_the_same(train, monkeypatch, method):
    options = {"device": "cuda", "method": method, "precision": "bf16", "steps": 8, "lr": 1e-4, "ema": True}
    on_card, choose = train(output="on-card", **options), Planner.choose
    monkeypatch.setattr(Planner, "choose", lambda *a, **k: replace(choose(*a, **k), offload=True, graphs=0))
    assert losses(train(sample_prompt="a star", **options)) == pytest.approx(losses(on_card), rel=2e-2)


def test_the_allocator_is_capped_and_the_run_fits_under_it(train, listener):
    shares = []
    listener.progress = lambda *_: shares.append(torch.cuda.get_per_process_memory_fraction())
    run = train(device="cuda", resolution=512, crop="center", batch_size=5, memory_gb=0.5, sample_prompt="a star")
    assert len(metrics(run)) == 3
    assert torch.cuda.max_memory_reserved() <= 0.5 * 2**30
    assert min(shares) * torch.cuda.get_device_properties().total_memory <= 0.501 * 2**30
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(1)


@pytest.mark.parametrize("family", [family.name for family in FLOW_FAMILIES])
def test_a_flow_family_is_captured_in_bf16_and_follows_the_cpu(train, tiny_flow, photos, listener, family):
    options = {"model": tiny_flow(family), "resolution": 64, "crop": "center", "layers": "transformer", "steps": 12}
    if FAMILIES[family].only_edits:
        options["references"] = [shutil.copytree(photos, photos.with_name("before"))]
    cpu = train(output="cpu", **options)
    options |= {"device": "cuda", "precision": "bf16", "previews": [{"prompt": "a dog", "steps": 2}]}
    eager = train(output="eager", eager=True, **options)
    captured = train(gradient_checkpointing=True, **options)
    assert "CUDA graphs" in listener.said
    assert "without a CUDA graph" not in listener.said
    assert "No preview" not in listener.said
    assert losses(captured) == pytest.approx(losses(eager), rel=2e-2)
    assert losses(captured) == pytest.approx(losses(cpu), rel=5e-2)


@pytest.mark.parametrize("kind", FROZEN_TOLERANCES)
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
def test_frozen_layers_of_full_width_follow_plain_ones(kind, precision):
    assert largest_error(kind, "cuda", precision) < FROZEN_TOLERANCES[kind]


@pytest.fixture
def flux(tiny_flow):
    options = {"model": tiny_flow("flux1"), "resolution": 64, "crop": "center", "layers": "transformer", "steps": 12}
    return options | {"gradient_checkpointing": True, "previews": [{"prompt": "a dog", "steps": 2}]}


@pytest.mark.parametrize("quantize", ["none", "int8", "nf4"])
@pytest.mark.parametrize("method", ["lora", "dora"])
def test_streaming_changes_no_result(train, flux, listener, quantize, method):
    options = flux | {"device": "cuda", "method": method, "eager": True}
    with stored_as(Storage(quantize)):
        resident = train(output="resident", **options)
    with stored_as(replace(STREAMED, quantize=quantize)):
        streamed = train(**options)
    assert "No preview" not in listener.said
    assert losses(streamed) == pytest.approx(losses(resident), rel=1e-3)


@pytest.mark.parametrize(
    "storage", [Storage("int8"), Storage("nf4"), Storage("int8", modulation_ahead=True)], ids=["int8", "nf4", "ahead"]
)
def test_quantised_weights_are_captured_and_follow_the_cpu(train, flux, listener, storage):
    with stored_as(storage):
        cpu = train(output="cpu", **flux)
        eager = train(output="eager", eager=True, device="cuda", precision="bf16", **flux)
        captured = train(device="cuda", precision="bf16", **flux)
    assert "CUDA graphs" in listener.said
    assert "without a CUDA graph" not in listener.said
    assert "No preview" not in listener.said
    assert losses(captured) == pytest.approx(losses(eager), rel=2e-2)
    assert losses(captured) == pytest.approx(losses(cpu), rel=5e-2)


def test_a_capture_of_streamed_weights_is_given_up_and_harms_nothing(train, flux, listener):
    with stored_as(STREAMED):
        eager = train(output="eager", eager=True, device="cuda", **flux)
        assert losses(train(device="cuda", **flux)) == pytest.approx(losses(eager), rel=1e-3)
    assert "cannot hold streamed weights" in listener.said
