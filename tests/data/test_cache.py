"""The cache is exact and bounded, and class images are made once."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from dreamtune import DreamtuneError
from dreamtune.data.cache import Cache
from dreamtune.models.sources.locate import SHORT_NAMES
from tests.helpers import fingerprint, identical, photo, result

ENCODING = {"Encoding captions", "Encoding images"}


def encoded(listener):
    return {task.split()[1]: total for task, total in listener.totals.items() if task in ENCODING}


def test_a_warm_cache_gives_the_same_run_without_an_encoder(train, trainer, listener):
    cold = train(steps=5)
    assert encoded(listener) == {"captions": 1, "images": 5}
    ours = trainer(steps=5, output="warm")
    assert encoded(listener) == {}
    assert list(ours.model.loaded) == ["unet"]
    assert identical(result(ours.train()[0].parent), result(cold))


def test_only_what_the_schedule_uses_is_encoded(train, listener):
    train(steps=2, flip=True, crop="random")
    assert encoded(listener)["images"] == 2


@pytest.mark.slow
def test_whatever_changes_an_entry_changes_its_key(train, listener, photos, tmp_path):
    model = shutil.copytree(SHORT_NAMES["miniature"], tmp_path / "model")

    def fresh(**options):
        train(steps=5, model=model, **options)
        return encoded(listener)

    def nudge(file):
        tensors = {name: tensor * 1.01 for name, tensor in load_file(file).items()}
        save_file(tensors, file.with_name("new"), {"format": "pt"})
        file.with_name("new").replace(file)

    fresh()
    photo(seed=9).save(photos / "0.png")
    assert fresh() == {"images": 1}
    (photos / "1.txt").write_text("a new caption")
    assert fresh() == {"captions": 1}
    assert fresh(resolution=72) == {"images": 5}
    assert fresh(precision="bf16") == {"captions": 2, "images": 5}
    nudge(model / "vae/diffusion_pytorch_model.safetensors")
    assert fresh() == {"images": 5}
    nudge(model / "text_encoder/model.safetensors")
    assert fresh() == {"captions": 2}


def test_a_damaged_entry_is_encoded_again(train, tmp_path):
    first = train()
    for entry in tmp_path.glob("cache/encoded*/??/*"):
        entry.write_bytes(entry.read_bytes()[:200])
    assert identical(result(train(output="again")), result(first))


def test_eviction_spares_what_a_live_run_holds():
    def fill(cache, *keys):
        for key in sorted(cache.claim(keys)):
            cache.put(key, {"x": torch.zeros(1000)})

    def kept(cache):
        return sorted(path.stem for path in cache.root.glob("??/*"))

    with Cache(limit_bytes=5000) as live:
        fill(live, "aa", "bb")
        with Cache(limit_bytes=0) as other:
            fill(other, "bb", "cc", "dd")
        assert kept(live) == ["aa", "bb"]
    assert len(kept(live)) == 1


@pytest.mark.slow
def test_class_images_are_generated_once_and_topped_up(train, listener):
    train(class_prompt="a creature", class_images=2)
    assert listener.totals["Making class images"] == 2
    train(class_prompt="a creature", class_images=3, seed=5, method="full")
    assert listener.totals["Making class images"] == 1
    train(class_prompt="a creature", class_images=2)
    assert "Making class images" not in listener.totals
    train(class_prompt="a star", class_images=2)
    assert listener.totals["Making class images"] == 2


def test_a_class_folder_keeps_what_it_has(train, tmp_path):
    folder = tmp_path / "class"
    folder.mkdir()
    photo().save(folder / "mine.jpg")
    photo().save(folder / "class-00000.png")
    (folder / "Thumbs.db").touch()
    before = {path: mark for path, mark in fingerprint(folder).items() if path != folder}
    train(class_prompt='a "creature": <any>', class_images=4, class_dir=folder)
    assert before.items() < fingerprint(folder).items()
    assert len({path.read_bytes() for path in folder.glob("*.*g")}) == 4


def test_class_images_of_another_prompt_are_not_borrowed(train, listener):
    for prompt in ("a red circle", "a blue square"):
        train(class_prompt=prompt, class_images=2, class_dir="class")
        assert listener.totals["Making class images"] == 2


def test_a_full_drive_loses_the_oldest_entries_that_no_run_uses(monkeypatch):
    with Cache(1e9) as cache:
        for age, key in enumerate(["new", "old", "leased"]):
            cache.put(key, {"values": torch.zeros(1000)})
            os.utime(cache._path(key), (0, 100 - age))
        cache.claim(["leased"])
        os.utime(cache._path("leased"), (0, 0))

        def stored():
            return {path.stem for path in cache.root.glob("??/*")}

        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4000 * (3 - len(stored()))))
        cache.make_room("It", 3000)
        assert stored() == {"new", "leased"}
        with pytest.raises(DreamtuneError, match="It needs"):
            cache.make_room("It", 9000)
        assert stored() == {"leased"}
