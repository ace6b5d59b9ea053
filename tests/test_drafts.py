"""A dead process's drafts go, and a live one's stay."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import dreamtune
from dreamtune.files import remove_drafts, replacing, scratch

WRITER = """
import sys
from pathlib import Path
from dreamtune.files import replacing
for _ in range(int(sys.argv[2])):
    with replacing(Path(sys.argv[1]), durable=False) as draft:
        draft.write_text("half")
        if sys.argv[2] == "1":
            print(flush=True)
            sys.stdin.read()
"""
pytestmark = pytest.mark.windows


def writer(target, times=1):
    command = [sys.executable, "-c", WRITER, str(target), str(times)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


@contextmanager
def killed_afterwards(target):
    """Within this, another process is half way through writing the file."""
    with writer(target) as process:
        process.stdout.readline()
        yield
        process.kill()
        process.wait()


def drafts():
    return list(Path().rglob(".draft-dreamtune-*"))


def write(target):
    with replacing(Path(target), durable=False) as draft:
        draft.write_text("whole")


def test_the_next_write_removes_a_dead_draft_and_spares_a_live_one():
    with killed_afterwards("theirs"):
        write("ours")
        remove_drafts(Path())
        assert [(draft / "theirs").read_text() for draft in drafts()] == ["half"]
    write("ours")
    assert os.listdir() == ["ours"]


def test_scratch_is_empty_and_outlives_a_search():
    remove_drafts(Path("missing"))
    with scratch(Path("missing")) as folder:
        remove_drafts(Path("missing"))
        assert os.listdir(folder) == []
    assert not drafts()


def test_processes_that_write_in_one_folder_leave_each_other_alone():
    for process in [writer(name, 300) for name in "abc"]:
        assert process.communicate()[0] == b""
    remove_drafts(Path())
    assert sorted(os.listdir()) == ["a", "b", "c"]


def test_a_large_folder_is_not_listed_at_every_write(monkeypatch):
    for number in range(2000):
        Path(str(number)).touch()
    listed = []
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    for _ in range(100):
        write(Path("file").absolute())
    assert 1 < len(listed) <= 5


def test_a_drive_without_locks_is_written_to_and_keeps_its_drafts(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with killed_afterwards("theirs"):
        write("ours")
        assert len(drafts()) == 1


def test_caption_removes_dead_drafts_with_nothing_left_to_do(photos, listener):
    inner = photos.rename("inner")
    photos.mkdir()
    inner = inner.rename(photos / "inner")
    for image in list(inner.iterdir()):
        image.with_suffix(".txt").write_text("a dog")
    with killed_afterwards(inner / "0.txt"):
        assert drafts()
    assert dreamtune.caption(photos, reporter=listener) == []
    assert not drafts()


def test_convert_removes_dead_drafts_beside_and_inside_its_target(listener):
    for target in ("model", "model/pytorch_lora_weights.safetensors"):
        with killed_afterwards(target):
            assert drafts()
    dreamtune.convert("miniature", "model", reporter=listener)
    assert not drafts()
    with killed_afterwards("model"):
        assert drafts()
    with pytest.raises(dreamtune.DreamtuneError, match="already exists"):
        dreamtune.convert("miniature", "model", reporter=listener)
    assert not drafts()
