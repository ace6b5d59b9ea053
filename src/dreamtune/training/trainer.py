"""The one trainer: encode, release the encoders, then loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dreamtune.adapters.methods import make_trainable
from dreamtune.data.cache import Cache
from dreamtune.data.schedule import Schedule
from dreamtune.errors import DreamtuneError
from dreamtune.events import Reporter
from dreamtune.families.loading import stored_average
from dreamtune.families.registry import Model
from dreamtune.files import remove, replacing
from dreamtune.layout import Layout
from dreamtune.runs import LORA_FILE, METRICS_FILE, MODEL_FOLDER, RunFolder
from dreamtune.runtime.graphs import CudaRecorder
from dreamtune.settings import Resolved
from dreamtune.training.checkpoints import read_state, write_state
from dreamtune.training.exports import Snapshot
from dreamtune.training.feed import Feed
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
        reporter: Reporter,
        start: int,
    ) -> None:
        """Gets ready to take the steps after checkpoint `start`."""
        self.model, self.settings, self._trackers, self._reporter = model, settings, trackers, reporter
        self._run, self._steps = RunFolder(settings.output), range(start, settings.steps)
        self._publisher = Publisher(layout, settings, reporter)
        objective = Objective(model.source.noise_schedule, model.runtime.device, settings)
        self._previews = Previews(model, settings, reporter)
        self.feed = Feed(schedule, objective, model, cache, settings)
        self.feed.fill(self._steps, reporter)
        self.step = Step(partial(objective.loss, model), make_trainable(model, settings), settings, model.runtime)
        if settings.ema_style == "ldm":
            self.step.continue_average(*stored_average(model.source))
        if start:
            self.step.restore(read_state(self._run.checkpoint(start)))
        reporter.say(f"{sum(weight.numel() for weight in self.step.weights.values()):,} trainable parameters")
        self.runner = StepRunner(self.step, reporter)
        if model.runtime.has_graphs and not settings.eager and (pairs := self.feed.common_pairs(self._steps)):
            self.runner.capture(pairs, CudaRecorder())

    def train(self) -> list[Path]:
        """Returns the paths of the result."""
        settings, steps, loss_name = self.settings, self._steps, self._publisher.layout.loss_name
        if steps.start in (0, settings.steps):
            self._pause(steps.start, checkpoint=False)
        log = MetricsLog(self._run.path / METRICS_FILE, steps, self._reporter, self._trackers, loss_name)
        for index in steps:
            factor, done = rate_factor(settings, index), index + 1
            self.runner(self.feed.batches(index), factor)
            checkpoint = done % settings.checkpoint_every == 0 or done == settings.steps
            pause = checkpoint or self._previews.due(done) or bool(self._publisher.due(done, checkpoint=False))
            log.add(done, settings.lr * factor, self.step.metrics, wait=pause)
            if pause:
                self._pause(done, checkpoint=checkpoint)
                log.restart_clock()
        return self._publisher.results() or [self._own_result()]

    def _pause(self, step: int, *, checkpoint: bool) -> None:
        """In order of worth, in case the disk or the memory runs out: weights, the state to resume from, pictures."""
        if step:
            self._export(step, checkpoint=checkpoint)
        if checkpoint:
            self._save(step)
        if self._previews.due(step):
            with self.step.result_in_place():
                self._previews.draw(step, self._publisher, self._trackers)

    def _export(self, step: int, *, checkpoint: bool) -> None:
        if not all(weight.isfinite().all() for weight in self.step.weights.values()):
            raise DreamtuneError(f"By step {step:,} the weights were no longer numbers. Try a lower --lr.")
        last, full = step == self.settings.steps, self.settings.method == "full"
        if last and not self.step.updates:
            raise DreamtuneError("Every step overflowed, so nothing was learnt. Try more --steps, or --precision fp32.")
        with self._snapshot(step) as snapshot:
            if files := self._publisher.due(step, checkpoint=checkpoint):
                self._publisher.publish(snapshot, files)
            # A whole model is too large to write twice.
            if last and not (full and self._publisher.layout.result):
                with replacing(self._own_result()) as draft:
                    snapshot.write(draft, "pipeline" if full else "kohya", "")

    def _save(self, step: int) -> None:
        with replacing(self._run.checkpoint(step)) as draft:
            write_state(draft, self.step.state())
            if self.settings.method != "full":
                with self._snapshot(step) as snapshot:
                    snapshot.write(draft / LORA_FILE, "kohya", "")
        if keep := self.settings.keep_checkpoints:
            for old in [saved for saved in self._run.checkpoint_steps() if saved <= step][:-keep]:
                remove(self._run.checkpoint(old))

    @contextmanager
    def _snapshot(self, step: int) -> Iterator[Snapshot]:
        images, averaged = self.feed.schedule.image_count, int(self.step.updates) + max(0, self.step.ema_age - 1)
        with self.step.result_in_place():
            yield Snapshot(self.model, self.settings, step, images, self.step.ema, averaged)

    def _own_result(self) -> Path:
        return self._run.path / (MODEL_FOLDER if self.settings.method == "full" else LORA_FILE)
