"""Stable Diffusion 1.x and 2.x. Its methods are all that the rest of dreamtune knows of any family."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dreamtune.data.images import Size
from dreamtune.families import clip
from dreamtune.families.loading import load_network
from dreamtune.families.source import Source
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.libraries import import_quietly, quiet
from dreamtune.runtime.tensors import Tensors

TOKENS = 77


class StableDiffusion:
    """Networks load on first use and stay until they are released."""

    guidance = 7.5

    def __init__(self, source: Source, runtime: Runtime, full_precision: Collection[str] = ()) -> None:
        import_quietly("bitsandbytes")
        self.source, self.runtime = source, runtime
        self.loaded: dict[str, Any] = {}
        self._full_precision = full_precision
        self._recompute = False

    def network(self, part: str) -> Any:
        if part not in self.loaded:
            network = load_network(self.source, part, self.dtype(part))
            self.loaded[part] = network.to(self.runtime.device, memory_format=self.runtime.layout)
        return self.loaded[part]

    def dtype(self, part: str) -> torch.dtype:
        if part in self._full_precision:
            return torch.float32
        return self.runtime.wide_dtype if part == "vae" else self.runtime.dtype

    def release(self, *parts: str) -> None:
        if [self.loaded.pop(part) for part in parts if part in self.loaded]:
            self.runtime.reclaim()

    def enable_gradient_checkpointing(self) -> None:
        self._recompute = True
        self.network("unet").enable_gradient_checkpointing(clip.recomputed)

    def unused(self, part: str) -> list[nn.Module]:
        """The layers of a network that no prediction depends on."""
        return []

    @cached_property
    def tokenizers(self) -> list[Any]:
        from transformers import CLIPTokenizer

        with quiet():
            return [
                CLIPTokenizer.from_pretrained(self.source.parts[part].paths()[0].parent)
                for part in self.source.tokenizers
            ]

    def tokenize(self, texts: Sequence[str]) -> dict[str, Tensor]:
        rows = [
            tokenizer(list(texts), padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt")
            for tokenizer in self.tokenizers
        ]
        return {"tokens": torch.stack([row.input_ids for row in rows], dim=1)}

    def too_long(self, texts: Sequence[str]) -> list[str]:
        rows = self.tokenizers[0](list(texts), max_length=TOKENS + 1, truncation=True).input_ids if texts else []
        return [text for text, row in zip(texts, rows, strict=True) if len(row) > TOKENS]

    def encode_text(self, tokenized: Tensors) -> dict[str, Tensor]:
        encoder = self.network("text_encoder")
        with self.runtime.autocast():
            last = clip.hidden_states(encoder, tokenized["tokens"][:, 0], recompute=self._recompute)[-1]
            return {"text": clip.text_model(encoder).final_layer_norm(last)}

    def encode_prompts(self, prompts: Sequence[str]) -> dict[str, Tensor]:
        with torch.no_grad():
            return self.encode_text(self.runtime.send(self.tokenize(prompts)))

    def encode_negative(self, prompt: str) -> dict[str, Tensor]:
        return self.encode_prompts([prompt])

    def encode_geometry(self, original: Size, size: Size, left: int = 0, top: int = 0) -> dict[str, Tensor]:
        """What the model is told about how one picture was framed."""
        return {}

    @torch.no_grad()
    def encode_images(self, pixels: Tensor) -> dict[str, Tensor]:
        """Pixels in [-1, 1] to the mean and deviation of their scaled latents."""
        vae = self.network("vae")
        posterior = vae.encode(pixels.to(vae.device, vae.dtype, memory_format=self.runtime.layout)).latent_dist
        scale = vae.config.scaling_factor
        return {"mean": posterior.mean.float() * scale, "deviation": (posterior.logvar.float() / 2).exp() * scale}

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        vae = self.network("vae")
        unscaled = (latents / vae.config.scaling_factor).to(vae.dtype, memory_format=self.runtime.layout)
        pixels: Tensor = vae.decode(unscaled).sample
        return pixels.float()

    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        return self.network("unet").config.in_channels, size[1] // self.source.stride, size[0] // self.source.stride

    def predict(self, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> Tensor:
        noisy = noisy.to(self.runtime.dtype, memory_format=self.runtime.layout)
        with self.runtime.autocast():
            # Cast once here, or every cross-attention layer would cast the text again.
            text = conditioning["text"].to(self.runtime.dtype)
            added = self._added_conditioning(conditioning)
            prediction: Tensor = self.network("unet")(noisy, timesteps, text, added_cond_kwargs=added).sample
        return prediction.float()

    def _added_conditioning(self, conditioning: Tensors) -> Tensors | None:
        return None
