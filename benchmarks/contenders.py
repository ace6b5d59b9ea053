"""The trainers that are timed. Each takes the same job and returns the seconds of each step."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import mse_loss

import dreamtune
from dreamtune.runtime.device import DTYPES

RANK = 4


@dataclass(frozen=True)
class Job:
    model: Path
    method: str
    resolution: int
    batch_size: int
    steps: int
    device: str
    precision: str


def ours(job: Job, reporter: dreamtune.Reporter | None = None, **options: object) -> list[float]:
    """Through the public interface. A step's time includes reading its batch from the cache and logging it."""
    with TemporaryDirectory() as scratch:
        photos, rng = Path(scratch, "photos"), np.random.default_rng(0)
        photos.mkdir()
        for number in range(job.batch_size):
            pixels = rng.integers(256, size=(job.resolution, job.resolution, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(photos / f"{number}.png")
        run = dreamtune.train(
            photos,
            prompt="a photo of sks dog",
            output=Path(scratch, "run"),
            accumulate=1,
            checkpoint_every=job.steps,
            reporter=reporter or dreamtune.Reporter(),
            **vars(job) | options,
        )
        return [json.loads(line)["seconds"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def ours_eager(job: Job) -> list[float]:
    return ours(job, eager=True)


def stock(job: Job) -> list[float]:
    """diffusers and peft as a careful user sets them up: mixed precision, with images and text encoded beforehand."""
    from diffusers import DDPMScheduler, UNet2DConditionModel
    from diffusers.training_utils import cast_training_params
    from peft import LoraConfig

    dtype, device, rows = DTYPES[job.precision], torch.device(job.device), job.batch_size
    scheduler = DDPMScheduler.from_pretrained(job.model / "scheduler")
    unet = UNet2DConditionModel.from_pretrained(job.model / "unet", dtype=dtype if job.method == "lora" else None)
    unet.to(device).train()
    if job.method == "lora":
        unet.requires_grad_(False)
        unet.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
        cast_training_params(unet)
    weights = [weight for weight in unet.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4 if job.method == "lora" else 5e-6)
    scaler = torch.amp.GradScaler(device.type, enabled=job.precision == "fp16")

    def encoded(*shape: int) -> torch.Tensor:
        return torch.randn(rows, *shape, device=device)

    mean, text = encoded(4, job.resolution // 8, job.resolution // 8), encoded(77, unet.config.cross_attention_dim)
    added = None
    if unet.config.addition_embed_type:
        width = unet.config.projection_class_embeddings_input_dim - 6 * unet.config.addition_time_embed_dim
        added = {"text_embeds": encoded(width), "time_ids": encoded(6)}
    text, seconds = text.to(dtype), []
    for _ in range(job.steps):
        began = time.perf_counter()
        latents, noise = mean + 0.01 * torch.randn_like(mean), torch.randn_like(mean)
        timesteps = torch.randint(1000, (rows,), device=device)
        with torch.autocast(device.type, dtype, enabled=job.precision != "fp32"):
            noisy = scheduler.add_noise(latents, noise, timesteps).to(dtype)
            prediction = unet(noisy, timesteps, text, added_cond_kwargs=added).sample
        velocity = scheduler.config.prediction_type == "v_prediction"
        loss = mse_loss(prediction.float(), scheduler.get_velocity(latents, noise, timesteps) if velocity else noise)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - began)
    return seconds
