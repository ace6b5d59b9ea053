"""The one trainer: encode, release the encoders, then loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from dreamtune.adapters.methods import make_trainable
from dreamtune.data.cache import Cache
from dreamtune.data.schedule import Schedule
from dreamtune.errors import counted
from dreamtune.families.loading import stored_average
from dreamtune.families.registry import Model
from dreamtune.layout import Layout
from dreamtune.runs import METRICS_FILE, RunFolder
from dreamtune.runtime.graphs import CudaRecorder
from dreamtune.settings import Resolved
from dreamtune.stopping import Stopped, Watch
from dreamtune.training.checkpoints import read_state, save_checkpoint
from dreamtune.training.exports import Snapshot
from dreamtune.training.feed import Feed
from dreamtune.training.health import Health
from dreamtune.training.metrics import MetricsLog
from dreamtune.training.objective import Objective
from dreamtune.training.previews import Previews
from dreamtune.training.publisher import Publisher
from dreamtune.training.rates import rate_factor
from dreamtune.training.runner import StepRunner
from dreamtune.training.step import Step
from dreamtune.training.trackers import Tracker


class Trainer:
    def __init__(
        self,
        model: Model,
        schedule: Schedule,
        cache: Cache,
        settings: Resolved,
        layout: Layout,
        trackers: Sequence[Tracker],
        watch: Watch,
        start: int,
    ) -> None:
        """Gets ready to take the steps after checkpoint `start`."""
        self.model, self.settings, self._trackers, self._watch = model, settings, trackers, watch
        self._run, self._steps = RunFolder(settings.output), range(start, settings.steps)
        self._publisher, self._previews = Publisher(layout, settings, watch), Previews(model, settings, watch)
        objective = Objective(model.source.noise_schedule, model.runtime.device, settings)
        self.feed, loss = Feed(schedule, objective, model, cache, settings), partial(objective.loss, model)
        self.feed.fill(self._steps, watch)
        self._trainable = make_trainable(model, settings, model.plan)
        self.step = Step(loss, self._trainable, settings, model.runtime, model.plan)
        self._health = Health(self.step, loss)
        if settings.ema_style == "ldm":
            self.step.continue_average(*stored_average(model.source))
        if start:
            self.step.restore(read_state(self._run.checkpoint(start)))
        watch.say(f"{sum(weight.numel() for weight in self.step.weights.values()):,} trainable parameters")
        self.runner = StepRunner(self.step, watch)

    def warm_up(self) -> None:
        """Tries the largest batch first, so that a run which starts also finishes. Then captures the step."""
        if self._steps and self.model.runtime.device.type != "cpu":
            self.step.accumulate(self.model.runtime.send(self.feed.largest(self._steps)))
            self.step.clear()
        if self.model.plan.graphs and (pairs := self.feed.common_pairs(self._steps)):
            self.runner.capture(pairs, CudaRecorder())

    def train(self) -> list[Path]:
        """Returns the paths of the result."""
        settings, steps, loss_name = self.settings, self._steps, self._publisher.layout.loss_name
        if not steps:
            self._export(steps.start, checkpoint=False)
        self._preview(steps.start)  # the first, or one that an interruption may have cost
        self._watch.deferring = True
        log = MetricsLog(self._run.path / METRICS_FILE, steps, self._watch, self._trackers, loss_name)
        for index in steps:
            factor, done = rate_factor(settings, index), index + 1
            try:
                self.runner(self.feed.batches(index), factor)
            except torch.OutOfMemoryError:
                self._rescue(index, log)
                raise
            stop = done < settings.steps and self._watch.requested()
            checkpoint = stop or done % settings.checkpoint_every == 0 or done == settings.steps
            save = checkpoint or bool(self._publisher.due(done, checkpoint=False))
            with log.recording(done, settings.lr * factor, self.step.metrics, pause=save or self._previews.due(done)):
                if save and not log.stalled:
                    self._save(done, checkpoint=checkpoint)
                if stop:
                    saved = max(self._run.checkpoint_steps(), default=0)
                    raise Stopped(f"Stopped and saved at step {saved:,}. The same command continues from there.")
                self._preview(done)
        if log.skipped:
            self._watch.say(f"{counted(log.skipped, 'step')} overflowed and changed nothing. A few are usual in fp16.")
        return self._publisher.results

    def _rescue(self, step: int, log: MetricsLog) -> None:
        """Saves what has been done, for a leaner plan to go on from."""
        if step > self._steps.start and not self.runner.updating:
            log.flush()
            self._checkpoint(step)

    def _save(self, step: int, *, checkpoint: bool) -> None:
        """The result goes first: if the disk has room for only one of the two, that is the one to have."""
        recent = range(self._steps.start, step)[:-3:-1]
        self._health.check_usable(step, (self.feed.batches(index)[0] for index in recent))
        try:
            self._export(step, checkpoint=checkpoint)
        except OSError:
            with suppress(OSError):
                self._checkpoint(step)  # then the same command has only the export left to do
            raise
        if checkpoint:
            self._checkpoint(step)

    def _export(self, step: int, *, checkpoint: bool) -> None:
        if step == self.settings.steps:
            self._health.check_learnt()
        with self._snapshot(step) as snapshot:
            self._publisher.publish(snapshot, checkpoint=checkpoint)

    def _checkpoint(self, step: int) -> None:
        with save_checkpoint(self._run, step, self.step.state(), self.settings.keep_checkpoints) as lora:
            if self.settings.method != "full":
                with self._snapshot(step) as snapshot:
                    snapshot.write(lora, "kohya")

    def _preview(self, step: int) -> None:
        if self._previews.due(step):
            with self.step.result_in_place():
                self._previews.draw(step, self._publisher, self._trackers)

    @contextmanager
    def _snapshot(self, step: int) -> Iterator[Snapshot]:
        images, averaged = self.feed.schedule.image_count, int(self.step.updates) + max(0, self.step.ema_age - 1)
        with self.step.result_in_place():
            yield Snapshot(self.model.source, self._trainable, self.settings, step, images, self.step.ema, averaged)
