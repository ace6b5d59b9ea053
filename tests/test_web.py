"""The parts of the web page that need no server."""

import json
import os
import sys
import time
from io import BytesIO

import psutil
import pytest
from PIL import Image

import dreamtune
from dreamtune import DreamtuneError
from dreamtune.data.views import Framing
from dreamtune.settings import Concept
from dreamtune.settings.presets import PRESETS
from dreamtune.web import uploads
from dreamtune.web.album import Album, thumbnail
from dreamtune.web.jobs import PROCESS, VANISHED, read_note, write_note
from dreamtune.web.library import Library
from dreamtune.web.presets import SUBJECTS
from dreamtune.web.run import Run
from tests.helpers import PROMPT, distance, fingerprint, photo

PATIENCE = 300


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def png(seed=0):
    photo(seed=seed).save(content := BytesIO(), "PNG")
    return content.getvalue()


def captions(folder):
    images = dreamtune.check(folder, json=True)["images"]
    return {os.path.basename(image["path"]): image["caption"] for image in images}


def album_and_entries(folder):
    album = Album(Concept(data=str(folder)))
    return album, {os.path.basename(entry.name): entry for entry in album.entries}


@pytest.fixture
def library(tmp_path):
    library = Library(tmp_path / "runs")
    yield library
    for run in library.runs():
        run.training.kill()


@pytest.fixture
def form(photos):
    options = {"data": str(photos), "prompt": PROMPT, "model": "miniature", "name": "dog", "device": "cpu"}
    return {"options": options | {"steps": 100_000}}


def test_without_nicegui_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nicegui", None)
    with pytest.raises(DreamtuneError, match=r'pip install "\.\[ui\]"'):
        dreamtune.ui()


@pytest.mark.parametrize("subject", PRESETS["sd1"])
def test_every_preset_is_a_valid_run_that_uses_the_trigger_word(subject):
    settings = dreamtune.Settings(data="photos", **SUBJECTS[subject].options("zwx", "{elf}"))
    assert "zwx {elf}" in settings.prompt
    assert settings.preset == subject
    assert settings.shaping().keys() <= {"class_prompt"}
    assert settings.class_prompt == ("a photo of a {elf}" if subject == "person" else None)


@pytest.mark.windows
@pytest.mark.parametrize(
    "name", ["../../up.png", "..\\..\\up.png", "/up.png", "C:up.png", "con.png", ".a.png", "a\0.png"]
)
def test_a_dropped_file_lands_in_the_folder_whatever_its_name(tmp_path, name):
    folder = tmp_path / "a" / "b" / "dropped"
    stem, suffix = uploads.split_name(name)
    assert uploads.store(folder, stem, [(suffix, png())]) == []
    assert [path.parent for path in tmp_path.rglob("*.png")] == [folder]
    assert len(captions(folder)) == 1


def test_dropping_overwrites_nothing_and_keeps_pairs_together(tmp_path):
    folder = tmp_path / "dropped"
    for _ in range(2):
        assert uploads.store(folder, "a", [(".png", png(1)), (".txt", b"first")]) == []
    assert uploads.store(folder, "a", [(".png", png(2)), (".txt", b"second")]) == []
    assert uploads.store(folder, "a", [(".jpg", png(3))]) == []
    assert uploads.store(folder, "b", [(".png", png(4)), (".png", png(5))]) == []
    assert uploads.store(folder, "b", [(".txt", b"late")]) == []
    before = fingerprint(folder)
    refused = uploads.store(folder, "a", [(".txt", b"third"), (".exe", b"MZ"), (".png", b"no picture")])
    assert [line.partition(":")[0] for line in sorted(refused)] == ["a.exe", "a.png", "a.txt"]
    assert fingerprint(folder) == before
    assert captions(folder) == {"a.png": "first", "a-2.png": "second", "a-3.jpg": "", "b.png": "late", "b-2.png": ""}
    uploads.remove(folder / "a.png")
    assert "a.png" not in captions(folder)
    assert [path.read_text() for path in folder.rglob("a.txt")] == ["first"]


def test_training_reads_an_edited_caption(photos):
    (photos / "0.caption").write_text("old")
    photo().save(photos / "1.jpg")
    album, entries = album_and_entries(photos)
    for name, text in (("0.png", "new\nlines"), ("1.png", "one of two"), ("2.png", "draft"), ("2.png", "犬")):
        album.set_caption(entries[name], text)
    expected = {"0.png": "new lines", "1.png": "one of two", "1.jpg": "", "2.png": "犬", "3.png": "", "4.png": ""}
    assert captions(photos) == expected


def test_editing_never_costs_a_caption_that_is_kept_elsewhere(photos):
    (photos / "metadata.jsonl").write_text(json.dumps({"file_name": "0.png", "text": "from the table"}))
    (photos / "1.txt").write_bytes("café".encode("cp1252"))
    (photos / "2.txt").write_text("for both")
    photo().save(photos / "2.jpg")
    album, entries = album_and_entries(photos)
    (photos / "3.txt").write_text("written meanwhile")
    before = fingerprint(photos)
    for name, reason in (("0.png", "table"), ("1.png", "UTF-8"), ("2.png", "several"), ("3.png", "elsewhere")):
        with pytest.raises(DreamtuneError, match=reason):
            album.set_caption(entries[name], "new")
    assert fingerprint(photos) == before


def test_a_thumbnail_is_what_training_sees(photos, tmp_path):
    concept = Concept(data=str(photos), crop="center")
    dumped = dreamtune.check(photos, crop="center", resolution=384, dump=tmp_path / "dump", json=True)["images"][3]
    shown = thumbnail(Album(concept).entries[3], Framing((384, 384), 8, concept))
    assert distance(Image.open(BytesIO(shown)), Image.open(dumped["dump"])) < 2


def test_runs_from_the_command_line_are_listed_with_their_state(library, train, listener, monkeypatch):
    seen = []

    def act(task, done, total, detail=""):
        if task == "Training" and done == 2:
            run = library.runs()[0]
            seen.append(run.status())
            if run.name == "failed":
                raise DreamtuneError("The card caught fire.")
            run.stop()
            seen.append(run.status())

    train(output=library.root / "finished")
    monkeypatch.setattr(listener, "progress", act)
    with pytest.raises(dreamtune.Stopped):
        train(output=library.root / "stopped", steps=50)
    with pytest.raises(DreamtuneError):
        train(output=library.root / "failed", steps=50)
    (library.root / "no run").mkdir()
    assert [status.state for status in seen] == ["training", "stopping", "training"]
    assert seen[0].seconds_left > 0
    assert {run.name: (run.status().state, run.status().error) for run in library.runs()} == {
        "finished": ("finished", ""),
        "stopped": ("stopped", ""),
        "failed": ("failed", "The card caught fire."),
    }
    monkeypatch.setattr(listener, "progress", lambda *_: None)
    train(output=library.root / "failed", steps=3)
    assert library.find("failed").status().error == ""


@pytest.mark.windows
def test_a_job_can_be_stopped_before_it_trains_and_is_missed_if_it_dies(library, form):
    run = library.start(form)
    assert Run(run.path).status().state == "training"
    with pytest.raises(DreamtuneError, match="dog is at work"):
        library.check_idle()
    with pytest.raises(DreamtuneError, match="already"):
        library.start(form)
    run.stop()
    wait_for(lambda: run.status().state == "stopped")
    run.resume()
    psutil.Process(read_note(run.training.folder / PROCESS)["pid"]).kill()
    wait_for(lambda: run.status().state == "failed")
    assert run.status().error == VANISHED
    write_note(run.training.folder / PROCESS, {"pid": os.getpid(), "created": 0})  # its number, used again
    assert run.status().state == "failed"


@pytest.mark.slow
def test_resuming_on_changed_photos_is_refused_and_loses_nothing(library, train, photos):
    train(output=library.root / "dog")
    (photos / "0.txt").write_text("another caption")
    run = library.find("dog")
    before = fingerprint(run.path / "checkpoints")
    run.resume(steps=6)
    assert "cannot be resumed: it differs in data" in wait_for(lambda: run.status().error)
    assert fingerprint(run.path / "checkpoints") == before
