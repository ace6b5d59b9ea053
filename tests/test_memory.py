"""Memory plans: each computes the same, the estimate holds, and running out costs nothing."""

import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dreamtune
from benchmarks import counts, standins
from dreamtune import DreamtuneError
from dreamtune.api import execution
from dreamtune.families.sd import StableDiffusion
from dreamtune.runtime.memory import GIB
from dreamtune.training import planner as planner_module
from dreamtune.training.eight_bit import round_at_random
from dreamtune.training.planner import Planner
from dreamtune.training.step import Step
from tests.helpers import distance, identical, losses, metrics, relative_error, result


@pytest.fixture
def force(monkeypatch):
    choose = Planner.choose
    return lambda **changes: monkeypatch.setattr(
        Planner, "choose", lambda *args, **kwargs: replace(choose(*args, **kwargs), **changes)
    )


@pytest.mark.parametrize("changes", [{"rows": 1}, {"recomputed": 5}, {"offload": True}])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_leaner_plans_train_the_same(train, force, changes, precision):
    options = {
        "method": "full",
        "train_text_encoder": True,
        "batch_size": 3,
        "lr": 1e-4,
        "ema": True,
        "precision": precision,
    }
    roomy = train(output="roomy", **options)
    force(**changes)
    lean = train(**options)
    assert losses(lean) == pytest.approx(losses(roomy), rel=1e-2 if precision == "bf16" else 1e-4)
    assert "rows" in changes or identical(result(lean), result(roomy))


def test_tiled_previews_show_the_same_picture(train, force):
    options = {"sample_prompt": "a red circle on blue", "steps": 1, "resolution": 128}
    whole = Image.open(train(output="whole", **options) / "samples/step-000001-1.png")
    force(decoding_tile=96)
    assert 0 < distance(Image.open(train(**options) / "samples/step-000001-1.png"), whole) < 25


def test_class_images_are_never_tiled(train, force):
    options = {"class_prompt": "a star", "class_images": 2, "steps": 1}
    train(class_dir="roomy", **options)
    force(decoding_tile=32)
    train(class_dir="lean", **options)
    assert distance(*(Image.open(f"{folder}/class-00001.png") for folder in ("roomy", "lean"))) == 0


def test_8_bit_moments_and_bf16_weights_converge_like_fp32(train, force):
    options = {"method": "full", "lr": 5e-5, "steps": 60, "batch_size": 5, "crop": "center"}
    untrained, exact = (losses(train(output=str(lr), **options | {"lr": lr}))[30:].mean() for lr in (1e-8, 5e-5))
    for changes in ({"eight_bit": True}, {"eight_bit": True, "bf16_weights": True}):
        force(**changes)
        gain = untrained - losses(train(output=str(len(changes)), precision="bf16", **options))[30:].mean()
        assert gain.item() == pytest.approx((untrained - exact).item(), rel=0.1)
    assert exact < 0.9 * untrained


def test_rounding_at_random_is_right_on_average():
    values = torch.tensor([1 + 2**-10, -3.0001, 1e-5, 0.0])
    rounded = round_at_random(values.expand(100_000, -1).contiguous(), torch.Generator().manual_seed(0)).double()
    assert rounded.mean(dim=0) == pytest.approx(values, rel=3e-5)
    assert max(len(column.unique()) for column in rounded.T) == 2


def test_numerics_are_named_and_stay_fixed_on_resume(train, listener, monkeypatch):
    monkeypatch.setattr(planner_module, "WORKSPACE", 0)
    options = {"method": "full", "precision": "bf16", "lr": 1e-4}
    unbroken = train(output="unbroken", steps=4, memory_gb=0.018, **options)
    assert "8-bit moments (changes the numerics), bf16 weights" in listener.said
    train(steps=2, memory_gb=0.018, **options)
    assert identical(result(train(steps=4, **options)), result(unbroken))


def test_a_run_that_cannot_fit_says_what_it_needs(train):
    with pytest.raises(DreamtuneError, match=r"needs at least 0\.1 GiB on cpu, and it has 0\.0"):
        train(memory_gb=0.01)


def test_running_out_steps_down_and_loses_no_step(train, listener, monkeypatch):
    monkeypatch.setattr(planner_module, "WORKSPACE", 0)
    options = {"batch_size": 5, "crop": "center", "resolution": 128, "steps": 6}
    roomy, accumulate, taken = train(output="roomy", **options), Step.accumulate, []

    def cramped(step, batch):
        if step.updates >= 3 and len(batch["latents"]) > 2:
            raise torch.OutOfMemoryError
        taken.append(len(batch["latents"]))
        accumulate(step, batch)

    monkeypatch.setattr(Step, "accumulate", cramped)
    run = train(**options)
    assert "Continuing from step 3" in listener.said
    assert (sum(taken), len(metrics(run))) == (30, 6)
    assert relative_error(result(run).values(), result(roomy).values()) < 1e-4

    monkeypatch.setattr(Step, "accumulate", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(DreamtuneError, match="needs at least"):
        train(output="never", **options)


@pytest.fixture(scope="module")
def dreambooth():
    return counts.planned("sd21-v", counts.PREVIEWS | counts.DREAMBOOTH | {"batch_size": 2}, 80)[2]


@given(less=st.floats(4, 40), extra=st.floats(0, 20), host=st.sampled_from([4, 12, 64]))
def test_a_plan_fits_and_changes_the_numerics_only_as_a_last_resort(dreambooth, less, extra, host):
    try:
        tight, roomy = (dreambooth.choose(gib * GIB, host * GIB) for gib in (less, less + extra))
    except DreamtuneError as error:
        assert host == 4
        assert "GiB of free system memory" in str(error)
        return
    assert tight.peak <= less * GIB
    assert tight.host <= host * GIB
    assert (roomy.bf16_weights, roomy.eight_bit) <= (tight.bf16_weights, tight.eight_bit)
    assert host < 64 or not tight.eight_bit


@pytest.mark.parametrize(
    "options", [{}, {"layers": "transformer", "batch_size": 3}, {"method": "full"}, {"gradient_checkpointing": True}]
)
def test_the_estimate_covers_what_a_real_step_allocates(trainer, tiny, monkeypatch, options):
    monkeypatch.setattr(planner_module, "WORKSPACE", 0)
    monkeypatch.setattr("dreamtune.families.footprint.Footprint.encoding", lambda _: 0)
    ours = trainer(model=tiny(), resolution=256, crop="center", **options)
    held = [*ours.model.network("unet").parameters(), *ours.step.state().values()]
    held += [weight.grad for weight in ours.step.weights.values()]
    resident = sum({tensor.data_ptr(): tensor.nbytes for tensor in held}.values())
    batch = ours.feed.batches(0)[0]
    real = resident + counts.counted(lambda: ours.step.accumulate(batch)).peak
    assert real <= ours.model.plan.peak <= 1.35 * real


def test_the_free_memory_is_the_budget(train, listener, monkeypatch):
    monkeypatch.setattr(execution, "free_bytes", lambda _: 3 * GIB)
    train(steps=1, memory_gb=5)
    assert "of 3.0 GiB" in listener.said


def test_sample_falls_back_on_tiles_when_decoding_runs_out(listener, monkeypatch):
    options, decode = {"prompt": "a star", "steps": 2, "reporter": listener}, StableDiffusion.decode
    (roomy,) = dreamtune.sample("miniature", **options)
    cramped = Mock(side_effect=torch.OutOfMemoryError)
    monkeypatch.setattr(StableDiffusion, "decode", lambda *args: (decode if args[2] else cramped)(*args))
    assert dreamtune.sample("miniature", **options)[0].read_bytes() == roomy.read_bytes()
    assert cramped.call_count == 1


def test_a_distilled_unet_with_uneven_depths_and_no_middle_trains(train, tiny, tmp_path):
    base = shutil.copytree(tiny("sdxl"), tmp_path / "distilled")
    depths = {"transformer_layers_per_block": [1, [1, 2], [2, 1]], "reverse_transformer_layers_per_block": [1, 1, 1]}
    config = standins.configs("sdxl", tiny=True)["unet"] | depths | {"mid_block_type": None}
    standins.network("unet", config).save_pretrained(base / "unet")
    plain, recomputed = (train(model=base, output=str(on), gradient_checkpointing=on) for on in (False, True))
    assert identical(result(plain), result(recomputed))


def test_the_batch_that_is_tried_first_is_the_largest(trainer):
    feed = trainer(batch_size=5, steps=4).feed
    sizes = [batch["latents"].numel() for step in range(4) for batch in feed.batches(step)]
    assert feed.largest(range(4))["latents"].numel() == max(sizes) > min(sizes)
