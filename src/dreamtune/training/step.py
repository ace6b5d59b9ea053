"""The training step. Its two halves take tensors and change tensors in place: they never read one on the host."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dreamtune.adapters.methods import Trainable
from dreamtune.errors import DreamtuneError
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.runtime.device import Runtime
from dreamtune.settings import Resolved
from dreamtune.tensors.named import Tensors, overwrite, prefixed, under
from dreamtune.training.optimizers import gradients, is_text, make_optimizer

FIRST_LOSS_SCALE, CLEAN_STEPS_TO_DOUBLE = 2.0**16, 2000
MOST_EMA_DECAY = 0.9999


class Step:
    def __init__(
        self,
        loss: Callable[[Tensors], Tensor],
        trainable: Trainable,
        settings: Resolved,
        runtime: Runtime,
        plan: MemoryPlan,
    ) -> None:
        self.weights, self.refresh, self.runtime = trainable.weights, trainable.refresh, runtime
        self._loss, self._max_norm = loss, settings.max_grad_norm or float("inf")
        for weight in self.weights.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        device = next(iter(self.weights.values())).device  # the CPU, if the optimizer is offloaded
        self.optimizer = make_optimizer(self.weights, settings, device, plan)
        self.ema = {name: weight.detach().clone() for name, weight in self.weights.items()} if settings.ema else {}
        self.ema_age = 0
        self.plan = plan
        self.half_updated = False  # an update has begun and not ended, so the state is that of no step
        self._gain, self._constrain = 1, trainable.constrain
        self.text_learns = torch.ones((), device=device)
        self._stopping = {name: x for name, x in self.weights.items() if settings.text_encoder_steps and is_text(name)}
        self.tallies = torch.zeros(2, device=device)  # what processes add up besides gradients
        self.loss_sum, self.overflows = self.tallies
        self.rate_factor, self.updates, self.clean_steps, self.loss_scale = (
            torch.zeros((), device=device) for _ in range(4)
        )
        self.loss_scale.fill_(FIRST_LOSS_SCALE if runtime.precision == "fp16" else 1)
        self.peak_norms = torch.zeros(len(self.weights), device=device)  # shows which weights ever had a gradient
        self.metrics = torch.zeros(3, device=device)  # the last step's loss, gradient norm, and 1 if it was skipped

    def accumulate(self, batch: Tensors) -> None:
        if saturates := self.runtime.saturates:
            self.runtime.overflowed()  # whatever came before is not this pass's doing
        loss = self._loss(batch)
        loss.backward((self._gain * self.loss_scale).to(loss.device))
        self.loss_sum += loss.detach().to(self.loss_sum.device)
        if saturates:
            self.overflows += self.runtime.overflowed()

    @torch.no_grad()
    def update(self) -> None:
        if self._stopping:  # or they would go on counting towards the clipping
            torch._foreach_mul_(gradients(self._stopping), self.text_learns)
        norms = self.gradient_norms()
        norm = torch.linalg.vector_norm(norms) / self.loss_scale
        finite = norm.isfinite() & self.loss_sum.isfinite() & (self.overflows == 0)
        skip = (~finite).float()
        # One division undoes the loss scale and clips.
        divisor = self.loss_scale * ((norm + 1e-6) / self._max_norm).clamp(min=1)
        self.half_updated = True
        self.optimizer.step(self.rate_factor, divisor, skip, self.text_learns)
        self._constrain()
        self.refresh()
        self.updates += finite
        self.peak_norms.copy_(torch.where(finite, self.peak_norms.maximum(norms), self.peak_norms))
        if self.ema:
            age = self.updates + self.ema_age
            decay = (age / (age + 9)).clamp(max=MOST_EMA_DECAY) * (age > 1)
            share = (1 - decay) * finite
            for name, average in self.ema.items():
                average.lerp_(self.weights[name], share)
        if self.runtime.precision == "fp16":
            self._adjust_loss_scale(finite)
        self.metrics.copy_(torch.stack([self.loss_sum, norm, skip]))
        self.clear()
        self.half_updated = False

    def continue_average(self, average: Tensors, updates: int) -> None:
        """As the original latent diffusion code does, whose decay runs one update ahead of diffusers'."""
        own = {name: self._own_part(f"ema/{name}", whole) for name, whole in average.items() if name in self.ema}
        overwrite({name: self.ema[name] for name in own}, own)
        self.ema_age = updates + 1

    def gradient_norms(self) -> Tensor:
        return torch.stack(torch._foreach_norm(gradients(self.weights), 2, torch.float32))

    def clear(self) -> None:
        """Zeroed, never set to None: a captured graph writes to these addresses."""
        torch._foreach_zero_([*gradients(self.weights), self.tallies])

    def _adjust_loss_scale(self, finite: Tensor) -> None:
        """Halves it on overflow, and doubles it after a long clean stretch."""
        clean = (self.clean_steps + 1) * finite
        grow = clean >= CLEAN_STEPS_TO_DOUBLE
        self.loss_scale *= (1 + grow) / (1 + ~finite)
        self.clean_steps.copy_(clean * ~grow)

    def state(self) -> dict[str, Tensor]:
        """All that a step changes."""
        return self._own_state() | prefixed("optimizer/", self.optimizer.state())

    def whole_state(self) -> dict[str, Tensor]:
        """As a checkpoint holds it. Every process must ask."""
        return self.state()

    @torch.no_grad()
    def resume(self, saved: Iterable[tuple[str, Tensor]], *, other_settings: bool = False) -> None:
        """Takes what `whole_state` gave, a tensor at a time.

        If it was saved under other settings, it may lack a moving average or some optimizer state. Those start afresh.
        """
        state = self.state()
        # A run that moves to an fp16 device starts its loss scale afresh.
        missing = state.keys() - self._scaler_state().keys()
        for name, tensor in saved:
            if name in state and (part := self._own_part(name, tensor)).shape == state[name].shape:
                state[name].copy_(part)
                missing.discard(name)
        if other_settings:
            overwrite({name: x for name, x in self.ema.items() if f"ema/{name}" in missing}, self.weights)
            missing = {name for name in missing if not name.startswith(("ema/", "optimizer/"))}
        if missing:
            raise DreamtuneError(f"The checkpoint lacks {min(missing)}, so this run cannot go on from it.")
        self.restore(state)

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        return whole

    def restore(self, state: Tensors) -> None:
        overwrite(self._own_state(), state)
        self.optimizer.restore(under("optimizer/", state))
        self.refresh()
        self.half_updated = False

    def _own_state(self) -> dict[str, Tensor]:
        weights = prefixed("weights/", self.weights) | prefixed("ema/", self.ema)
        return {"updates": self.updates, "peak_norms": self.peak_norms} | self._scaler_state() | weights

    def _scaler_state(self) -> dict[str, Tensor]:
        scaled = self.runtime.precision == "fp16"
        return {"clean_steps": self.clean_steps, "loss_scale": self.loss_scale} if scaled else {}

    @contextmanager
    def result_in_place(self) -> Iterator[None]:
        """Within this, the model holds what the user will get: the moving average, if there is one."""
        if not self.ema:
            yield
            return
        # Taken first, so that running out of memory cannot leave the swap half done.
        spare = torch.empty_like(max(self.ema.values(), key=torch.numel), memory_format=torch.contiguous_format)
        self._swap_ema(spare.view(-1))
        try:
            yield
        finally:
            self._swap_ema(spare.view(-1))

    @torch.no_grad()
    def _swap_ema(self, spare: Tensor) -> None:
        for name, average in self.ema.items():
            held = spare[: average.numel()].view(average.shape).copy_(self.weights[name])
            self.weights[name].copy_(average)
            average.copy_(held)
        self.refresh()
