"""The trainers that are timed. Each takes the same workload and returns the seconds of each step."""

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

RANK = 4
SAMPLING_STEPS = 4


@dataclass(frozen=True)
class Workload:
    """What a contender is given to do. The fields are named after dreamtune's options."""

    model: Path
    method: str = "lora"
    resolution: int = 512
    batch_size: int = 1
    accumulate: int = 1
    train_text_encoder: bool = False
    steps: int = 1
    device: str = "cpu"
    precision: str = "bf16"

    @property
    def on_cuda(self) -> bool:
        return self.device.startswith("cuda")


def ours(workload: Workload, reporter: dreamtune.Reporter | None = None, **options: object) -> list[float]:
    """Trains through the public interface. A step's time includes reading its cached batch and logging it."""
    with TemporaryDirectory() as scratch:
        photos = Path(scratch, "photos")
        photos.mkdir()
        rng = np.random.default_rng(0)
        for number in range(workload.batch_size * workload.accumulate):
            pixels = rng.integers(256, size=(workload.resolution, workload.resolution, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(photos / f"{number}.png")
        run = dreamtune.train(
            photos,
            prompt="a photo of sks dog",
            output=Path(scratch, "run"),
            checkpoint_every=workload.steps,
            preset="plain",
            reporter=reporter or dreamtune.Reporter(),
            **{"no_previews": True} | vars(workload) | options,
        )
        return [json.loads(line)["seconds"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def ours_eager(workload: Workload) -> list[float]:
    return ours(workload, eager=True)


def stock(workload: Workload, compile_mode: str | None = None) -> list[float]:
    """Trains with diffusers and peft as a careful user would: in mixed precision, on images and text encoded once."""
    from diffusers import DDPMScheduler, UNet2DConditionModel

    frozen_dtype = DTYPES[workload.precision] if workload.method == "lora" else None
    unet = UNet2DConditionModel.from_pretrained(workload.model / "unet", dtype=frozen_dtype).to(workload.device)
    make_stock_trainable(unet, workload)
    if compile_mode:
        unet.compile(mode=compile_mode)
    encoder = None
    if workload.train_text_encoder:
        from transformers import CLIPTextModel

        encoder = CLIPTextModel.from_pretrained(workload.model / "text_encoder", dtype=frozen_dtype).to(workload.device)
        make_stock_trainable(encoder, workload, ("q_proj", "k_proj", "v_proj", "out_proj"))
    step = stock_step(unet, DDPMScheduler.from_pretrained(workload.model / "scheduler"), workload, encoder)
    return _timed(lambda: step().item(), workload)


def stock_sampling(workload: Workload) -> list[float]:
    """Generates with diffusers' pipeline. A whole image counts as one step."""
    from diffusers import DiffusionPipeline, DPMSolverMultistepScheduler

    pipeline = DiffusionPipeline.from_pretrained(workload.model, dtype=DTYPES[workload.precision]).to(workload.device)
    pipeline.scheduler = DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    return _timed(lambda: pipeline("a dog", workload.resolution, workload.resolution, SAMPLING_STEPS), workload)


def ours_sampling(workload: Workload) -> list[float]:
    from dreamtune.models.registry import open_model
    from dreamtune.models.sources.locate import locate
    from dreamtune.sampling.sampler import Prompt, Sampler

    model = open_model(locate(str(workload.model)), Runtime(torch.device(workload.device), workload.precision))
    sampler = Sampler(model, Preview(resolution=workload.resolution, steps=SAMPLING_STEPS))
    return _timed(lambda: list(sampler.generate(Prompt.encode(model, "a dog"))), workload)


def _timed(work: Callable[[], object], workload: Workload) -> list[float]:
    return timeit.repeat(work, "gc.enable()", number=1, repeat=workload.steps, globals={"gc": gc})


def stock_compiled(workload: Workload) -> list[float]:
    return stock(workload, "default")


def stock_reduce_overhead(workload: Workload) -> list[float]:
    return stock(workload, "reduce-overhead")


def make_stock_trainable(
    network: Any, workload: Workload, layers: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0")
) -> None:
    from diffusers.training_utils import cast_training_params
    from peft import LoraConfig

    network.train().requires_grad_(workload.method != "lora")
    if workload.method == "lora":
        network.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=list(layers)))
        cast_training_params(network)


def stock_step(
    unet: Any, scheduler: Any, workload: Workload, encoder: Any = None, fused: bool | None = None
) -> Callable[[], torch.Tensor]:
    """A function that takes one step of the stock loop on random inputs, and returns its last micro-batch's loss."""
    dtype = DTYPES[workload.precision]
    device = torch.device(workload.device)
    networks = [unet] if encoder is None else [unet, encoder]
    weights = [weight for network in networks for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4 if workload.method == "lora" else 5e-6, fused=fused)
    scaler = torch.amp.GradScaler(device.type, enabled=workload.precision == "fp16")
    latent_mean, cached_text, added_conditions = _random_encodings(unet, workload)
    tokens = torch.randint(49_000, (workload.batch_size, 77), device=device)

    def backward() -> torch.Tensor:
        latents = latent_mean + 0.01 * torch.randn_like(latent_mean)
        noise = torch.randn_like(latent_mean)
        timesteps = torch.randint(1000, (workload.batch_size,), device=device)
        with torch.autocast(device.type, dtype, enabled=workload.precision != "fp32"):
            noisy = scheduler.add_noise(latents, noise, timesteps).to(dtype)
            text = encoder(tokens)[0] if encoder else cached_text
            prediction = unet(noisy, timesteps, text, added_cond_kwargs=added_conditions).sample
        predicts_velocity = scheduler.config.prediction_type == "v_prediction"
        target = scheduler.get_velocity(latents, noise, timesteps) if predicts_velocity else noise
        loss = mse_loss(prediction.float(), target)
        scaler.scale(loss / workload.accumulate).backward()
        return loss

    def step() -> torch.Tensor:
        losses = [backward() for _ in range(workload.accumulate)]
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=fused)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return losses[-1]

    return step


def _random_encodings(unet: Any, workload: Workload) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any] | None]:
    """Stand-ins for a cached batch: latents (batch, 4, H/8, W/8), text (batch, 77, width), and SDXL's conditions."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(workload.batch_size, *shape, device=workload.device)

    latents = random(4, workload.resolution // 8, workload.resolution // 8)
    text = random(77, unet.config.cross_attention_dim).to(DTYPES[workload.precision])
    if not unet.config.addition_embed_type:
        return latents, text, None
    pooled_width = unet.config.projection_class_embeddings_input_dim - 6 * unet.config.addition_time_embed_dim
    return latents, text, {"text_embeds": random(pooled_width), "time_ids": random(6)}
