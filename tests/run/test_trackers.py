"""A tracker that fails costs one warning, and nothing else."""

import errno
import socket
import struct
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from tensorboardX.record_writer import RecordWriter

from dreamtune import DreamtuneError
from dreamtune.run import trackers
from dreamtune.run.folder import RunFolder
from dreamtune.run.layout import Layout
from tests.helpers import losses, photo, scalars


def settings(*report_to, log_dir=None):
    output = Path("theirs/.dreamtune").absolute()
    return SimpleNamespace(report_to=report_to, log_dir=log_dir, output=output, name="run", shaping=dict)


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    wandb = pytest.importorskip("wandb")
    wandb.teardown()
    yield wandb
    wandb.teardown()  # so that a failure here does not fail later tests, which count child processes


@pytest.mark.windows
def test_each_start_has_its_own_event_file_as_tensorboardx_would_write_it(listener):
    for _ in range(2):
        with trackers.tracking(settings("tensorboard", log_dir=Path("logs")), Layout(Path()), listener) as (tracker,):
            tracker.scalars(1, {"loss": 0.5})
            tracker.images(1, [photo()])
    assert not listener.said
    assert scalars(Path("logs"))["loss"] == [0.5, 0.5]
    first, _ = Path("logs").glob("*tfevents*.dreamtune")
    assert socket.gethostname() not in first.name.split(".")
    rest = first.read_bytes()
    stock = RecordWriter("stock")
    while rest:
        (length,) = struct.unpack_from("<Q", rest)
        stock.write(rest[12 : 12 + length])
        rest = rest[16 + length :]
    stock.close()
    assert Path("stock").read_bytes() == first.read_bytes()


def test_a_full_disk_of_logs_costs_one_warning(train, listener, monkeypatch):
    opened = Path.open

    def full_after_one_step(path, *arguments, **options):
        if "tfevents" in path.name and path.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        return opened(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", full_after_one_step)
    run = train(report_to="tensorboard", log_dir="logs", steps=4, checkpoint_every=2)
    assert listener.said.count(f"Cannot write into {Path('logs').absolute()}: No space left") == 1
    assert len(losses(run)) == 4
    assert RunFolder(run).checkpoint_steps()[-1] == 4


def test_a_tracker_that_hangs_is_left_behind(listener, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(trackers.TensorBoard, "scalars", lambda *_: ended.wait())
    with trackers.tracking(settings("tensorboard"), Layout(Path()), listener) as (tracker,):
        for step in range(100):
            tracker.scalars(step, {"loss": 0.5})
    ended.set()
    assert listener.said.count("did not answer") == 1


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["suspend", "kill"])
def test_wandb_keeps_out_of_an_old_tools_folder_and_may_lose_its_service(mishap, listener, monkeypatch, offline_wandb):
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 2)
    chosen = settings("wandb", log_dir=Path("theirs/logs"))
    with trackers.tracking(chosen, Layout(chosen.output.parent), listener) as (tracker,):
        (service,) = trackers._wandb_services()
        getattr(service, mishap)()
        for step in range(20):
            tracker.scalars(step, {"loss": 0.5})
    assert listener.said.count("Reporting to wandb has stopped") == 1
    assert not trackers._wandb_services()
    assert (chosen.output / "logs/wandb").is_dir()
    assert not chosen.log_dir.exists()


def test_wandbs_service_ends_with_the_run(listener, offline_wandb):
    before = psutil.Process().children()
    with trackers.tracking(settings("wandb"), Layout(Path()), listener) as (tracker,):
        tracker.scalars(1, {"loss": 0.5})
        assert psutil.Process().children() != before
    assert not listener.said
    assert psutil.Process().children() == before


def test_wandbs_service_ends_if_the_run_is_refused(listener, offline_wandb, monkeypatch):
    def refuse(**_):
        offline_wandb.setup()  # this starts the service, as `init` does before it asks the server
        assert psutil.Process().children() != before
        raise offline_wandb.errors.CommError("permission denied")

    before = psutil.Process().children()
    monkeypatch.setattr(offline_wandb, "init", refuse)
    refused = pytest.raises(DreamtuneError, match="wandb did not start: permission denied")
    with refused, trackers.tracking(settings("wandb"), Layout(Path()), listener):
        pass
    assert psutil.Process().children() == before
