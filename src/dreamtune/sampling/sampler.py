"""Draws images: for `sample`, for previews and for class images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import islice, product, starmap
from pathlib import Path

import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from dreamtune.data.samples import chunks
from dreamtune.errors import DreamtuneError
from dreamtune.files import replacing
from dreamtune.models.model import Model
from dreamtune.progress.reporter import Reporter
from dreamtune.runtime.memory import out_of_memory
from dreamtune.settings.shared import SamplingOptions
from dreamtune.tensors.named import Tensors, as_pixels

MOST_IN_BATCH = 16
MOST_BEFORE_DECODING = 50  # where the UNet must make room for the VAE; an interruption loses these
QUIET = Reporter()


@dataclass(frozen=True)
class Prompt:
    """Encoded ahead, so that the text encoder need not be loaded while drawing."""

    text: str
    negative: str
    encoded: Tensors  # two rows: the negative prompt, then the prompt

    @classmethod
    def encode(cls, model: Model, text: str, negative: str = "") -> "Prompt":
        away, towards = model.encode_negative(negative), model.encode_prompts([text])
        return cls(text, negative, {name: _paired(away[name], towards[name]) for name in towards})


def _paired(first: Tensor, second: Tensor) -> Tensor:
    """Texts of unequal length are each repeated to a common one, which changes no attention's result."""
    length = math.lcm(first.shape[1], second.shape[1])
    return torch.cat([torch.cat([row] * (length // row.shape[1]), dim=1) for row in (first, second)])


@dataclass(frozen=True)
class GeneratedImage:
    image: Image.Image
    parameters: str

    def made_with(self, step: int, weights: str = "") -> "GeneratedImage":
        """The image, with its weights' step and digest among its parameters, where they are known."""
        facts = {"Training step": step, "Weights": weights}
        return GeneratedImage(self.image, self.parameters + "".join(f", {key}: {x}" for key, x in facts.items() if x))

    def save(self, path: Path) -> None:
        with replacing(path) as draft:
            self.write(draft)

    def png(self) -> bytes:
        self.write(content := BytesIO(), "PNG")
        return content.getvalue()

    def write(self, path: Path | BytesIO, kind: str | None = None) -> None:
        info = PngInfo()
        info.add_text("parameters", self.parameters)  # the key and layout that A1111 and most viewers read
        self.image.save(path, kind, pnginfo=info, quality=95)


@dataclass(frozen=True)
class Sampler:
    """DPM-Solver++ (2M) with classifier-free guidance."""

    model: Model
    wanted: SamplingOptions
    for_training: bool = False

    @property
    def size(self) -> tuple[int, int]:
        return self.model.source.size(self.wanted.resolution, self.wanted.height)

    @property
    def guidance(self) -> float:
        return self.model.guidance if self.wanted.guidance is None else self.wanted.guidance

    def generate(
        self, *prompts: Prompt, seeds: Sequence[int] = (), reporter: Reporter = QUIET
    ) -> Iterator[GeneratedImage]:
        """One image for each prompt and seed. Each starts from the noise that diffusers gives that seed on a CPU.

        `reporter` hears of the denoising, where the plan does much of that before the first image can come.
        """
        seeds = seeds or range(self.wanted.seed, self.wanted.seed + self.wanted.count)
        denoised = self._each_denoised(prompts, seeds)
        if not self.model.plan.decode_alone:
            yield from starmap(self._picture, denoised)
            return
        for left in range(len(prompts) * len(seeds), 0, -MOST_BEFORE_DECODING):
            count = min(left, MOST_BEFORE_DECODING)
            self.model.release("vae")
            waiting = list(reporter.track("Denoising", islice(denoised, count), count))
            self.model.release("unet")
            yield from starmap(self._picture, waiting)

    def _each_denoised(self, prompts: Sequence[Prompt], seeds: Sequence[int]) -> Iterator[tuple[Prompt, int, Tensor]]:
        """Yields each image's prompt, seed and latents (channels, height, width)."""
        at_once = min(MOST_IN_BATCH, self.model.plan.batch_to_generate(self.size))
        if self.for_training and self.model.runtime.device.type == "cpu":
            at_once = 1  # there an image must not depend on its neighbours, down to the last bit
        for prompt, batch in product(prompts, chunks(list(seeds), at_once)):
            for seed, latents in zip(batch, self._denoise(prompt, batch), strict=True):
                yield prompt, seed, latents

    def _picture(self, prompt: Prompt, seed: int, latents: Tensor) -> GeneratedImage:
        width, height = self.size
        return GeneratedImage(
            self._decode(latents),
            f"{prompt.text}\nNegative prompt: {prompt.negative}\nSteps: {self.wanted.steps}, Sampler: DPM++ 2M, "
            f"CFG scale: {self.guidance:g}, Seed: {seed}, Size: {width}x{height}, Model: {self.model.source.title}",
        )

    def reconstruct(self, image: Image.Image) -> Image.Image:
        """The image after a pass through the VAE: as near to it as the model could ever draw."""
        return self._decode(self.model.encode_images(as_pixels(image))["mean"][0])

    @torch.no_grad()
    def _denoise(self, prompt: Prompt, seeds: Sequence[int]) -> Tensor:
        from diffusers import DPMSolverMultistepScheduler

        model, size, device = self.model, self.size, self.model.runtime.device
        solver = DPMSolverMultistepScheduler(**model.source.noise_schedule)
        solver.set_timesteps(self.wanted.steps)
        noise = [torch.randn(model.latent_shape(size), generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        latents = torch.stack(noise).to(device)
        geometry = {name: value.expand(2, -1) for name, value in model.encode_geometry(size, size).items()}
        conditioning = {
            name: value.to(device).repeat_interleave(len(seeds), dim=0)
            for name, value in {**prompt.encoded, **geometry}.items()
        }
        for timestep, on_device in zip(solver.timesteps, solver.timesteps.to(device), strict=True):
            away, towards = model.predict(latents.repeat(2, 1, 1, 1), on_device, conditioning).chunk(2)
            latents = solver.step(away + self.guidance * (towards - away), timestep, latents).prev_sample
        return latents

    def _decode(self, latents: Tensor) -> Image.Image:
        pixels = self._pixels(latents[None])[0]
        if not pixels.isfinite().all():
            raise DreamtuneError("The model drew values that are not numbers. Try --precision fp32.")
        return Image.fromarray(((pixels + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy())

    def _pixels(self, latents: Tensor) -> Tensor:
        if not self.model.plan.decode_in_strips:
            try:
                return self.model.decode(latents)
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
        return self.model.decode(latents, in_strips=True)
