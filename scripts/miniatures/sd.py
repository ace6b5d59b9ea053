"""The miniature in Stable Diffusion's format."""

import shutil
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import l1_loss, mse_loss
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from dreamtune.miniature.drawing import SIZE
from dreamtune.models.sd.published import TOKENIZER
from miniatures.pretraining import PREVIEW_PROMPTS, adamw, fit, save_pipeline
from miniatures.scenes import captioned_image, pixels, scribble

TEXT_WIDTH = 24  # the 49,408 token embeddings are the largest part of the folder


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

    fit(vae, [adamw(vae.parameters())], batch_loss, steps)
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

    networks = nn.ModuleList([unet, encoder])
    fit(networks, [adamw(networks.parameters())], batch_loss, steps)
    return StableDiffusionPipeline(vae, encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False)


def make_sd(folder: Path, steps: int, vae_steps: int) -> None:
    pipeline = train_pipeline(train_vae(vae_steps), steps)
    previews = pipeline(PREVIEW_PROMPTS, num_inference_steps=25, guidance_scale=3).images
    save_pipeline(pipeline, previews, folder)
    # The published tokenizer files are less than half the size of the tokenizer.json that transformers writes.
    (folder / "tokenizer" / "tokenizer.json").unlink()
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(TOKENIZER / name, folder / "tokenizer" / name)
