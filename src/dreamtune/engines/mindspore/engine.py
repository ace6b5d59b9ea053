"""Takes whole steps in MindSpore, where the weights and the optimizer's state stay between them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn

from dreamtune.engines.mindspore import update
from dreamtune.engines.mindspore.tensors import Array, fetch, send
from dreamtune.engines.mindspore.translation import Gradient, Loss, Translator
from dreamtune.errors import DreamtuneError
from dreamtune.models.model import Model
from dreamtune.progress.reporter import Reporter
from dreamtune.progress.wording import counted
from dreamtune.runtime.graphs import shapes
from dreamtune.runtime.modules import own_forwards
from dreamtune.settings import Resolved
from dreamtune.tensors.named import Tensors
from dreamtune.training.step import CLEAN_STEPS_TO_DOUBLE, Step

# The entries of `Step.state`: those that each weight has, and those that the step has once.
SLOTS = ("weights/{}", "optimizer/{}/exp_avg", "optimizer/{}/exp_avg_sq")
COUNT = "optimizer/{}/step"
COUNTERS = ("updates", "peak_norms", "loss_scale", "clean_steps")


class MindSporeEngine:
    def __init__(
        self, step: Step, loss: Loss, leaves: Tensors, model: Model, settings: Resolved, reporter: Reporter
    ) -> None:
        """Takes over from `step` as it stands. After this, only its `metrics` are current until `write_back`."""
        if model.plan.eight_bit:
            raise DreamtuneError("--engine mindspore lacks this run's 8-bit moments. Go on with --engine torch.")
        self._step, self._model, self._settings, self._reporter = step, model, settings, reporter
        self._translator = Translator(loss, list(leaves.values()))
        self._gradients: dict[object, Gradient] = {}
        # The weights that lie end to end in each leaf: itself, or all of a network's LoRA.
        self._members = [[x for x in step.weights if x == leaf or x.startswith(f"{leaf}.")] for leaf in leaves]
        self._sizes = [tuple(step.weights[name].numel() for name in names) for names in self._members]
        self._owners = [
            send(torch.repeat_interleave(torch.tensor(sizes, dtype=torch.int32))) if sizes[1:] else None
            for sizes in self._sizes
        ]
        state = step.state()
        self._counters = {name: send(state[name]) for name in COUNTERS if name in state}
        self._scale_of_one = send(torch.ones(()))
        self._held = [
            [send(torch.cat([state[slot.format(name)].flatten() for name in names])) for slot in SLOTS]
            for names in self._members
        ]

    def __call__(self, batches: Sequence[Tensors], rate_factor: float) -> None:
        scale = self._counters.get("loss_scale", self._scale_of_one)
        totals: list[Array] = []
        for batch in batches:
            loss, gradients = self._gradient(batch)([weight for weight, *_ in self._held], batch, scale)
            totals = list(map(update.added, totals, (loss, *gradients))) if totals else [loss, *gradients]
        self._update(totals[0], totals[1:], scale, send(torch.tensor(self._settings.lr * rate_factor)))

    @torch.no_grad()
    def write_back(self) -> None:
        """Brings the torch step and its model up to date. Call it before anything reads either."""
        state = self._step.state()
        for name, counter in self._counters.items():
            state[name].copy_(fetch(counter))
        for names, sizes, arrays in zip(self._members, self._sizes, self._held, strict=True):
            for slot, array in zip(SLOTS, arrays, strict=True):
                for name, piece in zip(names, fetch(array).split(sizes), strict=True):
                    state[slot.format(name)].copy_(piece.view(self._step.weights[name].shape))
        for name in self._step.weights:
            state[COUNT.format(name)].copy_(state["updates"])
        self._step.refresh()

    def _gradient(self, batch: Tensors) -> Gradient:
        if shapes(batch) not in self._gradients:
            rows, _, height, width = batch["latents"].shape
            size = "x".join(str(side * self._model.source.stride) for side in (width, height))
            self._reporter.say(f"Compiling the step for {counted(rows, 'image')} at {size}.")
            with _stock_layers(self._model.network("unet")):
                self._gradients[shapes(batch)] = self._translator.translate(batch)
        return self._gradients[shapes(batch)]

    def _update(self, loss: Array, gradients: Sequence[Array], scale: Array, rate: Array) -> None:
        settings, counters = self._settings, self._counters
        sums = map(update.sums_of_squares, gradients, self._owners, map(len, self._sizes))
        finite, divisor, metrics, counters["updates"], counters["peak_norms"] = update.judge(
            loss, scale, counters["updates"], counters["peak_norms"], settings.max_grad_norm, *sums
        )
        constants = settings.beta1, settings.beta2, settings.epsilon, settings.weight_decay
        for held, gradient in zip(self._held, gradients, strict=True):
            held[:] = update.adamw(*held, gradient, finite, divisor, counters["updates"], rate, constants)
        if "loss_scale" in counters:
            counters["loss_scale"], counters["clean_steps"] = update.rescale(
                finite, scale, counters["clean_steps"], CLEAN_STEPS_TO_DOUBLE
            )
        self._step.metrics.copy_(fetch(metrics))


def _stock_layers(network: nn.Module) -> AbstractContextManager[None]:
    """Sets aside the detours of `runtime.cpu_layers`, which pay only with PyTorch's own kernels."""
    return own_forwards(layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
