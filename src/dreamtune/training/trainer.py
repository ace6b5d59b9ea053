"""The one trainer: encode, release the encoders, then loop. Every process of a team runs it."""

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from dreamtune.adapters.methods import make_trainable
from dreamtune.data.cache import Cache
from dreamtune.data.order import SampleOrder
from dreamtune.distributed.gradient_sync import make_gradient_sync
from dreamtune.models.model import Model
from dreamtune.models.sources.loading import stored_average
from dreamtune.progress.stopping import Watch
from dreamtune.runtime.graphs import CudaRecorder
from dreamtune.runtime.memory import SharedOutOfMemoryError, out_of_memory, running_out_together
from dreamtune.settings import Resolved
from dreamtune.training.batcher import Batcher
from dreamtune.training.breakdown import Health
from dreamtune.training.checkpoints import Resumption
from dreamtune.training.encodings import Encodings
from dreamtune.training.engine import EngineFactory
from dreamtune.training.exports import Snapshot
from dreamtune.training.objective import Objective
from dreamtune.training.previews import Previews
from dreamtune.training.rates import rate_factor
from dreamtune.training.records import Records
from dreamtune.training.runner import StepRunner
from dreamtune.training.sharded_step import ShardedStep
from dreamtune.training.step import Step


class Trainer:
    def __init__(
        self,
        model: Model,
        schedule: SampleOrder,
        cache: Cache,
        settings: Resolved,
        records: Records,
        watch: Watch,
        resumption: Resumption,
        make_engine: EngineFactory | None = None,
    ) -> None:
        """Gets ready to take the steps that are left."""
        start = resumption.step
        self.model, self.settings, self._records, self._watch = model, settings, records, watch
        self._steps, self._previews = range(start, settings.steps), Previews(model, settings, watch)
        self._world, plan = model.runtime.world, model.plan
        objective = Objective(model.source.noise_schedule, model.runtime.device, settings)
        encodings, loss = Encodings(model, cache, settings), partial(objective.loss, model)
        self._owes_validation, self._owes_files = self._world.any(records.lacks_validation(start), records.due(start))
        validates = self._owes_validation or (settings.validate_every and self._steps)
        validation = schedule.validation_samples() if validates else []
        encodings.fill(chain(chain.from_iterable(map(schedule.samples, self._steps)), validation), watch)
        self._trainable = trainable = make_trainable(model, settings, plan)
        self.batcher, self._loss = Batcher(schedule, encodings, objective, trainable.draw, model, settings), loss
        self.step = (ShardedStep if plan.sharded else Step)(loss, trainable, settings, model.runtime, plan)
        self._health = Health(self.step, loss)
        if settings.ema_style == "ldm":
            self.step.continue_average(*stored_average(model.source))
        if start:
            saved = resumption.state() if self._world.is_main else {}
            self.step.resume(self._world.broadcast(saved), other_settings=bool(resumption.changed))
        learning = trainable.leaves if plan.sharded else trainable.weights
        watch.say(f"{sum(weight.numel() for weight in learning.values()):,} trainable parameters")
        full = settings.method == "full"
        gradient_sync = make_gradient_sync(
            trainable.weights, trainable.leaves, self.step.tallies, self._world, full=full, sharded=plan.sharded
        )
        self.runner = StepRunner(self.step, watch, gradient_sync)
        self._taken = start
        self._saved = start
        self.engine = None
        if make_engine:
            self.engine = make_engine(self.step, loss, trainable.leaves, model, settings, watch)

    def warm_up(self) -> None:
        """Tries the largest batch first, so that a run which starts also finishes. Then captures the step."""
        if self._steps and self.model.runtime.device.type != "cpu":
            self.step.accumulate(self.model.runtime.send(self.batcher.largest(self._steps)))
            self.step.clear()
        if self.model.plan.graphs and (pairs := self.batcher.common_pairs(self._steps)):
            self.runner.capture(pairs, CudaRecorder(self.model.runtime))

    def train(self) -> list[Path]:
        """Returns the paths of the result. If memory runs out, it saves first, for a leaner plan to go on from."""
        try:
            return self._loop()
        except RuntimeError as error:
            if out_of_memory(error) and not self.model.plan.sharded:
                traceback.clear_frames(error.__traceback__)  # they hold the tensors that filled the device
                self._rescue()
            if isinstance(error, SharedOutOfMemoryError):
                self._world.wait()  # a launcher would kill the leader, still saving, once another process has ended
            raise

    def _rescue(self) -> None:
        if self._taken > self._saved and not self.step.half_updated:
            self.runner.drop_graphs()
            self.model.release("vae")
            with self._pause():
                if not self._records.stalled():
                    self._save(self._taken, checkpoint=True)

    def _loop(self) -> list[Path]:
        settings, steps, records = self.settings, self._steps, self._records
        if self._owes_validation:
            records.add_validation(steps.start, self._validation_loss())
        if self._owes_files:
            self._save(steps.start, checkpoint=False)
        self._preview(steps.start)  # the first, or one that an interruption may have cost
        self._watch.deferring, stop = True, False
        records.begin(steps)
        for index in steps:
            factor, done = rate_factor(settings, index), index + 1
            self._take(index, factor)
            stop, publish = self._world.any(done < settings.steps and self._watch.requested(), records.due(done))
            self._log(done, factor)
            checkpoint = stop or done % settings.checkpoint_every == 0 or done == settings.steps
            if checkpoint or publish or self._previews.due(done):
                with self._pause():
                    if (checkpoint or publish) and self._world.any(records.stalled()) == [False]:
                        self._save(done, checkpoint=checkpoint)
                    if stop:
                        break
                    self._preview(done)
        return records.end(stopped=stop)

    @contextmanager
    def _pause(self) -> Iterator[None]:
        """Within this, the torch model and step are up to date, whichever engine trains."""
        with self._records.paused():
            if self.engine:
                self.engine.write_back()
            yield

    def _take(self, index: int, factor: float) -> None:
        if self.settings.text_encoder_steps:
            self.step.text_learns.fill_(index < self.settings.text_encoder_steps)
        (self.engine or self.runner)(self.batcher.batches(index), factor)
        self._taken = index + 1

    def _log(self, step: int, factor: float) -> None:
        every = self.settings.validate_every
        extra = {}
        try:
            if every and (step % every == 0 or step == self.settings.steps):
                extra["validation_loss"] = math.nan
                self.step.updates.item()  # waits for the step, whose time this pause must not swallow
                with self._pause():
                    extra["validation_loss"] = self._validation_loss()
        finally:  # the step stands, even if validating it runs out of memory
            self._records.log(step, self.settings.lr * factor, self.step.metrics, extra)

    def _validation_loss(self) -> float:
        runtime = self.model.runtime
        with running_out_together(runtime.world, self.model.plan.sharded), self.step.result_in_place(), torch.no_grad():
            own = sum(self._loss(runtime.send(batch)).item() for batch in self.batcher.validation_batches())
        return float(sum(self._world.gather(own)))

    def _save(self, step: int, *, checkpoint: bool) -> None:
        if recent := range(self._steps.start, step)[:-3:-1]:
            self._health.check_usable(step, map(self.batcher.probe, recent))
        if step == self.settings.steps and self._world.is_main:
            self._health.check_learnt()
        self._records.save(self._snapshot(step), checkpoint=checkpoint)
        if checkpoint:
            self._saved = step

    def _preview(self, step: int) -> None:
        if self._previews.due(step):
            with self.step.result_in_place():
                self._previews.generate(step, self._records)

    def _snapshot(self, step: int) -> Snapshot:
        images, earlier = self.batcher.schedule.image_count, max(0, self.step.ema_age - 1)
        state = self.step.whole_state()
        return Snapshot(self.model.source, self._trainable, self.settings, step, images, state, earlier)
