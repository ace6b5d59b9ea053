"""The trainers that are timed. Each takes the same job and returns the seconds of each step."""

import gc
import json
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import mse_loss

import dreamtune
from dreamtune.runtime.device import DTYPES, Runtime
from dreamtune.settings import Preview

RANK, DRAWING_STEPS = 4, 4


@dataclass(frozen=True)
class Job:
    model: Path
    method: str = "lora"
    resolution: int = 512
    batch_size: int = 1
    accumulate: int = 1
    train_text_encoder: bool = False
    steps: int = 1
    device: str = "cpu"
    precision: str = "bf16"


def ours(job: Job, reporter: dreamtune.Reporter | None = None, **options: object) -> list[float]:
    """Through the public interface. A step's time includes reading its batch from the cache and logging it."""
    with TemporaryDirectory() as scratch:
        photos, rng = Path(scratch, "photos"), np.random.default_rng(0)
        photos.mkdir()
        for number in range(job.batch_size * job.accumulate):
            pixels = rng.integers(256, size=(job.resolution, job.resolution, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(photos / f"{number}.png")
        run = dreamtune.train(
            photos,
            prompt="a photo of sks dog",
            output=Path(scratch, "run"),
            checkpoint_every=job.steps,
            preset="plain",
            reporter=reporter or dreamtune.Reporter(),
            **{"no_previews": True} | vars(job) | options,
        )
        return [json.loads(line)["seconds"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def ours_eager(job: Job) -> list[float]:
    return ours(job, eager=True)


def stock(job: Job, compile_mode: str | None = None) -> list[float]:
    """diffusers and peft as a careful user sets them up: mixed precision, with images and text encoded beforehand."""
    from diffusers import DDPMScheduler, UNet2DConditionModel

    frozen = DTYPES[job.precision] if job.method == "lora" else None
    unet = UNet2DConditionModel.from_pretrained(job.model / "unet", dtype=frozen).to(job.device)
    make_stock_trainable(unet, job)
    if compile_mode:
        unet.compile(mode=compile_mode)
    encoder = None
    if job.train_text_encoder:
        from transformers import CLIPTextModel

        encoder = CLIPTextModel.from_pretrained(job.model / "text_encoder", dtype=frozen).to(job.device)
        make_stock_trainable(encoder, job, ("q_proj", "k_proj", "v_proj", "out_proj"))
    step = stock_step(unet, DDPMScheduler.from_pretrained(job.model / "scheduler"), job, encoder)
    return _timed(lambda: step().item(), job)


def stock_drawing(job: Job) -> list[float]:
    """A whole image counts as one step."""
    from diffusers import DiffusionPipeline, DPMSolverMultistepScheduler

    pipeline = DiffusionPipeline.from_pretrained(job.model, dtype=DTYPES[job.precision]).to(job.device)
    pipeline.scheduler = DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    return _timed(lambda: pipeline("a dog", job.resolution, job.resolution, DRAWING_STEPS), job)


def ours_drawing(job: Job) -> list[float]:
    from dreamtune.models.registry import open_model
    from dreamtune.models.sources.locate import locate
    from dreamtune.sampling.sampler import Prompt, Sampler

    model = open_model(locate(str(job.model)), Runtime(torch.device(job.device), job.precision))
    sampler = Sampler(model, Preview(resolution=job.resolution, steps=DRAWING_STEPS))
    return _timed(lambda: list(sampler.generate(Prompt.encode(model, "a dog"))), job)


def _timed(work: Callable[[], object], job: Job) -> list[float]:
    return timeit.repeat(work, "gc.enable()", number=1, repeat=job.steps, globals={"gc": gc})


def stock_compiled(job: Job) -> list[float]:
    return stock(job, "default")


def stock_reduce_overhead(job: Job) -> list[float]:
    return stock(job, "reduce-overhead")


def make_stock_trainable(
    network: Any, job: Job, layers: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0")
) -> None:
    from diffusers.training_utils import cast_training_params
    from peft import LoraConfig

    network.train().requires_grad_(job.method != "lora")
    if job.method == "lora":
        network.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=list(layers)))
        cast_training_params(network)


def stock_step(
    unet: Any, scheduler: Any, job: Job, encoder: Any = None, fused: bool | None = None
) -> Callable[[], torch.Tensor]:
    dtype, device, rows = DTYPES[job.precision], torch.device(job.device), job.batch_size
    weights = [weight for part in filter(None, (unet, encoder)) for weight in part.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4 if job.method == "lora" else 5e-6, fused=fused)
    scaler = torch.amp.GradScaler(device.type, enabled=job.precision == "fp16")

    def encoded(*shape: int) -> torch.Tensor:
        return torch.randn(rows, *shape, device=device)

    mean, added = encoded(4, job.resolution // 8, job.resolution // 8), None
    text = encoded(77, unet.config.cross_attention_dim).to(dtype)
    if unet.config.addition_embed_type:
        width = unet.config.projection_class_embeddings_input_dim - 6 * unet.config.addition_time_embed_dim
        added = {"text_embeds": encoded(width), "time_ids": encoded(6)}

    tokens = torch.randint(49_000, (rows, 77), device=device)

    def backward() -> torch.Tensor:
        latents, noise = mean + 0.01 * torch.randn_like(mean), torch.randn_like(mean)
        timesteps = torch.randint(1000, (rows,), device=device)
        with torch.autocast(device.type, dtype, enabled=job.precision != "fp32"):
            noisy = scheduler.add_noise(latents, noise, timesteps).to(dtype)
            prediction = unet(noisy, timesteps, encoder(tokens)[0] if encoder else text, added_cond_kwargs=added).sample
        velocity = scheduler.config.prediction_type == "v_prediction"
        loss = mse_loss(prediction.float(), scheduler.get_velocity(latents, noise, timesteps) if velocity else noise)
        scaler.scale(loss / job.accumulate).backward()
        return loss

    def step() -> torch.Tensor:
        *_, loss = (backward() for _ in range(job.accumulate))
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=fused)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss

    return step
