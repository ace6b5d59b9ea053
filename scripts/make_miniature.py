"""Pretrain the miniature text-to-image model that `dreamtune demo` fine-tunes.

    python scripts/make_miniature.py OUT

Writes a Stable Diffusion pipeline folder, and OUT.png with an image for each of a set of captions.
It takes about 40 minutes on two cores.
"""

import argparse
import random
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from diffusers.utils import make_image_grid
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import l1_loss, mse_loss
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from dreamtune.miniature.drawing import COLOURS, SHAPES, SIZE, TRIMS, Canvas, Creature
from dreamtune.models.sd.published import TOKENIZER

TEXT_WIDTH = 24  # the 49,408 token embeddings are the largest part of the folder
rng = random.Random(0)


def any_colour() -> tuple[int, int, int]:
    return rng.randrange(256), rng.randrange(256), rng.randrange(256)


def captioned_image() -> tuple[Image.Image, str]:
    """A random shape or creature, and a caption that leaves details out, so that "a creature" names a varied class."""
    background, colour, trim_colour = rng.sample(sorted(COLOURS), 3)
    centre = rng.uniform(0.44, 0.56), rng.uniform(0.46, 0.58)
    named = rng.random() < 0.6
    rgb = COLOURS[colour] if named or rng.random() < 0.5 else any_colour()
    if rng.random() < 0.5:
        canvas = Canvas(COLOURS[background], *centre, rng.uniform(0.26, 0.36))
        noun = rng.choice(sorted(SHAPES))
        canvas.shape(noun, rgb)
    else:
        canvas = Canvas(COLOURS[background], *centre, rng.uniform(0.25, 0.31))
        trim = rng.choice(sorted(TRIMS))
        eyes = COLOURS["black" if sum(rgb) > 330 else "white"]
        Creature(rng.choice(["circle", "square"]), rgb, trim, COLOURS[trim_colour], eyes).draw(canvas)
        noun = "creature"
    # Nonsense words teach the model to pass over a token that it does not know, such as "sks".
    nonsense = "".join(rng.choices("bcdfghjklmnpqrstvwxz", k=3)) if rng.random() < 0.3 else ""
    words = ["a photo of a" if rng.random() < 0.2 else "a"]
    if nonsense:
        words.append(nonsense)
    if named:
        words.append(colour)
    words.append(noun)
    if rng.random() < 0.85:
        words.append(f"on {background}")
    return canvas.image(), " ".join(words)


def scribble() -> Image.Image:
    """Shapes of any colour anywhere, so that the VAE can also carry what the UNet has never generated."""
    canvas = Canvas(any_colour())
    for _ in range(rng.randint(2, 5)):
        shape = rng.choice(sorted(SHAPES))
        canvas.shape(shape, any_colour(), rng.uniform(-1, 1), rng.uniform(-1, 1), rng.uniform(0.3, 1))
    return canvas.image()


def pixels(images: list[Image.Image]) -> Tensor:
    """The images as one tensor of shape (images, 3, H, W), from -1 to 1."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1


def fit(model: nn.Module, batch_loss: Callable[[], Tensor], steps: int, lr: float) -> None:
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, steps, pct_start=0.04, cycle_momentum=False)
    average = 0.0
    for step in range(1, steps + 1):
        with torch.autocast("cpu", torch.bfloat16):
            loss = batch_loss()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        average += loss.item() / 100
        if step % 100 == 0:
            print(f"step {step}/{steps}: loss {average:.4f}", flush=True)
            average = 0.0
    model.to(memory_format=torch.contiguous_format).eval().requires_grad_(False)


def train_vae(steps: int) -> AutoencoderKL:
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 16, 32, 64),
        layers_per_block=1,
        norm_num_groups=4,
        sample_size=SIZE,
    )

    def batch_loss() -> Tensor:
        batch = pixels([captioned_image()[0] for _ in range(6)] + [scribble() for _ in range(2)])
        posterior = vae.encode(batch).latent_dist
        decoded = vae.decode(posterior.sample()).sample.float()
        return l1_loss(decoded, batch) + 2 * mse_loss(decoded, batch) + 2e-5 * posterior.kl().mean()

    fit(vae, batch_loss, steps, lr=2e-3)
    return vae


def encode_images(vae: AutoencoderKL, images: list[Image.Image]) -> Tensor:
    """Latents of shape (images, 4, H/8, W/8), with a std of 1. The scaling factor for that is set in the VAE."""
    batches = (pixels(images[start : start + 50]) for start in range(0, len(images), 50))
    latents = torch.cat([vae.encode(batch).latent_dist.sample() for batch in batches])
    vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))
    return latents * vae.config.scaling_factor


def untrained_parts() -> tuple[CLIPTextModel, UNet2DConditionModel, DDIMScheduler]:
    encoder = CLIPTextModel(
        CLIPTextConfig(
            hidden_size=TEXT_WIDTH, intermediate_size=4 * TEXT_WIDTH, num_hidden_layers=2, num_attention_heads=2
        )
    )
    unet = UNet2DConditionModel(
        sample_size=SIZE // 8,
        block_out_channels=(64, 64),
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=2,
        cross_attention_dim=TEXT_WIDTH,
    )
    scheduler = DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
        prediction_type="v_prediction",
    )
    return encoder, unet, scheduler


def train_pipeline(vae: AutoencoderKL, steps: int, examples: int = 40_000) -> StableDiffusionPipeline:
    tokenizer = CLIPTokenizer.from_pretrained(TOKENIZER, model_max_length=77)
    images, captions = zip(*(captioned_image() for _ in range(examples)), strict=True)
    latents = encode_images(vae, list(images))
    # The last caption is the empty one, which guidance needs.
    tokens = tokenizer([*captions, ""], padding="max_length", return_tensors="pt").input_ids
    encoder, unet, scheduler = untrained_parts()

    def batch_loss(size: int = 32) -> Tensor:
        indices = torch.randint(examples, (size,))
        clean = latents[indices]
        noise = torch.randn(size, *latents.shape[1:])
        timesteps = torch.randint(1000, (size,))
        uncond = torch.rand(size) < 0.1
        text = encoder(tokens[torch.where(uncond, -1, indices)]).last_hidden_state
        prediction = unet(scheduler.add_noise(clean, noise, timesteps), timesteps, text).sample
        return mse_loss(prediction.float(), scheduler.get_velocity(clean, noise, timesteps))

    fit(nn.ModuleList([unet, encoder]), batch_loss, steps, lr=2e-3)
    return StableDiffusionPipeline(vae, encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--vae-steps", type=int, default=12_000)
    parser.add_argument("--unet-steps", type=int, default=12_000)
    args = parser.parse_args()
    torch.manual_seed(0)
    pipeline = train_pipeline(train_vae(args.vae_steps), args.unet_steps)
    prompts = [f"a {colour} {shape} on blue" for colour in ("red", "yellow") for shape in SHAPES]
    prompts += ["a creature"] * 6 + ["a sks creature on green"] * 6
    images = pipeline(prompts, num_inference_steps=25, guidance_scale=3).images
    make_image_grid(images, rows=4, cols=6).save(args.out.with_suffix(".png"))
    pipeline.to(torch.float16).save_pretrained(args.out)
    # Stored in fp16 to be small, but to be loaded in fp32 like the other networks.
    pipeline.text_encoder.config.dtype = torch.float32
    pipeline.text_encoder.config.save_pretrained(args.out / "text_encoder")
    # The published tokenizer files are less than half the size of the tokenizer.json that is written today.
    (args.out / "tokenizer" / "tokenizer.json").unlink()
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(TOKENIZER / name, args.out / "tokenizer" / name)


if __name__ == "__main__":
    main()
