"""Buckets and the order of the data."""

import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dreamtune.data.examples import Entry, Example
from dreamtune.data.order import SampleOrder, TrainingSet
from dreamtune.data.samples import split
from dreamtune.data.views import Framing, covering
from dreamtune.files import digest
from dreamtune.settings import Concept

sizes = st.tuples(st.integers(1, 8000), st.integers(1, 8000))
shapes = st.lists(st.sampled_from([(512, 512), (900, 600), (600, 900), (2000, 500)]), min_size=1, max_size=20)


def framing(side=512, **options):
    return Framing.without_model(Concept(**options), side)


def make_order(images, class_images=(), *, total_batch, seed=0, **options):
    return SampleOrder([TrainingSet(images, class_images, framing(**options))], total_batch=total_batch, seed=seed)


def examples(sizes, caption="subject"):
    return [Example(Entry(str(i), bytes, (caption,)), f"{caption}{i}", size) for i, size in enumerate(sizes)]


def test_the_usual_photo_shapes_get_the_usual_buckets():
    photos = [(1000, 1000), (4032, 3024), (1080, 1920), (9000, 1000)]
    assert [framing(512).bucket(size) for size in photos] == [(512, 512), (576, 448), (384, 640), (1024, 256)]
    assert [framing(1024).bucket(size) for size in photos] == [(1024, 1024), (1152, 896), (768, 1344), (2048, 512)]


@given(size=sizes, side=st.integers(8, 200), crop=st.sampled_from(["bucket", "center", "random"]))
def test_every_view_lies_inside_its_image_and_within_the_pixel_budget(size, side, crop):
    for view in framing(8 * side, crop=crop, flip=True).views(*examples([size])):
        (width, height), scaled = view.size, covering(size, view.size)
        assert width % 8 == height % 8 == 0
        assert 0.7 < width * height / (8 * side) ** 2 <= 1
        assert crop == "bucket" or width == height == 8 * side
        assert 0 <= view.left <= scaled[0] - width
        assert 0 <= view.top <= scaled[1] - height
        assert scaled[0] == width or scaled[1] == height


@given(shapes=shapes, batch=st.integers(1, 7), classes=st.integers(0, 9), seed=st.integers(0, 99))
def test_every_image_is_used_once_an_epoch_at_the_right_weight(shapes, batch, classes, seed):
    images, class_images = examples(shapes), examples([(512, 512)] * classes, "class")
    order = make_order(images, class_images, total_batch=batch, seed=seed, prior_weight=0.5)
    per_epoch, class_uses = math.ceil(len(images) / batch), Counter(dict.fromkeys(class_images, 0))
    for epoch in range(3):
        shown = []
        for step in range(epoch * per_epoch, (epoch + 1) * per_epoch):
            samples = order.samples(step)
            own, prior = (
                [sample for sample in samples if sample.caption == caption] for caption in ("subject", "class")
            )
            assert sum(sample.weight for sample in own) == pytest.approx(1)
            assert sum(sample.weight for sample in prior) == pytest.approx(0.5 if classes else 0)
            assert len(prior) == (len(own) if classes else 0)
            batches = split(samples, 2)
            assert sorted(sample.position for part in batches for sample in part) == list(range(len(samples)))
            assert all(len(part) <= 2 and len({sample.view.size for sample in part}) == 1 for part in batches)
            shown += [sample.view.example for sample in own]
            class_uses.update(sample.view.example for sample in prior)
        assert Counter(shown) == Counter(images)
    assert not classes or max(class_uses.values()) - min(class_uses.values()) <= 1


@given(shapes=shapes, step=st.integers(0, 50))
def test_a_step_does_not_depend_on_those_before_it(shapes, step):
    images, class_images = examples(shapes), examples(shapes, "class")
    walked, jumped = (make_order(images, class_images, crop="random", flip=True, total_batch=3, seed=1) for _ in "ab")
    assert [walked.samples(index) for index in range(step + 1)][-1] == jumped.samples(step)


def test_an_image_alone_in_its_bucket_weighs_the_same_as_the_others():
    order = make_order(examples([(512, 512)] * 4 + [(400, 800)]), total_batch=2, seed=0)
    weights = Counter()
    for step in range(3000):
        for sample in order.samples(step):
            weights[sample.view.example] += sample.weight
    assert list(weights.values()) == pytest.approx([600] * 5, rel=0.04)


def test_each_of_several_captions_gets_its_turn():
    image = Example(Entry("a", bytes, ("one", "two", "three")), "a", (64, 64))
    order = make_order([image], total_batch=1, seed=0)
    assert list(Counter(order.samples(step)[0].caption for step in range(900)).values()) == pytest.approx(
        [300] * 3, abs=45
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "4684ee0687a5"),
        ({"repeats": 1000}, "a941fa72f2ca"),
        ({"repeats": 2.5, "flip": True, "caption_dropout": 0.3}, "d47f909b1a0b"),
        ({"repeats": 3, "shuffle_tags": True, "tag_dropout": 0.3}, "e08faf5a2c95"),
    ],
)
def test_the_order_is_the_one_that_stored_runs_began_with(options, expected):
    three = [(512, 512), (900, 600), (600, 900)]
    images = [Example(Entry(str(i), bytes, ("a, b, c", "d, e")), str(i), three[i % 3]) for i in range(40)]
    order = make_order(images, examples([(512, 512)] * 7, "class"), total_batch=3, seed=5, **options)
    steps = [
        [(sample.view.example.digest, sample.view.flip, sample.caption) for sample in order.samples(i)]
        for i in range(90)
    ]
    assert digest(steps)[:12] == expected


def test_only_the_samples_that_are_asked_for_are_made(monkeypatch):
    worded = []
    monkeypatch.setattr("dreamtune.data.cycle.varied", lambda caption, *_: worded.append(caption))
    make_order(examples([(512, 512), (900, 600)] * 10), total_batch=4, repeats=1000).samples(0)
    assert len(worded) == 4
