"""All that a run writes as it trains: metrics, previews, checkpoints and results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from dreamtune.errors import counted
from dreamtune.events import Reporter
from dreamtune.run.folder import METRICS_FILE, SAMPLES, RunFolder, result_files
from dreamtune.run.layout import Layout
from dreamtune.run.metrics import MetricsLog, add_validation, lacks_validation
from dreamtune.run.publisher import Publisher
from dreamtune.run.trackers import Tracker, tracking
from dreamtune.sampling import Picture
from dreamtune.settings import Resolved
from dreamtune.stopping import Stopped
from dreamtune.training.checkpoints import save_checkpoint
from dreamtune.training.exports import Snapshot


class Records:
    """Writes nothing, as befits every process but the leader."""

    def begin(self, steps: range) -> None: ...

    def log(self, step: int, lr: float, metrics: Tensor, extra: Mapping[str, float]) -> None: ...

    def lacks_validation(self, step: int) -> bool:
        """Whether the step was saved while its validation was cut short."""
        return False

    def add_validation(self, step: int, loss: float) -> None: ...

    def due(self, step: int) -> bool:
        """Whether a replaced tool would write weights now."""
        return False

    def stalled(self) -> bool:
        return False

    def seconds_a_step(self) -> float:
        """0 until a step has been logged."""
        return 0.0

    def previewed(self) -> set[int]:
        """The steps that have previews."""
        return set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        yield

    def save(self, snapshot: Snapshot, *, checkpoint: bool) -> None: ...

    def checkpoint(self, snapshot: Snapshot) -> None: ...

    def previews(self, step: int, pictures: Sequence[Picture]) -> None: ...

    def end(self, *, stopped: bool) -> list[Path]:
        """Returns the paths of the result."""
        return []


class RunRecords(Records):
    def __init__(self, settings: Resolved, layout: Layout, trackers: Sequence[Tracker], reporter: Reporter) -> None:
        self._settings, self._trackers, self._reporter = settings, trackers, reporter
        self._run, self._publisher = RunFolder(settings.output), Publisher(layout, settings, reporter)

    def begin(self, steps: range) -> None:
        name = self._publisher.layout.loss_name
        self._log = MetricsLog(self._run.path / METRICS_FILE, steps, self._reporter, self._trackers, name)

    def log(self, step: int, lr: float, metrics: Tensor, extra: Mapping[str, float]) -> None:
        self._log.put(step, lr, metrics, extra)

    def lacks_validation(self, step: int) -> bool:
        return lacks_validation(self._run.path / METRICS_FILE, step)

    def add_validation(self, step: int, loss: float) -> None:
        add_validation(self._run.path / METRICS_FILE, step, loss)

    def due(self, step: int) -> bool:
        return bool(self._publisher.due(step, checkpoint=False))

    def stalled(self) -> bool:
        return self._log.stalled

    def seconds_a_step(self) -> float:
        return self._log.seconds_a_step

    def previewed(self) -> set[int]:
        return set(self._run.previews())

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._log.paused():
            yield

    def save(self, snapshot: Snapshot, *, checkpoint: bool) -> None:
        """The result goes first: if the disk has room for only one of the two, that is the one to have."""
        try:
            self._publisher.publish(snapshot, checkpoint=checkpoint)
        except OSError:
            with suppress(OSError):
                self.checkpoint(snapshot)  # then the same command has only the export left to do
            raise
        if checkpoint:
            self.checkpoint(snapshot)

    def checkpoint(self, snapshot: Snapshot) -> None:
        with save_checkpoint(self._run, snapshot.step, snapshot.state, self._settings.keep_checkpoints) as folder:
            for name, kind in result_files(self._settings).items() if self._settings.method != "full" else ():
                snapshot.write(folder / name, kind)

    def previews(self, step: int, pictures: Sequence[Picture]) -> None:
        for index, picture in enumerate(pictures):
            picture.save(self._run.path / SAMPLES / f"step-{step:06d}-{index + 1}.png")
            self._publisher.preview(picture, step, index)
        for tracker in self._trackers:
            tracker.images(step, [picture.image for picture in pictures])

    def end(self, *, stopped: bool) -> list[Path]:
        if stopped:
            saved = max(self._run.checkpoint_steps(), default=0)
            raise Stopped(f"Stopped and saved at step {saved:,}. The same command continues from there.")
        if skipped := self._log.skipped:
            self._reporter.say(f"{counted(skipped, 'step')} overflowed and changed nothing. A few are usual in fp16.")
        return self._publisher.results


@contextmanager
def keeping_records(settings: Resolved, layout: Layout, reporter: Reporter) -> Iterator[Records]:
    with tracking(settings, layout, reporter) as trackers:
        yield RunRecords(settings, layout, trackers, reporter)
