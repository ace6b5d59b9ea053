"""Sends metrics and previews to TensorBoard and Weights & Biases. Neither may hang a run, or end it."""

import struct
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil
from PIL import Image

from dreamtune.errors import DreamtuneError, first_line, in_plain_words
from dreamtune.files import naming
from dreamtune.progress.reporter import Reporter
from dreamtune.run.folder import LOGS, MARK
from dreamtune.run.layout import Layout
from dreamtune.settings import Resolved

PATIENCE_SECONDS = 60


class Tracker(Protocol):
    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def images(self, step: int, images: Sequence[Image.Image]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Writes each event at once. tensorboardX's writer has a thread that dies of an error, and then blocks for ever."""

    def __init__(self, folder: Path) -> None:
        from tensorboardX import record_writer, summary
        from tensorboardX.proto.event_pb2 import Event

        self._event = Event
        self._summary = summary
        self._checksum = record_writer.masked_crc32c
        self._file = folder / f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}{MARK}"

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._append(step, [self._summary.scalar(name, value) for name, value in values.items()])

    def images(self, step: int, images: Sequence[Image.Image]) -> None:
        tagged = {f"validation/{number}": np.asarray(image) for number, image in enumerate(images)}
        self._append(step, [self._summary.image(tag, pixels, dataformats="HWC") for tag, pixels in tagged.items()])

    def close(self) -> None:
        pass

    def abandon(self) -> None:
        pass

    def _append(self, step: int, summaries: Sequence[Any]) -> None:
        records = [self._record(step=step, summary=summary) for summary in summaries]
        if not self._file.exists():
            self._file.parent.mkdir(parents=True, exist_ok=True)
            records.insert(0, self._record(file_version="brain.Event:2"))
        with naming(self._file), self._file.open("ab") as file:
            file.writelines(records)

    def _record(self, **fields: Any) -> bytes:
        """An event's length and then the event, each followed by its checksum."""
        event = self._event(wall_time=time.time(), **fields).SerializeToString()
        parts = (struct.pack("<Q", len(event)), event)
        return b"".join(part + struct.pack("<I", self._checksum(part)) for part in parts)


class WeightsAndBiases:
    def __init__(self, folder: Path, settings: Resolved, layout: Layout) -> None:
        if not find_spec("wandb"):
            raise DreamtuneError("Reporting to wandb needs its package: pip install wandb")
        import wandb

        # By default wandb uploads the command line and the console, and a token may stand in either.
        private = wandb.Settings(x_disable_meta=True, console="off", api_key=layout.wandb_key)
        folder.mkdir(parents=True, exist_ok=True)
        earlier = _wandb_services()
        try:
            self._run = wandb.init(
                project=layout.project, name=settings.name, dir=folder, config=settings.shaping(), settings=private
            )
        except wandb.Error as error:
            if _wandb_services() - earlier:
                wandb.teardown()
            raise DreamtuneError(f"wandb did not start: {first_line(error)}") from error
        self._wandb = wandb
        self._own_services = _wandb_services() - earlier

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step)

    def images(self, step: int, images: Sequence[Image.Image]) -> None:
        self._run.log({"validation": [self._wandb.Image(image) for image in images]}, step=step)

    def close(self) -> None:
        self._run.finish()
        if self._own_services:
            self._wandb.teardown()

    def abandon(self) -> None:
        """Kills wandb's service, which Python would otherwise wait for at exit."""
        for service in self._own_services:
            with suppress(psutil.NoSuchProcess):
                service.kill()
                service.wait()
        if self._own_services:
            self._wandb.teardown()


def _wandb_services() -> set[psutil.Process]:
    """The wandb services that this process has started."""
    services = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name().startswith("wandb-core"):
                services.add(child)
    return services


class Guarded:
    """Gives a tracker up, with one warning, when it first fails or does not answer."""

    def __init__(self, name: str, tracker: TensorBoard | WeightsAndBiases, reporter: Reporter) -> None:
        self._name = name
        self._tracker = tracker
        self._reporter = reporter
        self._given_up = False

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._attempt(lambda: self._tracker.scalars(step, values))

    def images(self, step: int, images: Sequence[Image.Image]) -> None:
        self._attempt(lambda: self._tracker.images(step, images))

    def close(self) -> None:
        self._attempt(self._tracker.close)

    def _attempt(self, call: Callable[[], None]) -> None:
        if not self._given_up and (failure := _failure_of(call)):
            self._given_up = True
            self._reporter.say(f"Reporting to {self._name} has stopped, which does not affect training. {failure}")
            _failure_of(self._tracker.abandon)


def _failure_of(call: Callable[[], None]) -> str | None:
    """What went wrong with the call, if anything. It runs in a thread that can be left behind."""
    failures = []

    def run() -> None:
        try:
            call()
        except (Exception, SystemExit) as error:  # wandb exits if its service has failed
            failures.append(in_plain_words(error) or first_line(error))

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    if thread.is_alive():
        return f"It did not answer for {PATIENCE_SECONDS} seconds."
    return failures[0] if failures else None


@contextmanager
def tracking(settings: Resolved, layout: Layout, reporter: Reporter) -> Iterator[list[Tracker]]:
    """Yields the trackers that the settings ask for. Once started, they raise nothing."""
    folder = settings.log_dir or settings.output / LOGS
    trackers: list[Tracker] = []
    with ExitStack() as stack:
        if "tensorboard" in settings.report_to:
            trackers.append(stack.enter_context(closing(Guarded("TensorBoard", TensorBoard(folder), reporter))))
        if "wandb" in settings.report_to:
            # Its logs hold paths, and people upload an old tool's output folder whole.
            private = folder if layout.root == settings.output else settings.output / LOGS
            wandb = WeightsAndBiases(private, settings, layout)
            trackers.append(stack.enter_context(closing(Guarded("wandb", wandb, reporter))))
        yield trackers
