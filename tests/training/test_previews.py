"""The previews that nobody asked for, and what they may cost."""

from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dreamtune.run.folder import RunFolder
from dreamtune.run.recorder import RunRecords
from dreamtune.training.previews import affordable
from tests.helpers import PROMPT


def prompts(trainer):
    return [preview.prompt for preview in trainer.settings.each_preview()]


@given(st.integers(300, 10_000), st.integers(1, 1000), st.floats(0.01, 0.99))
def test_they_take_a_tenth_of_the_time_at_most_and_show_the_result(steps, every, share):
    cost = share * steps / 18  # in steps: the run can afford two at least
    previewed = []
    for step in [*range(every, steps, every), steps]:
        if not previewed or affordable(cost, len(previewed), step, steps):
            previewed.append(step)
    assert len(previewed) * cost <= 0.1001 * (steps + len(previewed) * cost)
    assert previewed[-1] == steps


def test_they_show_the_runs_own_prompt_if_it_is_long_enough(trainer, photos, listener):
    assert prompts(trainer(steps=300)) == [PROMPT]
    assert listener.rows["Previews"] == f'"{PROMPT}", within a tenth of the time'
    assert prompts(trainer(steps=299)) == prompts(trainer(steps=300, no_previews=True)) == []
    assert prompts(trainer(steps=300, sample_prompt="a cat")) == ["a cat"]
    assert prompts(trainer(steps=300, prompt=None, trigger="zwx")) == ["zwx"]
    (photos / "0.txt").write_text("a dog, indoors")
    assert prompts(trainer(steps=300, prompt=None, trigger="zwx")) == ["zwx, a dog, indoors"]


@pytest.mark.parametrize(("asked", "steps"), [({"sample_every": 2}, [2, 3]), ({"sample_first": True}, [0, 3])])
def test_asking_when_is_enough_however_short_the_run(train, asked, steps):
    previews = RunFolder(train(**asked)).previews()
    assert list(previews) == steps
    assert Image.open(previews[3][0]).info["parameters"].startswith(f"{PROMPT}\n")


def test_slow_previews_are_thinned_out(train, monkeypatch):
    """By a made-up clock, a preview takes one second and a step three."""
    monkeypatch.setattr("dreamtune.settings.recipes.FEWEST_STEPS_TO_PREVIEW", 1)
    monkeypatch.setattr("dreamtune.training.previews.perf_counter", count().__next__)
    monkeypatch.setattr(RunRecords, "seconds_a_step", lambda self: 3)
    assert list(RunFolder(train(steps=10, checkpoint_every=2)).previews()) == [2, 4, 10]
