"""The optimizers that come whole from a library."""

from typing import Any

import torch

from dreamtune.errors import DreamtuneError, first_line
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.settings import Settings
from dreamtune.settings.options import flag


def library_optimizer(settings: Settings, plan: MemoryPlan, groups: list[Any]) -> Any:
    adam = {"betas": (settings.beta1, settings.beta2), "eps": settings.epsilon}
    given = settings.optimizer_arguments()
    if plan.eight_bit:
        from dreamtune.training.eight_bit import AdamW8bit, RoundingAdamW8bit

        return (RoundingAdamW8bit if plan.bf16_weights else AdamW8bit)(groups, **adam)
    match settings.optimizer:
        case "prodigy":
            from prodigyopt import Prodigy

            return Prodigy(groups, **adam | {"use_bias_correction": True, "safeguard_warmup": True} | given)
        case "lion":
            from lion_pytorch import Lion

            return Lion(groups, **given)
        case "adafactor":
            from transformers.optimization import Adafactor

            return Adafactor(groups, **{"relative_step": False, "scale_parameter": False} | given)
    return torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), eps=settings.epsilon)


def check_optimizer(settings: Settings) -> None:
    """Takes a step with the library's own arguments, before anything slow is done."""
    for name in {"lr", "weight_decay"} & settings.optimizer_arguments().keys():
        raise DreamtuneError(f"--optimizer-arg cannot set {name}. Give {flag(name)}.")
    weight = torch.nn.Parameter(torch.ones(2, 2))
    weight.grad = torch.ones(2, 2)
    try:
        optimizer = library_optimizer(settings, MemoryPlan(), [{"params": [weight]}])
        optimizer.param_groups[0]["lr"] = 1e-3
        optimizer.step()
    except Exception as error:  # each library checks its arguments in its own way
        raise DreamtuneError(f"{settings.optimizer} does not take this --optimizer-arg: {first_line(error)}") from error
