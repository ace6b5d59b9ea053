"""The training loop that all the networks share, and the saving of a pipeline."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from diffusers import DiffusionPipeline
from diffusers.utils import make_image_grid
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from dreamtune.miniature.drawing import SHAPES

PREVIEW_PROMPTS = [
    *(f"a {colour} {shape} on blue" for colour in ("red", "yellow") for shape in SHAPES),
    *["a creature"] * 6,
    *["a sks creature on green"] * 6,
]


def adamw(parameters: Iterable[nn.Parameter]) -> Optimizer:
    return torch.optim.AdamW(parameters, lr=2e-3, betas=(0.9, 0.99), weight_decay=0, fused=True)


def fit(
    model: nn.Module,
    optimizers: list[Optimizer],
    batch_loss: Callable[[], Tensor],
    steps: int,
    save: Callable[[], None] | None = None,
) -> None:
    """Trains the model and then freezes it, calling `save` every 1000 steps before the last."""
    model.to(memory_format=torch.channels_last)
    schedules = [
        OneCycleLR(optimizer, optimizer.defaults["lr"], steps, pct_start=0.04, cycle_momentum=False)
        for optimizer in optimizers
    ]
    average = 0.0
    for step in range(1, steps + 1):
        with torch.autocast("cpu", torch.bfloat16):
            loss = batch_loss()
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        average += loss.item() / 100
        if step % 100 == 0:
            print(f"step {step}/{steps}: loss {average:.4f}", flush=True)
            average = 0.0
        if save and step % 1000 == 0 and step < steps:
            save()
    model.to(memory_format=torch.contiguous_format).eval().requires_grad_(False)


def save_pipeline(pipeline: DiffusionPipeline, previews: list[Image.Image], folder: Path) -> None:
    """Writes the pipeline to the folder in fp16, and the previews beside it as one PNG."""
    copy.deepcopy(pipeline).to(torch.float16).save_pretrained(folder)
    # transformers loads in the dtype of the config, which has to be fp32 like the other networks.
    text_config = copy.deepcopy(pipeline.text_encoder.config)
    text_config.architectures = [type(pipeline.text_encoder).__name__]
    text_config.dtype = torch.float32
    text_config.save_pretrained(folder / "text_encoder")
    make_image_grid(previews, rows=len(previews) // 6, cols=6).save(folder.with_suffix(".png"))
