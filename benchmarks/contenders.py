"""The trainers that are timed. Each takes the same workload and returns the seconds of each step."""

import json
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import mse_loss

import dreamtune
from benchmarks.flow_inputs import Inputs
from benchmarks.quantisers import Quantiser
from benchmarks.timed_models import CAPTION
from benchmarks.workload import Timing, Workload, timed
from dreamtune.models.family import Family
from dreamtune.models.table import FAMILIES
from dreamtune.runtime.device import DTYPES, Runtime
from dreamtune.settings import Preview

SAMPLING_STEPS = 4
UNET_LAYERS = ("to_q", "to_k", "to_v", "to_out.0")


def ours(workload: Workload, reporter: dreamtune.Reporter | None = None, **options: object) -> Timing:
    """Trains through the public interface. A step's time includes reading its cached batch and logging it."""
    # The check of quantising comes before the timed steps, takes minutes, and learns nothing from random weights.
    unchecked = patch("dreamtune.training.quantising.QuantisationCheck._verdict", return_value=({}, 1.0, 0))
    with TemporaryDirectory() as scratch, unchecked:
        photos = Path(scratch, "photos")
        write_noise(photos, workload)
        settings = {"no_previews": True, "prompt": "a photo of sks dog"} | vars(workload)
        if family := settings.pop("flow_family"):
            settings |= {"prompt": CAPTION, "rank": workload.rank, "layers": "transformer", "distilled": False}
            if FAMILIES[family].only_edits:
                settings["references"] = [shutil.copytree(photos, Path(scratch, "references"))]
        run = dreamtune.train(
            photos,
            output=Path(scratch, "run"),
            checkpoint_every=workload.steps,
            preset="plain",
            reporter=reporter or dreamtune.Reporter(),
            **settings | options,
        )
        seconds = [json.loads(line)["seconds"] for line in (run / "metrics.jsonl").read_text().splitlines()]
        if options.get("method", workload.method) != "lora" or workload.train_text_encoder:
            return Timing(seconds)
        return Timing(seconds, lora_weights(next(run.glob("*.safetensors"))))


def write_noise(folder: Path, workload: Workload) -> None:
    """Writes the images of one step."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(workload.batch_size * workload.accumulate):
        pixels = rng.integers(256, size=(workload.resolution, workload.resolution, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")


def lora_weights(file: Path) -> int:
    return sum(tensor.numel() for tensor in load_file(file).values() if tensor.ndim > 1)


def stock(
    workload: Workload,
    compile_mode: str | None = None,
    *,
    checkpointed: bool = False,
    quantiser: Quantiser | None = None,
) -> Timing:
    """Trains with diffusers and peft as a careful user would: in mixed precision, on images and text encoded once."""
    from diffusers import DDPMScheduler
    from diffusers.utils.logging import disable_progress_bar

    disable_progress_bar()
    denoiser = _stock_denoiser(workload, quantiser, checkpointed=checkpointed)
    if compile_mode and (workload.flow_family or quantiser):
        for module in denoiser.modules():  # a block at a time, as diffusers advises for transformers
            if type(module).__name__ in (denoiser._repeated_blocks or denoiser._no_split_modules):
                module.compile(mode=compile_mode)
    elif compile_mode:
        denoiser.compile(mode=compile_mode)
    if workload.flow_family:
        step = _stock_flow_step(denoiser, workload)
    else:
        encoder = _stock_encoder(workload) if workload.train_text_encoder else None
        step = stock_step(denoiser, DDPMScheduler.from_pretrained(workload.model / "scheduler"), workload, encoder)

    def checked_step() -> None:
        if not step().isfinite():
            raise FloatingPointError("its loss is not a number")

    weights = sum(weight.numel() for name, weight in denoiser.named_parameters() if ".lora_" in name)
    return Timing(timed(checked_step, workload), weights or None)


def _stock_denoiser(workload: Workload, quantiser: Quantiser | None, *, checkpointed: bool) -> Any:
    family = FAMILIES[workload.flow_family or "sd1"]
    frozen_dtype = DTYPES[workload.precision] if workload.method == "lora" else None
    network_class = resolve_name(family.networks[family.denoiser])
    network = network_class.from_pretrained(workload.model / family.denoiser, dtype=frozen_dtype).requires_grad_(False)
    if checkpointed:
        network.enable_gradient_checkpointing()
    if quantiser:
        quantiser.convert(network, workload)
    network.to(workload.device)
    make_stock_trainable(network, workload, _block_layers(network, family) if workload.flow_family else UNET_LAYERS)
    return network


def _block_layers(transformer: Any, family: Family) -> list[str]:
    """Returns the paths of the blocks' linear layers, but for those that only references would pass through."""
    paths = [path for path, module in transformer.named_modules() if isinstance(module, torch.nn.Linear)]
    if family.reference_layers:
        paths = [path for path in paths if not re.search(family.reference_layers, path)]
    return [path for path in paths if family.in_layer_set("transformer", path)]


def _stock_encoder(workload: Workload) -> Any:
    from transformers import CLIPTextModel

    frozen_dtype = DTYPES[workload.precision] if workload.method == "lora" else None
    encoder = CLIPTextModel.from_pretrained(workload.model / "text_encoder", dtype=frozen_dtype).to(workload.device)
    make_stock_trainable(encoder, workload, ("q_proj", "k_proj", "v_proj", "out_proj"))
    return encoder


def stock_sampling(workload: Workload) -> Timing:
    """Generates with diffusers' pipeline. A whole image counts as one step."""
    from diffusers import DiffusionPipeline, DPMSolverMultistepScheduler

    pipeline = DiffusionPipeline.from_pretrained(workload.model, dtype=DTYPES[workload.precision]).to(workload.device)
    pipeline.scheduler = DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
    pipeline.set_progress_bar_config(disable=True)
    return Timing(timed(lambda: pipeline("a dog", workload.resolution, workload.resolution, SAMPLING_STEPS), workload))


def ours_sampling(workload: Workload) -> Timing:
    from dreamtune.models.registry import open_model
    from dreamtune.models.sources.locate import locate
    from dreamtune.sampling.sampler import Prompt, Sampler

    model = open_model(locate(str(workload.model)), Runtime(torch.device(workload.device), workload.precision))
    sampler = Sampler(model, Preview(resolution=workload.resolution, steps=SAMPLING_STEPS))
    return Timing(timed(lambda: list(sampler.generate(Prompt.encode(model, "a dog"))), workload))


def make_stock_trainable(network: Any, workload: Workload, layers: Sequence[str] = UNET_LAYERS) -> None:
    from diffusers.training_utils import cast_training_params
    from peft import LoraConfig

    network.train().requires_grad_(workload.method != "lora")
    if workload.method == "lora":
        network.add_adapter(LoraConfig(r=workload.rank, lora_alpha=workload.rank, target_modules=list(layers)))
        cast_training_params(network)


def stock_step(
    unet: Any, scheduler: Any, workload: Workload, encoder: Any = None, fused: bool | None = None
) -> Callable[[], torch.Tensor]:
    """A function that takes one step of the stock loop on random inputs, and returns its last micro-batch's loss."""
    dtype = DTYPES[workload.precision]
    device = torch.device(workload.device)
    latent_mean, cached_text, added_conditions = _random_encodings(unet, workload)
    tokens = torch.randint(49_000, (workload.batch_size, 77), device=device)

    def loss() -> torch.Tensor:
        latents = latent_mean + 0.01 * torch.randn_like(latent_mean)
        noise = torch.randn_like(latent_mean)
        timesteps = torch.randint(1000, (workload.batch_size,), device=device)
        with torch.autocast(device.type, dtype, enabled=workload.precision != "fp32"):
            noisy = scheduler.add_noise(latents, noise, timesteps).to(dtype)
            text = encoder(tokens)[0] if encoder else cached_text
            prediction = unet(noisy, timesteps, text, added_cond_kwargs=added_conditions).sample
        predicts_velocity = scheduler.config.prediction_type == "v_prediction"
        target = scheduler.get_velocity(latents, noise, timesteps) if predicts_velocity else noise
        return mse_loss(prediction.float(), target)

    return _optimizer_step(loss, [unet] if encoder is None else [unet, encoder], workload, fused)


def _stock_flow_step(transformer: Any, workload: Workload) -> Callable[[], torch.Tensor]:
    latents, predict = getattr(Inputs(transformer, workload), str(workload.flow_family))()

    def loss() -> torch.Tensor:
        noise = torch.randn_like(latents)
        times = torch.randn(workload.batch_size, device=latents.device).sigmoid()
        noisy = torch.lerp(latents, noise, times.view(-1, *[1] * (latents.ndim - 1)).to(latents.dtype))
        with torch.autocast(latents.device.type, latents.dtype, enabled=workload.precision != "fp32"):
            prediction = predict(noisy, times)
        return mse_loss(prediction.float(), (noise - latents).float())

    return _optimizer_step(loss, [transformer], workload)


def _optimizer_step(
    loss: Callable[[], torch.Tensor], networks: list[Any], workload: Workload, fused: bool | None = None
) -> Callable[[], torch.Tensor]:
    weights = [weight for network in networks for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4 if workload.method == "lora" else 5e-6, fused=fused)
    scaler = torch.amp.GradScaler(torch.device(workload.device).type, enabled=workload.precision == "fp16")

    def step() -> torch.Tensor:
        for _ in range(workload.accumulate):
            last_loss = loss()
            scaler.scale(last_loss / workload.accumulate).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=fused)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return last_loss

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
