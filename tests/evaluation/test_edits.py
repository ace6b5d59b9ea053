"""A run that learnt an edit, from its previews to its scores."""

from pathlib import Path

import pytest
from PIL import Image

import dreamtune
from dreamtune import DreamtuneError
from dreamtune.data.framed import read_framed
from dreamtune.evaluation import choosing
from dreamtune.evaluation.encoders import Dino
from dreamtune.run.folder import RunFolder
from dreamtune.run.scores import read_scores
from dreamtune.sampling.sampler import Sampler
from dreamtune.settings import Concept
from dreamtune.settings.evaluate import EvaluateSettings
from tests.evaluation.test_evaluate import judges  # noqa: F401
from tests.helpers import distance, identical, photo, result

pytestmark = pytest.mark.slow
ON_CPU = {"precision": "fp32", "device": "cpu"}


@pytest.fixture
def options(tiny_flow, monkeypatch):
    monkeypatch.setattr(Sampler, "steps", 1)
    for folder, first_seed in [("after", 0), ("before", 10)]:
        Path(folder).mkdir()
        for number in range(4):
            photo((96, 64), first_seed + number).save(f"{folder}/{number}.png")
            Path(f"after/{number}.txt").write_text(f"edit {number}")
    return {"data": "after", "references": "before", "prompt": None, "model": tiny_flow("klein"), "resolution": 80}


@pytest.fixture
def sample(listener):
    return lambda run, **options: Image.open(dreamtune.sample(run, reporter=listener, **ON_CPU, **options)[0])


def held_out(count):
    dataset = read_framed(Concept(data="after", hold_out=count), 0, dreamtune.Reporter()).dataset
    return [Path(example.entry.name).stem for example in dataset.parted(0)[1]]


def test_previews_edit_a_held_out_reference_or_the_one_that_they_name(train, options, sample, listener):
    run = train(**options, steps=1, hold_out=1, sample_every=1)
    (number,) = held_out(1)
    (preview,) = map(Image.open, run.glob("samples/step-*"))
    assert preview.size == (96, 64)
    assert distance(preview, sample(run, prompt=f"edit {number}", reference=f"before/{number}.png")) == 0
    assert "--reference" not in listener.said
    assert sample(run, prompt="edit").size == (80, 80)
    assert "learnt an edit from 1 reference, and is given none" in listener.said

    photo((200, 300)).save("new.jpg")
    run = train(**options, steps=1, output="other", previews=[{"prompt": "edit", "reference": "new.jpg"}])
    (preview,) = map(Image.open, run.glob("samples/step-*"))
    assert preview.size == (64, 96)
    assert distance(preview, sample(run, prompt="edit", reference="new.jpg")) == 0


def test_a_changed_reference_is_named_and_encoded_anew(train, options, listener):
    before = result(train(**options, batch_size=4, steps=1))
    photo((96, 64), 99).save("before/2.png")
    with pytest.raises(DreamtuneError, match=r"after/2\.png: has other references"):
        train(**options, batch_size=4, steps=1, resume=True)
    with pytest.raises(DreamtuneError, match=r"(?s)never trained on.*after/2\.png"):
        dreamtune.evaluate("run", reporter=listener, **ON_CPU)
    assert not identical(result(train(**options, batch_size=4, steps=1, output="other")), before)


def test_concepts_with_and_without_references_share_a_step(trainer, options):
    tables = [{"data": "after", "references": "before"}, {"data": "after"}]
    ours = trainer(**options | {"data": None, "references": ()}, concepts=tables, batch_size=8)
    shapes = {"references" in batch: len(batch["latents"]) for batch in ours.batcher.batches(0)}
    assert shapes == {True: 4, False: 4}


def test_each_edit_is_scored_against_its_own_held_out_target(train, options, judges, sample, listener):  # noqa: F811
    run = train(**options | {"prompt": "edit"}, ignore_captions=True, steps=1, hold_out=2)
    scores = dreamtune.evaluate(run, count=1, reporter=listener, **judges, **ON_CPU)
    numbers = held_out(2)
    assert scores["prompts"] == [f"edit (after/{number}.png)" for number in numbers]
    (scored,) = scores["checkpoints"]
    dino = Dino(judges["dino_model"], "cpu")
    cosines = []
    for number, (name,) in zip(numbers, scored["pictures"], strict=True):
        image = Image.open(run / name)
        assert distance(image, sample(run, prompt="edit", reference=f"before/{number}.png")) == 0
        edited, target = dino.embed_images([image, Image.open(f"after/{number}.png")])
        cosines.append(float(edited @ target))
    assert scored["dino"] == pytest.approx(sum(cosines) / 2, abs=1e-4)
    assert scored["nearness"] is scored["diversity"] is scored["clip_t"] is None
    assert all(prompt in (run / "report.html").read_text(encoding="utf-8") for prompt in scores["prompts"])
    larger = dreamtune.evaluate(run, count=1, resolution=160, reporter=listener, **judges, **ON_CPU)
    assert Image.open(run / larger["base"]["pictures"][0][0]).size == (192, 128)


@pytest.mark.parametrize("references", [(), "before"])
def test_keep_best_makes_the_recommended_checkpoint_the_result(train, options, judges, monkeypatch, references):  # noqa: F811
    quick = judges | {"prompt": "edit 1", "count": 1}
    monkeypatch.setattr(choosing, "EvaluateSettings", lambda **given: EvaluateSettings(**given | quick))
    run = train(**options | {"references": references}, steps=2, keep="best", lr=0.1)
    scores = read_scores(RunFolder(run))
    assert len({each["likeness"] for each in (scores["base"], *scores["checkpoints"])}) == 3
    assert identical(result(run), result(run / f"checkpoints/step-{scores['recommended']:06d}"))
