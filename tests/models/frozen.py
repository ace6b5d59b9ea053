"""Runs whose frozen weights are kept as a test says, whatever the planner would choose."""

from dataclasses import replace
from unittest.mock import patch

import torch

from dreamtune.models.memory_plan import Storage
from dreamtune.models.model import Model

STREAMED = Storage(resident=0, ring=2**17)  # a few layers of a tiny model


def stored_as(storage):
    """Within this, the denoiser loads so. Text encoders are streamed if it is."""

    def of(model, part):
        if part == model.source.denoiser:
            return storage
        is_frozen_text = part != "vae" and not model.source.family.trains_text
        return replace(storage, quantize="none") if is_frozen_text else Storage()

    return patch.object(Model, "storage", of)


def loss_and_gradient(trainer):
    """Returns those of the first step, with the adapter moved off its start so that all of it has a gradient."""
    step = trainer.step
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in step.weights.values():
            weight += 0.02 * torch.randn(weight.shape, generator=generator)
    for batch in trainer.batcher.batches(0):
        step.accumulate(batch)
    return step.loss_sum.clone(), torch.cat([weight.grad.flatten() for weight in step.weights.values()])
