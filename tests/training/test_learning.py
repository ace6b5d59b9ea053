"""The miniature model really learns, judged by counting pixels."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import dreamtune
from benchmarks.learning import CHARACTERS, matches, portrait
from dreamtune.api.demo import CAPTION, NEW_BACKGROUNDS, POSES, write_demo_images
from dreamtune.miniature.drawing import CHARACTER, COLOURS, SHAPES, Canvas
from dreamtune.models.sources.locate import SHORT_NAMES
from dreamtune.run.folder import RunFolder
from tests.helpers import distance, losses

QUIET = dreamtune.Reporter()
BRIEF = {"model": "miniature", "preset": "plain", "rank": 8, "layers": "transformer", "lr": 1e-3, "steps": 300}
BRIEF |= {"batch_size": 5, "schedule": "cosine", "no_previews": True}


def generate(source, prompt, count):
    files = dreamtune.sample(source, prompt=prompt, count=count, guidance=3, output="generated", reporter=QUIET)
    return [np.asarray(Image.open(file), dtype=float) for file in files]


def nearest_colours(image):
    palette = COLOURS | {"teal": CHARACTER.colour}
    gaps = np.linalg.norm(image[:, :, None] - np.array(list(palette.values())), axis=-1)
    return np.array(list(palette))[gaps.argmin(axis=-1)]


def is_the_character(image):
    """A teal body with dark eyes, and a red ear on either side above it."""
    names = nearest_colours(image)
    ears = min((names[:32, :32] == "red").sum(), (names[:32, 32:] == "red").sum())
    return (names[20:52, 16:48] == "teal").mean() > 0.4 and ears > 40 and (names[22:42, 16:48] == "black").sum() > 40


def background(image):
    names, counts = np.unique(nearest_colours(image)[-4:], return_counts=True)
    return names[counts.argmax()]


def test_the_miniature_is_small_and_follows_its_captions():
    assert sum(file.stat().st_size for file in Path(SHORT_NAMES["miniature"]).rglob("*")) < 10_000_000
    pairs = [("red", "blue"), ("yellow", "purple"), ("black", "pink"), ("green", "white")]
    images = generate("miniature", [f"a {colour} square on {behind}" for colour, behind in pairs], 1)
    assert [(nearest_colours(image)[32, 32], background(image)) for image in images] == pairs


@pytest.mark.slow
def test_with_the_defaults_the_demo_teaches_a_character_that_appears_on_new_backgrounds():
    sheet = dreamtune.demo("demo", reporter=QUIET)
    assert not set(NEW_BACKGROUNDS) & set(POSES)
    prompts = [CAPTION.format(name) for name in NEW_BACKGROUNDS]
    before, after = generate("miniature", prompts, 4), generate("demo", prompts, 4)
    assert sum(map(is_the_character, before)) == 0
    assert sum(map(is_the_character, after)) >= 13
    assert [background(image) for image in after] == [name for name in NEW_BACKGROUNDS for _ in range(4)]
    assert distance(Image.open(sheet).crop((8, 362, 136, 490)).resize((64, 64)), after[0]) < 3
    assert matches(after, CHARACTER) >= 12
    assert max(RunFolder(Path("demo")).previews()) == 1500


def test_the_benchmarks_judge_knows_the_character_from_the_others_and_from_near_misses():
    creature = CHARACTER
    changes = [{"trim": trim} for trim in ("horns", "hat", "feet", "wings")]
    changes += [{part: COLOURS["grey"]} for part in ("colour", "trim_colour", "eye_colour")]
    wrong = [replace(creature, **change) for change in changes] + [x for x in CHARACTERS.values() if x != creature]
    assert matches([portrait(creature, COLOURS[colour], pose) for colour, pose in POSES.items()], creature) == 5
    assert matches([portrait(other, COLOURS["blue"], POSES["blue"]) for other in wrong], creature) == 0


@pytest.mark.slow
def test_prior_preservation_keeps_the_class_from_drifting(tmp_path):
    folder = write_demo_images(tmp_path / "images")[0].parent
    base, drift = generate("miniature", "a creature", 16), {}
    for name, prior in {"without": {}, "with": {"class_prompt": "a creature", "class_images": 48}}.items():
        run = dreamtune.train(folder, output=name, reporter=QUIET, **BRIEF | prior)
        generated = generate(run, "a creature", 16)
        drift[name] = distance(generated, base), sum(map(is_the_character, generated))
        assert sum(map(is_the_character, generate(run, CAPTION.format("yellow"), 8))) >= 6
    assert drift["with"][0] < 0.8 * drift["without"][0]
    assert drift["with"][1] < drift["without"][1] / 2


def test_the_klein_miniature_is_small_and_follows_its_captions():
    assert sum(file.stat().st_size for file in Path(SHORT_NAMES["miniature-klein"]).rglob("*")) < 8_000_000
    pairs = [("red", "blue"), ("yellow", "purple")]
    images = generate("miniature-klein", [f"a {colour} square on {behind}" for colour, behind in pairs], 1)
    assert [(nearest_colours(image)[32, 32], background(image)) for image in images] == pairs


@pytest.mark.slow
def test_with_the_defaults_the_klein_miniature_learns_a_character(tmp_path):
    folder = write_demo_images(tmp_path / "images")[0].parent
    run = dreamtune.train(folder, model="miniature-klein", reporter=QUIET)
    prompts = [CAPTION.format(name) for name in NEW_BACKGROUNDS]
    assert sum(map(is_the_character, generate("miniature-klein", prompts, 4))) == 0
    after = generate(run, prompts, 4)
    assert sum(map(is_the_character, after)) >= 13
    assert [background(image) for image in after] == [name for name in NEW_BACKGROUNDS for _ in range(4)]


@pytest.mark.slow
def test_the_klein_miniature_learns_as_well_in_int8_and_nf4_as_exactly(tmp_path):
    """All three see the same images and noise, and generate from the unquantised model."""
    folder = write_demo_images(tmp_path / "images")[0].parent
    prompts = [CAPTION.format(name) for name in NEW_BACKGROUNDS]
    options = BRIEF | {"model": "miniature-klein", "steps": 150, "batch_size": 1, "lr": 2e-3, "precision": "fp32"}
    runs = [
        dreamtune.train(folder, output=name, quantize=name, reporter=QUIET, **options)
        for name in ("none", "int8", "nf4")
    ]
    exact, *quantised = (generate(run, prompts, 1) for run in runs)
    learnt = distance(exact, generate("miniature-klein", prompts, 1))
    for run, images in zip(runs[1:], quantised, strict=True):
        assert 0 < distance(images, exact) < 0.25 * learnt
        assert losses(run)[-100:].mean() < 1.05 * losses(runs[0])[-100:].mean()


def write_framed_pairs(count):
    """Writes shapes to `before`, and the same in a red frame, which pretraining never showed, to `after`."""
    rng = random.Random(0)
    for folder in ("before", "after"):
        Path(folder).mkdir()
    for number in range(count):
        behind, colour = rng.sample(sorted(set(COLOURS) - {"red"}), 2)
        canvas = Canvas(COLOURS[behind], rng.uniform(0.45, 0.55), rng.uniform(0.47, 0.57), rng.uniform(0.26, 0.33))
        canvas.shape(rng.choice(sorted(SHAPES)), COLOURS[colour])
        image = canvas.image()
        image.save(f"before/{number}.png")
        ImageDraw.Draw(image).rectangle((0, 0, 63, 63), outline=COLOURS["red"], width=6)
        image.save(f"after/{number}.png")


@pytest.mark.slow
def test_with_the_defaults_the_klein_miniature_learns_an_edit_of_images_that_it_has_not_seen():
    write_framed_pairs(28)
    unseen = [Path(f"after/{number}.png").rename(f"{number}.png") for number in range(8)]
    run = dreamtune.train("after", references=["before"], prompt="add a frame", model="miniature-klein", reporter=QUIET)

    def framed_and_kept(source):
        """Without guidance, which at klein's usual 4 turns the miniature's frames orange."""
        count = 0
        for target in unseen:
            reference = [Path("before", target.name)]
            (file,) = dreamtune.sample(
                source, prompt="add a frame", reference=reference, guidance=1, output="edits", reporter=QUIET
            )
            same = nearest_colours(np.asarray(Image.open(file))) == nearest_colours(np.asarray(Image.open(target)))
            count += same[:4].mean() > 0.8 and same[8:56, 8:56].mean() > 0.7
        return count

    assert framed_and_kept("miniature-klein") == 0
    assert framed_and_kept(run) >= 6
