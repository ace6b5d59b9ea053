"""Optimizers behind one interface. Each holds all of its state from the start, so that it can be restored in place."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from dreamtune.runtime.abilities import abilities
from dreamtune.runtime.memory import MemoryPlan
from dreamtune.runtime.tensors import Tensors, overwrite
from dreamtune.settings import Resolved

Weights = Mapping[str, nn.Parameter]


class Group(NamedTuple):
    weights: Weights
    rate: float
    decay: float


Groups = list[Group]


class Optimizer(Protocol):
    capturable: bool

    def step(self, rate_factor: Tensor, divisor: Tensor, skip: Tensor) -> None:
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

    def step(self, rate_factor: Tensor, divisor: Tensor, skip: Tensor) -> None:
        for weights, rate, decay in self._groups:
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
                lr=rate * rate_factor,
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

    def __init__(self, kind: Any, groups: Groups, settings: Resolved) -> None:
        self._groups = groups
        self._optimizer = kind(
            [{"params": list(weights.values()), "weight_decay": decay} for weights, _, decay in groups],
            lr=0.0,
            betas=(settings.beta1, settings.beta2),
            eps=settings.epsilon,
        )
        self._optimizer.step()  # at a rate of zero and with no gradient, this only makes the state
        self.restore({name: value * 0 if name.endswith("/step") else value for name, value in self.state().items()})

    def step(self, rate_factor: Tensor, divisor: Tensor, skip: Tensor) -> None:
        if skip.item():
            return
        for (weights, rate, _), group in zip(self._groups, self._optimizer.param_groups, strict=True):
            group["lr"] = rate * rate_factor.item()
            torch._foreach_div_(gradients(weights), divisor.item())
        self._optimizer.step()

    def state(self) -> dict[str, Tensor]:
        return {name: torch.as_tensor(holder[key]) for name, holder, key in self._slots()}

    def restore(self, state: Tensors) -> None:
        for name, holder, key in self._slots():
            if isinstance(holder[key], Tensor):
                holder[key].copy_(state[name])
            else:
                holder[key] = state[name].item()

    def _slots(self) -> list[tuple[str, dict[str, Any], str]]:
        return [
            (f"{name}/{key}", self._optimizer.state[weight], key)
            for weights, *_ in self._groups
            for name, weight in weights.items()
            for key in self._optimizer.state[weight]
            if not key.startswith("qmap")  # bitsandbytes' constant tables, shared by all weights
        ]


def make_optimizer(weights: Weights, settings: Resolved, device: torch.device, plan: MemoryPlan) -> Optimizer:
    text = {name: weight for name, weight in weights.items() if name.startswith("text_encoder")}
    unet = {name: weight for name, weight in weights.items() if name not in text}
    text_decay = settings.text_encoder_weight_decay
    both = (
        Group(unet, settings.lr, settings.weight_decay),
        Group(
            text, settings.text_encoder_lr or settings.lr, settings.weight_decay if text_decay is None else text_decay
        ),
    )
    groups = [group for group in both if group.weights]
    if plan.eight_bit:
        from dreamtune.training.eight_bit import AdamW8bit, RoundingAdamW8bit

        return HostSteered(RoundingAdamW8bit if plan.bf16_weights else AdamW8bit, groups, settings)
    if abilities(device).fused_adamw:
        return FusedAdamW(groups, settings)
    return HostSteered(torch.optim.AdamW, groups, settings)
