"""Optimizers behind one interface. Each holds all of its state from the start, so that it can be restored in place."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from dreamtune.adapters.methods import TOKEN
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.runtime.abilities import abilities
from dreamtune.settings import Resolved
from dreamtune.tensors.named import Tensors, overwrite
from dreamtune.training.joining import joined, neighbours
from dreamtune.training.library_optimizers import library_optimizer

GROUP_STATE = ("d", "d_max", "d_numerator", "k")  # what Prodigy keeps beside its settings

Weights = Mapping[str, nn.Parameter]


class Group(NamedTuple):
    weights: Weights
    rate: float
    decay: float
    text: bool = False  # it may stop learning before the rest


Groups = list[Group]


class Optimizer(Protocol):
    capturable: bool

    def step(self, rate_factor: Tensor, divisor: Tensor, skip: Tensor, text_learns: Tensor) -> None:
        """Updates from the gradients divided by `divisor`, unless `skip` is 1."""

    def state(self) -> dict[str, Tensor]: ...

    def restore(self, state: Tensors) -> None: ...


def gradients(weights: Weights) -> list[Tensor]:
    return [weight.grad for weight in weights.values() if weight.grad is not None]


class FusedAdamW:
    """torch's fused kernel, which also divides and skips on the device."""

    capturable = True

    def __init__(self, groups: Groups, settings: Resolved) -> None:
        self._groups, self._settings = groups, settings
        self._state: dict[str, Tensor] = {}
        for weights, *_ in groups:
            for name, weight in weights.items():
                self._state[f"{name}/exp_avg"] = torch.zeros_like(weight)
                self._state[f"{name}/exp_avg_sq"] = torch.zeros_like(weight)
                self._state[f"{name}/step"] = weight.new_zeros(())

    def step(self, rate_factor: Tensor, divisor: Tensor, skip: Tensor, text_learns: Tensor) -> None:
        for weights, rate, decay, text in self._groups:
            first, second, steps = (
                [self._state[f"{name}/{kind}"] for name in weights] for kind in ("exp_avg", "exp_avg_sq", "step")
            )
            adamw(
                list(weights.values()),
                gradients(weights),
                first,
                second,
                [],
                steps,
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                lr=rate * (rate_factor * text_learns if text else rate_factor),
                beta1=self._settings.beta1,
                beta2=self._settings.beta2,
                eps=self._settings.epsilon,
                weight_decay=decay,
                amsgrad=False,
                maximize=False,
            )

    def state(self) -> dict[str, Tensor]:
        return self._state

    def restore(self, state: Tensors) -> None:
        overwrite(self._state, state)


class HostSteered:
    """Any torch.optim optimizer. The host must read the device to steer it, so it cannot be captured."""

    capturable = False

    def __init__(self, build: Callable[[list[dict[str, Any]]], Any], groups: Groups) -> None:
        self._groups = groups
        self._optimizer = build([{"params": list(group.weights.values())} for group in groups])
        for group in self._optimizer.param_groups:
            group |= {"lr": 0.0, "weight_decay": 0.0}
        self._optimizer.step()  # at a rate of zero and with no gradient, this only makes the state
        self.restore({name: value * 0 if name.endswith("/step") else value for name, value in self.state().items()})

    def step(self, rate_factor: Tensor, divisor: Tensor, skip: Tensor, text_learns: Tensor) -> None:
        factor, by, skipped, learns = torch.stack([rate_factor, divisor, skip, text_learns]).tolist()
        if skipped:
            return
        for (weights, rate, decay, text), group in zip(self._groups, self._optimizer.param_groups, strict=True):
            # A rate of zero would not do: Prodigy moves such weights all the same.
            learning = list(weights.values()) if learns or not text else []
            group |= {"params": learning, "lr": rate * factor, "weight_decay": decay}
            torch._foreach_div_(gradients(weights), by)
        self._optimizer.step()

    def state(self) -> dict[str, Tensor]:
        return {
            name: torch.as_tensor(holder[key], dtype=torch.float64 if isinstance(holder[key], float) else None)
            for name, holder, key in self._slots()
        }

    def restore(self, state: Tensors) -> None:
        for name, holder, key in self._slots():
            if isinstance(holder[key], Tensor):
                holder[key].copy_(state[name])
            else:
                holder[key] = state[name].item()

    def _slots(self) -> list[tuple[str, dict[str, Any], str]]:
        groups = enumerate(self._optimizer.param_groups)
        return [
            (f"{name}/{key}", self._optimizer.state[weight], key)
            for weights, *_ in self._groups
            for name, weight in weights.items()
            for key in self._optimizer.state[weight]
            if not key.startswith("qmap")  # bitsandbytes' constant tables, shared by all weights
        ] + [(f"group-{number}/{key}", group, key) for number, group in groups for key in GROUP_STATE if key in group]


def make_optimizer(weights: Weights, settings: Resolved, device: torch.device, plan: MemoryPlan) -> Optimizer:
    groups = _groups(weights, settings)
    if settings.optimizer == "adamw" and not plan.eight_bit and abilities(device).fused_adamw:
        return FusedAdamW(groups, settings)
    if settings.optimizer in ("prodigy", "lion") and settings.has_adapter:
        groups = [group._replace(weights=_joined(group.weights)) for group in groups]
    return HostSteered(partial(library_optimizer, settings, plan), groups)


def _groups(weights: Weights, settings: Resolved) -> Groups:
    alike: dict[tuple[float, float, bool], dict[str, nn.Parameter]] = defaultdict(dict)
    for name, weight in weights.items():
        rate, decay = settings.lr, settings.weight_decay
        if name.startswith(TOKEN):
            rate = settings.token_lr or rate
        elif name.startswith("text_encoder"):
            own_decay = settings.text_encoder_weight_decay
            rate, decay = settings.text_encoder_lr or rate, decay if own_decay is None else own_decay
        alike[rate * (settings.lora_plus if name.endswith(".up") else 1), decay, is_text(name)][name] = weight
    return [Group(members, *key) for key, members in alike.items()]


def is_text(name: str) -> bool:
    return name.startswith((TOKEN, "text_encoder"))


def _joined(weights: Weights) -> Weights:
    """Each run of neighbours under the name of its first, for optimizers that treat all values alike."""
    return {next(iter(run)): joined(list(run.values())) for run in neighbours(weights)}
