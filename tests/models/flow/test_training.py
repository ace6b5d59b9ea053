"""What works for Stable Diffusion works for every flow family."""

import pytest

from dreamtune import DreamtuneError
from tests.capture import NoHostMethods, NoHostOperations
from tests.helpers import identical, result


@pytest.mark.parametrize("more", [{"precision": "bf16"}, {"method": "lokr", "gradient_checkpointing": True}])
def test_the_step_reads_nothing_back_to_the_host(trainer, options, more):
    ours = trainer(**options | more)
    batches = ours.batcher.batches(0)
    with NoHostMethods(), NoHostOperations() as guard:
        ours.runner(batches, 0.5)
    assert guard.operators > 500
    assert ours.step.metrics[0] > 0


@pytest.mark.slow
def test_a_captured_run_that_is_resumed_equals_an_unbroken_eager_one(train, options, recorder, listener):
    options |= {"method": "dora", "previews": [{"prompt": "a dog", "steps": 1}], "sample_every": 5}
    eager = train(output="eager", steps=10, eager=True, **options)
    assert not recorder.replays
    train(steps=5, **options)
    captured = train(steps=10, **options)
    assert "Continuing from step 5" in listener.said
    assert len(recorder.replays) >= 10
    assert identical(result(captured), result(eager))


@pytest.mark.parametrize(
    ("model", "option", "value"),
    [
        ("klein-4b", "clip_skip", 2),
        ("klein-4b", "min_snr", 5),
        ("klein-4b", "token", "sks"),
        ("klein-4b", "train_text_encoder", True),
        ("klein-4b", "layers", "cross-attention"),
        ("sdxl", "timestep_shift", 3),
    ],
)
def test_an_option_without_meaning_is_refused_before_anything_downloads(train, model, option, value):
    with pytest.raises(DreamtuneError, match=f"--{option.replace('_', '-')} .*(klein|SDXL)"):
        train(model=model, **{option: value})
