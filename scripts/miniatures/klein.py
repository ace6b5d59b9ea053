"""The miniature in FLUX.2 klein's format. It generates from a caption, and edits a reference image."""

from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers import (
    AutoencoderKL,
    AutoencoderKLFlux2,
    FlowMatchEulerDiscreteScheduler,
    Flux2KleinPipeline,
    Flux2Transformer2DModel,
)
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import mse_loss, pixel_unshuffle
from torch.optim import Optimizer

from dreamtune.miniature.drawing import CHARACTER, COLOURS, SIZE, Canvas
from dreamtune.models.table import MINIATURE_FOLDER
from miniatures.klein_text import TEXT_LENGTH, TEXT_WIDTH, random_text_encoder, train_tokenizer
from miniatures.pretraining import PREVIEW_PROMPTS, adamw, fit, save_pipeline
from miniatures.scenes import Scene, pixels, random_caption, random_edit, random_scene

PAIRS = 12_000
BATCH_SIZE = 32
EDIT_SHARE = 0.25  # of the batches
SHIFT = 2.5  # towards high noise, where the pipeline's schedule spends most of its steps
GRID = SIZE // 16  # image tokens along each side


@dataclass(frozen=True)
class Encoded:
    """The training data. Image `PAIRS + i` is what instruction `i` makes of image `i`."""

    latents: Tensor  # [2 * PAIRS, GRID * GRID, channels]
    captions: Tensor  # [2 * PAIRS], indices into `texts`
    instructions: Tensor  # [PAIRS], indices into `texts`
    texts: Tensor  # [distinct texts, TEXT_LENGTH, 3 * TEXT_WIDTH], the empty one first


def borrowed_vae() -> AutoencoderKLFlux2:
    """Returns the SD miniature's VAE as FLUX.2's class, which only adds a batch norm."""
    source = AutoencoderKL.from_pretrained(MINIATURE_FOLDER / "vae")
    shared = ("block_out_channels", "layers_per_block", "latent_channels", "norm_num_groups", "sample_size")
    vae = AutoencoderKLFlux2(**{name: source.config[name] for name in shared})
    vae.load_state_dict(vae.bn.state_dict(prefix="bn.") | source.state_dict())
    vae.eval().requires_grad_(False)
    # One channel is nearly unused, and the batch norm scales it up about 30 times. A narrow posterior keeps a
    # sample from drowning it in noise, so that a trainer may take either a sample or the mode.
    log_variance = slice(vae.config.latent_channels, None)
    vae.quant_conv.weight[log_variance] = 0
    vae.quant_conv.bias[log_variance] = -14
    return vae


def new_transformer(latent_channels: int) -> Flux2Transformer2DModel:
    transformer = Flux2Transformer2DModel(
        in_channels=4 * latent_channels,
        num_layers=2,
        num_single_layers=2,
        num_attention_heads=3,
        attention_head_dim=32,
        joint_attention_dim=3 * TEXT_WIDTH,
        axes_dims_rope=(8, 8, 8, 8),
        rope_theta=100,  # the published 2000 leaves most frequencies too slow for a grid of 4
        guidance_embeds=False,
    )
    nn.init.zeros_(transformer.proj_out.weight)
    return transformer


def encode_scenes(vae: AutoencoderKLFlux2, scenes: list[Scene]) -> Tensor:
    """Returns normalised latents [scenes, tokens, channels], and stores their statistics in the VAE's batch norm."""
    batches = []
    for start in range(0, len(scenes), 16):
        images = [scene.image() for scene in scenes[start : start + 16]]
        batches.append(vae.encode(pixels(images)).latent_dist.mode())
    patches = pixel_unshuffle(torch.cat(batches), 2)
    vae.bn.running_mean.copy_(patches.mean((0, 2, 3)))
    vae.bn.running_var.copy_(patches.var((0, 2, 3)))
    return vae.bn(patches).flatten(2).transpose(1, 2)


def encode(pipeline: Flux2KleinPipeline, scenes: list[Scene], captions: list[str], instructions: list[str]) -> Encoded:
    texts = sorted({"", *captions, *instructions})
    index = {text: position for position, text in enumerate(texts)}
    embeddings = [
        pipeline.encode_prompt(texts[start : start + 100], max_sequence_length=TEXT_LENGTH)[0]
        for start in range(0, len(texts), 100)
    ]
    return Encoded(
        latents=encode_scenes(pipeline.vae, scenes),
        captions=torch.tensor([index[caption] for caption in captions]),
        instructions=torch.tensor([index[instruction] for instruction in instructions]),
        texts=torch.cat(embeddings),
    )


def position_ids(times: list[int], side: int = 1, length: int = 1) -> Tensor:
    """Returns [tokens, 4]: each token's time, row, column and place in the text."""
    return torch.cartesian_prod(torch.tensor(times), torch.arange(side), torch.arange(side), torch.arange(length))


def flow_loss(transformer: nn.Module, clean: Tensor, text: Tensor, reference: Tensor | None = None) -> Tensor:
    """Returns the flow-matching loss on latents [batch, tokens, channels]. The reference is seen but not scored."""
    uniform = torch.rand(len(clean))
    sigmas = SHIFT * uniform / (1 + (SHIFT - 1) * uniform)
    noise = torch.randn(clean.shape)
    tokens = torch.lerp(clean, noise, sigmas[:, None, None])
    times = [0]
    if reference is not None:
        tokens = torch.cat([tokens, reference], dim=1)
        times.append(10)
    prediction = transformer(
        hidden_states=tokens,
        encoder_hidden_states=text,
        timestep=sigmas,
        img_ids=position_ids(times, side=GRID),
        txt_ids=position_ids([0], length=TEXT_LENGTH),
    ).sample
    return mse_loss(prediction[:, : GRID * GRID].float(), noise - clean)


def random_batch(data: Encoded) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the clean latents, text embeddings and reference latents, if any, of a batch."""
    if torch.rand(()) < EDIT_SHARE:
        samples = torch.randint(PAIRS, (BATCH_SIZE,))
        clean = data.latents[PAIRS + samples]
        text_indices = data.instructions[samples]
        reference = data.latents[samples]
    else:
        samples = torch.randint(2 * PAIRS, (BATCH_SIZE,))
        clean = data.latents[samples]
        text_indices = data.captions[samples]
        reference = None
    text_indices[torch.rand(BATCH_SIZE) < 0.1] = 0  # guidance needs the empty text
    return clean, data.texts[text_indices], reference


def optimizers_for(transformer: Flux2Transformer2DModel) -> list[Optimizer]:
    """Returns Muon for the blocks' matrices, which it trains in few steps, and AdamW for the rest."""
    matrices = []
    others = []
    for name, parameter in transformer.named_parameters():
        if "blocks" in name and parameter.ndim == 2:
            matrices.append(parameter)
        else:
            others.append(parameter)
    return [torch.optim.Muon(matrices, lr=2e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"), adamw(others)]


def previews(pipeline: Flux2KleinPipeline) -> list[Image.Image]:
    """Returns an image for each preview prompt, then a creature and five edits of it."""
    canvas = Canvas(COLOURS["yellow"])
    CHARACTER.draw(canvas)
    reference = canvas.image()
    instructions = [f"change the background to {colour}" for colour in ("blue", "white", "black")]
    instructions += [f"make it {colour}" for colour in ("purple", "green")]
    options = {
        "height": SIZE,
        "width": SIZE,
        "num_inference_steps": 25,
        "guidance_scale": 3,
        "max_sequence_length": TEXT_LENGTH,
        "generator": torch.Generator().manual_seed(0),
    }
    generated = pipeline(prompt=PREVIEW_PROMPTS, **options).images
    edited = pipeline(prompt=instructions, image=reference, **options).images
    return [*generated, reference, *edited]


def make_klein(folder: Path, steps: int) -> None:
    originals = [random_scene() for _ in range(PAIRS)]
    edits = [random_edit(scene) for scene in originals]
    scenes = originals + [scene for scene, _ in edits]
    instructions = [instruction for _, instruction in edits]
    captions = [random_caption(scene) for scene in scenes]

    tokenizer = train_tokenizer(captions + instructions)
    vae = borrowed_vae()
    transformer = new_transformer(vae.config.latent_channels)
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    pipeline = Flux2KleinPipeline(scheduler, vae, random_text_encoder(tokenizer), tokenizer, transformer)
    pipeline.register_to_config(_resolution=SIZE)
    pipeline.set_progress_bar_config(disable=True)
    data = encode(pipeline, scenes, captions, instructions)

    def batch_loss() -> Tensor:
        return flow_loss(transformer, *random_batch(data))

    def save() -> None:
        save_pipeline(pipeline, previews(pipeline), folder)

    fit(transformer, optimizers_for(transformer), batch_loss, steps, save)
    save()
