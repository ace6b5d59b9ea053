"""The report of a run, and the history that it draws."""

import json

import numpy as np
import pytest

from dreamtune.history import History
from dreamtune.runs import RunFolder


def rows(steps, **more):
    return "".join(json.dumps({"step": step, "loss": 1 / step, "seconds": step / 8} | more) + "\n" for step in steps)


def test_history_thins_to_the_means_of_equal_stretches(tmp_path):
    log = tmp_path / "metrics.jsonl"
    log.write_text(rows(range(1, 1001)) + "\0\0\n[]\n" + rows([1001], loss=None, validation_loss=0.5))
    history = History(log)
    assert history.refresh()
    steps, means = zip(*history.curve("loss", most=10), strict=True)
    assert steps == tuple(range(100, 1001, 100))
    assert means == pytest.approx((1 / np.arange(1, 1001)).reshape(10, 100).mean(axis=1))
    assert history.curve("validation_loss") == [(1001, 0.5)]
    assert history.curve("absent") == []
    assert history.seconds_a_step == np.median(np.arange(952, 1002) / 8)


def test_history_follows_a_file_that_grows_is_cut_back_and_goes(tmp_path):
    history = History(log := tmp_path / "metrics.jsonl")
    assert (history.refresh(), history.last, history.seconds_a_step) == (False, None, None)
    for text, changed, losses in (
        (rows([1, 2])[:-9], True, [1]),
        (rows([1, 2])[:-1], False, [1]),
        (rows([1, 2]), True, [1, 0.5]),
        (rows([1]) + rows([2, 3, 4], loss=7), True, [1, 7, 7, 7]),
        (rows([1]), True, [1]),
    ):
        log.write_text(text)
        assert history.refresh() == changed
        assert history.curve("loss") == list(enumerate(losses, 1))
        assert history.last["step"] == len(losses)
    log.unlink()
    assert (history.refresh(), history.last) == (True, None)


def test_previews_are_listed_by_step_in_the_order_drawn(tmp_path):
    names = ["step-000020-2.png", "step-000020-10.png", "step-1000000-1.png", "step-notes.txt", "0001.png"]
    (tmp_path / "samples").mkdir()
    for path in (paths := [tmp_path / "samples" / name for name in names]):
        path.touch()
    assert list(RunFolder(tmp_path).previews().items()) == [(20, paths[:2]), (1_000_000, paths[2:3])]
