"""Optimizers behind one interface. Each holds all of its state from the start, so that it can be restored in place."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from dreamtune.training.joining import join_neighbours
from dreamtune.training.library_optimizers import library_optimizer

TEXT_ENCODER = "text_encoder"  # how the name of any text encoder's weight begins
PRODIGY_GROUP_STATE = ("d", "d_max", "d_numerator", "k")  # it keeps these in its groups, among the settings
SHAPE_BLIND = ("prodigy", "lion")  # these do not look at a weight's shape, so neighbours can be joined

Weights = Mapping[str, nn.Parameter]


class ParamGroup(NamedTuple):
    weights: Weights
    lr: float
    weight_decay: float
    is_text: bool = False  # text weights may stop learning before the rest


class Optimizer(Protocol):
    capturable: bool

    def step(self, lr_factor: Tensor, divisor: Tensor, skip: Tensor, text_learns: Tensor) -> None:
        """Updates the weights from their gradients divided by `divisor`, at each group's `lr` times `lr_factor`.

        All four are fp32 scalars on the weights' device. Nothing changes if `skip` is 1, and no text weight changes if
        `text_learns` is 0.
        """

    def state(self) -> dict[str, Tensor]:
        """The moments and counts, most of them named `WEIGHT/KEY`."""

    def restore(self, state: Tensors) -> None:
        """Copies in tensors like those of `state()`."""


def gradients(weights: Weights) -> list[Tensor]:
    return [weight.grad for weight in weights.values() if weight.grad is not None]


class FusedAdamW:
    """torch's fused kernel, which also divides and skips on the device."""

    capturable = True

    def __init__(self, groups: Sequence[ParamGroup], settings: Resolved) -> None:
        self._groups = groups
        self._settings = settings
        self._state: dict[str, Tensor] = {}
        for group in groups:
            for name, weight in group.weights.items():
                self._state[f"{name}/exp_avg"] = torch.zeros_like(weight)
                self._state[f"{name}/exp_avg_sq"] = torch.zeros_like(weight)
                self._state[f"{name}/step"] = weight.new_zeros(())

    def step(self, lr_factor: Tensor, divisor: Tensor, skip: Tensor, text_learns: Tensor) -> None:
        for group in self._groups:
            factor = lr_factor * text_learns if group.is_text else lr_factor
            adamw(
                params=list(group.weights.values()),
                grads=gradients(group.weights),
                exp_avgs=self._state_of(group, "exp_avg"),
                exp_avg_sqs=self._state_of(group, "exp_avg_sq"),
                max_exp_avg_sqs=[],
                state_steps=self._state_of(group, "step"),
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                lr=group.lr * factor,
                beta1=self._settings.beta1,
                beta2=self._settings.beta2,
                eps=self._settings.epsilon,
                weight_decay=group.weight_decay,
                amsgrad=False,
                maximize=False,
            )

    def state(self) -> dict[str, Tensor]:
        return self._state

    def restore(self, state: Tensors) -> None:
        overwrite(self._state, state)

    def _state_of(self, group: ParamGroup, key: str) -> list[Tensor]:
        return [self._state[f"{name}/{key}"] for name in group.weights]


class HostSteered:
    """Any torch.optim optimizer. The host must read the device to steer it, so it cannot be captured."""

    capturable = False

    def __init__(self, build: Callable[[list[dict[str, Any]]], Any], groups: Sequence[ParamGroup]) -> None:
        """`build` makes the optimizer from groups as torch.optim takes them."""
        self._groups = groups
        self._optimizer = build([{"params": list(group.weights.values())} for group in groups])
        self._create_state()

    def step(self, lr_factor: Tensor, divisor: Tensor, skip: Tensor, text_learns: Tensor) -> None:
        scalars = torch.stack([lr_factor, divisor, skip, text_learns])  # so that the host waits only once
        host_lr_factor, host_divisor, host_skip, host_text_learns = scalars.tolist()
        if host_skip:
            return
        for group, torch_group in zip(self._groups, self._optimizer.param_groups, strict=True):
            stopped = group.is_text and not host_text_learns
            # A learning rate of zero would not stop them: Prodigy moves such weights all the same.
            torch_group["params"] = [] if stopped else list(group.weights.values())
            torch_group["lr"] = group.lr * host_lr_factor
            torch_group["weight_decay"] = group.weight_decay
            torch._foreach_div_(gradients(group.weights), host_divisor)
        self._optimizer.step()

    def state(self) -> dict[str, Tensor]:
        state = {}
        for name, holder, key in self._entries():
            value = holder[key]
            dtype = torch.float64 if isinstance(value, float) else None  # fp32 would round it
            state[name] = torch.as_tensor(value, dtype=dtype)
        return state

    def restore(self, state: Tensors) -> None:
        for name, holder, key in self._entries():
            if isinstance(holder[key], Tensor):
                holder[key].copy_(state[name])
            else:
                holder[key] = state[name].item()

    def _create_state(self) -> None:
        """Takes a step that moves nothing and is not counted, as torch's optimizers make their state in their first."""
        for torch_group in self._optimizer.param_groups:
            torch_group["lr"] = 0.0
            torch_group["weight_decay"] = 0.0
        self._optimizer.step()
        state = self.state()
        for name in state:
            if name.endswith("/step"):
                state[name] = torch.zeros_like(state[name])
        self.restore(state)

    def _entries(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        """Yields each piece of state as its name in a checkpoint, the optimizer's dict that holds it, and its key."""
        for group in self._groups:
            for name, weight in group.weights.items():
                weight_state = self._optimizer.state[weight]
                for key in weight_state:
                    if not key.startswith("qmap"):  # bitsandbytes' constant tables, shared by all weights
                        yield f"{name}/{key}", weight_state, key
        for index, torch_group in enumerate(self._optimizer.param_groups):
            for key in PRODIGY_GROUP_STATE:
                if key in torch_group:
                    yield f"group-{index}/{key}", torch_group, key


def make_optimizer(weights: Weights, settings: Resolved, device: torch.device, plan: MemoryPlan) -> Optimizer:
    groups = _param_groups(weights, settings)
    if settings.optimizer == "adamw" and not plan.eight_bit and abilities(device).fused_adamw:
        return FusedAdamW(groups, settings)
    if settings.optimizer in SHAPE_BLIND and settings.has_adapter:
        groups = [group._replace(weights=join_neighbours(group.weights)) for group in groups]
    return HostSteered(partial(library_optimizer, settings, plan), groups)


def is_text(name: str) -> bool:
    """Whether the weight of this name is a text encoder's or a new token's."""
    return name.startswith((TOKEN, TEXT_ENCODER))


def _param_groups(weights: Weights, settings: Resolved) -> list[ParamGroup]:
    """One group for each set of weights that are treated alike, in the order of their first weights."""
    alike: dict[tuple[float, float, bool], dict[str, nn.Parameter]] = defaultdict(dict)
    for name, weight in weights.items():
        treatment = (_lr(name, settings), _weight_decay(name, settings), is_text(name))
        alike[treatment][name] = weight
    return [ParamGroup(members, *treatment) for treatment, members in alike.items()]


def _lr(name: str, settings: Resolved) -> float:
    if name.startswith(TOKEN):
        lr = settings.token_lr or settings.lr
    elif name.startswith(TEXT_ENCODER):
        lr = settings.text_encoder_lr or settings.lr
    else:
        lr = settings.lr
    if name.endswith(".up"):
        return lr * settings.lora_plus
    return lr


def _weight_decay(name: str, settings: Resolved) -> float:
    if name.startswith(TEXT_ENCODER) and settings.text_encoder_weight_decay is not None:
        return settings.text_encoder_weight_decay
    return settings.weight_decay
