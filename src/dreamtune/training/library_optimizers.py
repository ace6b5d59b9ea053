"""The optimizers that come whole from a library."""

from typing import Any

import torch

from dreamtune.errors import DreamtuneError, first_line
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.settings import Settings
from dreamtune.settings.options import flag


def library_optimizer(settings: Settings, plan: MemoryPlan, groups: list[Any]) -> Any:
    """Builds the optimizer that the settings name, over groups as torch.optim takes them."""
    adam: dict[str, Any] = {"betas": (settings.beta1, settings.beta2), "eps": settings.epsilon}
    user_arguments = settings.optimizer_arguments()
    if plan.eight_bit:
        from dreamtune.training.eight_bit import AdamW8bit, RoundingAdamW8bit

        if plan.bf16_weights:
            return RoundingAdamW8bit(groups, **adam)
        return AdamW8bit(groups, **adam)
    match settings.optimizer:
        case "prodigy":
            from prodigyopt import Prodigy

            defaults = {**adam, "use_bias_correction": True, "safeguard_warmup": True}
            return Prodigy(groups, **(defaults | user_arguments))
        case "lion":
            from lion_pytorch import Lion

            return Lion(groups, **user_arguments)
        case "adafactor":
            from transformers.optimization import Adafactor

            defaults = {"relative_step": False, "scale_parameter": False}
            return Adafactor(groups, **(defaults | user_arguments))
    return torch.optim.AdamW(groups, **adam)


def check_optimizer(settings: Settings) -> None:
    """Raises if --optimizer-arg will not work. It tries a step on a toy weight, before anything slow is done."""
    for name in ("lr", "weight_decay"):
        if name in settings.optimizer_arguments():
            raise DreamtuneError(f"--optimizer-arg cannot set {name}. Give {flag(name)}.")
    weight = torch.nn.Parameter(torch.ones(2, 2))
    weight.grad = torch.ones(2, 2)
    try:
        optimizer = library_optimizer(settings, MemoryPlan(), [{"params": [weight]}])
        optimizer.param_groups[0]["lr"] = 1e-3
        optimizer.step()
    except Exception as error:  # each library checks its arguments in its own way
        raise DreamtuneError(f"{settings.optimizer} does not take this --optimizer-arg: {first_line(error)}") from error
