"""Running out of system memory or of disk is put into words."""

import errno
import os
import re
from pathlib import Path

import pytest
import torch

import dreamtune
from dreamtune import DreamtuneError
from dreamtune.console import reporting
from dreamtune.files import replacing, scratch
from dreamtune.run.folder import RunFolder
from dreamtune.run.metrics import MetricsLog
from dreamtune.runtime.weight_files import WeightFile


def allocate_in_python(*_, **__):
    bytes(2**60)


def allocate_in_torch(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def map_file(*_, **__):
    raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))


def fill_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("stage", "allocate"),
    [
        ("data.examples.decode", allocate_in_python),
        ("families.loading.skeleton", allocate_in_torch),
        ("runtime.weight_files.safe_open", map_file),
        ("training.feed.stack", allocate_in_torch),
        ("runtime.tensors._bytes", allocate_in_python),
    ],
)
def test_training_that_runs_out_of_ram_says_so(stage, allocate, train, monkeypatch):
    monkeypatch.setattr(f"dreamtune.{stage}", allocate)
    with pytest.raises(DreamtuneError, match=r"^The computer has run out of memory \(RAM\)\. Close"):
        train()


@pytest.mark.parametrize("allocate", [allocate_in_python, allocate_in_torch, map_file])
def test_a_file_too_large_for_ram_is_not_called_damaged(allocate, listener, monkeypatch):
    torch.save({"weight": torch.ones(1)}, "model.ckpt")
    monkeypatch.setattr(torch, "load", allocate)
    with pytest.raises((MemoryError, OSError, RuntimeError)):
        WeightFile(Path("model.ckpt")).tensors()
    with pytest.raises(DreamtuneError, match=r"^The computer has run out of memory"):
        dreamtune.convert("model.ckpt", "model", reporter=listener)


def test_a_checkpoint_is_kept_when_there_is_no_ram_to_read_it(train, monkeypatch):
    run = train(steps=1)
    monkeypatch.setattr("dreamtune.runtime.weight_files.read_header", map_file)
    with pytest.raises(DreamtuneError, match="run out of memory"):
        train(steps=2)
    assert RunFolder(run).checkpoint_steps() == [1]


def full(folder):
    return pytest.raises(DreamtuneError, match=re.escape(f"Cannot write into {Path(folder).absolute()}: No space left"))


@pytest.mark.windows
def test_a_full_disk_is_named_by_its_folder(listener, monkeypatch):
    with full("work"), reporting(listener), scratch(Path("work")) as folder, replacing(folder / "file"):
        fill_disk()
    log = MetricsLog(Path("run/metrics.jsonl"), range(1), listener, [], "loss")
    monkeypatch.setattr(os, "fsync", fill_disk)
    with full("run"), reporting(listener):
        log.flush()
    with full("models"):
        dreamtune.convert("miniature", "models/model", reporter=listener)


@pytest.mark.windows
def test_no_message_names_a_draft(listener):
    Path("taken/inner").mkdir(parents=True)
    with pytest.raises(DreamtuneError, match=r"^file: No such"), reporting(listener), replacing(Path("file")) as draft:
        (draft / "missing" / "inner").write_text("")
    with pytest.raises(OSError) as caught, scratch(Path("work")) as folder:
        Path("taken").rename(folder / "missing" / "inner")
    assert ".draft" not in str(caught.value)
