"""The one trainer: encode, release the encoders, then loop."""

from functools import partial
from pathlib import Path

from dreamtune.adapters.methods import export, make_trainable
from dreamtune.data.cache import Cache
from dreamtune.data.schedule import Schedule
from dreamtune.errors import DreamtuneError
from dreamtune.events import Reporter
from dreamtune.families.registry import Model
from dreamtune.files import remove, replacing
from dreamtune.runs import METRICS_FILE, RunFolder
from dreamtune.runtime.graphs import CudaRecorder
from dreamtune.settings import Resolved
from dreamtune.training.checkpoints import read_state, write_state
from dreamtune.training.feed import Feed
from dreamtune.training.metrics import MetricsLog
from dreamtune.training.objective import Objective
from dreamtune.training.previews import Previews
from dreamtune.training.rates import rate_factor
from dreamtune.training.runner import StepRunner
from dreamtune.training.step import Step


class Trainer:
    def __init__(
        self, model: Model, schedule: Schedule, cache: Cache, settings: Resolved, reporter: Reporter, start: int = 0
    ) -> None:
        """Gets ready to take the steps after checkpoint `start`."""
        self.model, self.settings, self._reporter = model, settings, reporter
        self._run, self._steps = RunFolder(settings.output), range(start, settings.steps)
        runtime = model.runtime
        objective = Objective(model.source.noise_schedule, runtime.device, settings.min_snr, settings.noise_offset)
        self._previews = Previews(model, settings, reporter)
        self.feed = Feed(schedule, objective, model, cache, settings)
        self.feed.fill(self._steps, reporter)
        self.step = Step(partial(objective.loss, model), make_trainable(model, settings), settings, runtime)
        if start:
            self.step.restore(read_state(self._run.checkpoint(start)))
        self.runner = StepRunner(self.step, reporter)
        if runtime.has_graphs and not settings.eager and (pairs := self.feed.common_pairs(self._steps)):
            self.runner.capture(pairs, CudaRecorder())

    def train(self) -> Path:
        """Returns the path of the result."""
        settings = self.settings
        log = MetricsLog(self._run.path / METRICS_FILE, self._steps, self._reporter)
        if self._steps:
            self._reporter.progress("Training", self._steps.start, settings.steps)
        for index in self._steps:
            factor, done = rate_factor(settings, index), index + 1
            self.runner(self.feed.batches(index), factor)
            save, preview = done % settings.checkpoint_every == 0 or done == settings.steps, self._previews.due(done)
            log.add(done, settings.lr * factor, self.step.metrics, wait=save or preview)
            if save:
                self._save(done)
            if preview:
                with self.step.result_in_place():
                    self._previews.draw(done)
            if save or preview:
                log.restart_clock()
        if not self.step.updates:
            raise DreamtuneError("Every step overflowed, so nothing was learnt. Try more --steps, or --precision fp32.")
        with self.step.result_in_place():
            return export(self.model, settings, settings.steps, self._run.path)

    def _save(self, step: int) -> None:
        if not all(weight.isfinite().all() for weight in self.step.weights.values()):
            raise DreamtuneError(f"By step {step:,} the weights were no longer numbers. Try a lower --lr.")
        with replacing(self._run.checkpoint(step)) as draft:
            write_state(draft, self.step.state())
            if self.settings.method != "full":
                with self.step.result_in_place():
                    export(self.model, self.settings, step, draft)
        if keep := self.settings.keep_checkpoints:
            for old in [saved for saved in self._run.checkpoint_steps() if saved <= step][:-keep]:
                remove(self._run.checkpoint(old))
