"""Stable Diffusion 1.x and 2.x. Its methods are all that the rest of dreamtune knows of any family."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from dreamtune.data.images import Size
from dreamtune.hub.silence import import_quietly, quiet
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.models.sd import clip, unet
from dreamtune.models.sd.tokens import CHUNK, Extended, Tokenizer
from dreamtune.models.sd.vae import decode_in_strips
from dreamtune.models.source import Source
from dreamtune.models.sources.loading import load_network
from dreamtune.runtime.attention import attend_in_chunks
from dreamtune.runtime.cpu_layers import choose_kernels
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.modules import move_as_one_block
from dreamtune.tensors.named import Tensors

ROOMY = MemoryPlan()


class StableDiffusion:
    """Networks load on first use and stay until they are released."""

    guidance = 7.5

    def __init__(self, source: Source, runtime: Runtime, plan: MemoryPlan = ROOMY) -> None:
        import_quietly("bitsandbytes")
        self.source, self.runtime, self.plan = source, runtime, plan
        self.loaded: dict[str, Any] = {}
        self.before_pass: dict[str, Callable[[Tensors], None]] = {}  # lets an adapter get its weights ready
        self.after_load: Callable[[StableDiffusion, str], None] | None = None  # gives a network its trained weights
        self._recompute_text = False

    def network(self, part: str) -> Any:
        if part not in self.loaded:
            network = self._load(part, self.dtype(part))
            if self.runtime.can.weights_in_one_block:
                move_as_one_block(network, self.runtime.device, self.runtime.layout)
            else:
                network.to(self.runtime.device, memory_format=self.runtime.layout)
            if part == "unet" and self.runtime.device.type == "cpu":
                choose_kernels(network)
            self.loaded[part] = network
            if self.after_load:
                self.after_load(self, part)
        return self.loaded[part]

    def load_exact(self, part: str) -> Any:
        """In fp32 and still on the CPU, for a network that no one device could hold."""
        self.loaded[part] = self._load(part, torch.float32)
        return self.loaded[part]

    def blocks(self, part: str) -> list[nn.Module]:
        """Modules that are each called whole and together hold all of a network's weights, inner ones first."""
        return unet.blocks(self.network(part)) if part == "unet" else clip.blocks(self.network(part))

    def _load(self, part: str, dtype: torch.dtype) -> Any:
        network = load_network(self.source, part, dtype)
        if part == "unet":
            chunked = partial(attend_in_chunks, keep=self.plan.keep_attention)
            in_chunks = self.source.attends_in_chunks(self.runtime.device.type, self.runtime.precision)
            unet.streamline(network, chunked if in_chunks else scaled_dot_product_attention)
        return network

    def dtype(self, part: str) -> torch.dtype:
        return self.runtime.wide_dtype if part == "vae" else self.runtime.dtype

    def release(self, *parts: str) -> None:
        for part in parts:
            self.before_pass.pop(part, None)
        if [part for part in parts if self.loaded.pop(part, None) is not None]:
            self.runtime.reclaim()

    def recompute(self, blocks: Sequence[str], *, text: bool) -> None:
        """Gradient checkpointing, for these blocks of the UNet and perhaps the text encoders."""
        network, self._recompute_text = self.network("unet"), text
        chosen = {block for name, block in network.named_modules() if name in blocks}

        def run(block: nn.Module, *inputs: Any) -> Any:
            return clip.recomputed(block, *inputs) if block in chosen else block(*inputs)

        network.enable_gradient_checkpointing(run)

    def unused(self) -> tuple[str, ...]:
        """How the names of the weights that no prediction depends on begin."""
        layers = self.source.config("text_encoder")["num_hidden_layers"]
        return tuple(f"text_encoder.encoder.layers.{layers - back}." for back in range(1, self.source.clip_skip))

    def _ready(self, part: str, inputs: Tensors) -> Any:
        network = self.network(part)
        if part in self.before_pass:
            self.before_pass[part](inputs)
        return network

    @cached_property
    def tokenizers(self) -> list[Tokenizer]:
        from transformers import CLIPTokenizer

        with quiet():
            folders = [self.source.parts[part].paths()[0].parent for part in self.source.tokenizers]
            return [Tokenizer(CLIPTokenizer.from_pretrained(folder)) for folder in folders]

    def tokenize(self, text: str, most: int | None = None) -> Tensor:
        """By tokenizer, chunk and place."""
        ids = [tokenizer.ids(text)[:most] for tokenizer in self.tokenizers]
        count = max(1, *(math.ceil(len(own) / CHUNK) for own in ids))
        return torch.stack([tokenizer.chunks(own, count) for tokenizer, own in zip(self.tokenizers, ids, strict=True)])

    def word_vectors(self, text: str) -> dict[str, Tensor]:
        """Each text encoder's embeddings of its tokens."""
        pairs = zip(self.source.text_encoders, self.tokenizers, strict=True)
        ids = self.runtime.send({part: torch.tensor(tokenizer.ids(text)) for part, tokenizer in pairs})
        return {part: self._embeddings(part).token_embedding(own).float() for part, own in ids.items()}

    def add_word(self, word: str, vectors: Tensors, *, learns: bool = False) -> dict[str, nn.Parameter]:
        """Makes the word stand for these vectors in each text encoder, and returns them as they lie there."""
        added = {}
        for part, tokenizer in zip(self.source.text_encoders, self.tokenizers, strict=True):
            embeddings = self._embeddings(part)
            embeddings.token_embedding = extended = Extended(embeddings.token_embedding, vectors[part])
            tokenizer.add(word, extended.ids)
            extended.vectors.requires_grad_(learns)
            added[part] = extended.vectors
        return added

    def _embeddings(self, part: str) -> Any:
        return clip.text_model(self.network(part)).embeddings

    def encode_text(self, tokenized: Tensors) -> dict[str, Tensor]:
        """Chunks are encoded apart, and joined end to end."""
        encoder, tokens = self._ready("text_encoder", tokenized), tokenized["tokens"][:, 0]
        skip = self.source.clip_skip - 1
        last = clip.hidden_states(encoder, tokens.flatten(0, 1), skip=skip, recompute=self._recompute_text)[-1]
        return {"text": clip.text_model(encoder).final_layer_norm(last).reshape(len(tokens), -1, last.shape[-1])}

    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str], most: int | None = None) -> dict[str, Tensor]:
        """They must be of the same number of chunks."""
        return self.encode_text(self.runtime.send({"tokens": torch.stack([self.tokenize(x, most) for x in prompts])}))

    def encode_negative(self, prompt: str) -> dict[str, Tensor]:
        return self.encode_prompts([prompt])

    def encode_geometry(self, original: Size, size: Size, left: int = 0, top: int = 0) -> dict[str, Tensor]:
        """What the model is told about how one image was framed."""
        return {}

    @torch.no_grad()
    def encode_images(self, pixels: Tensor) -> dict[str, Tensor]:
        """Pixels in [-1, 1] to the mean and deviation of their scaled latents."""
        vae = self.network("vae")
        posterior = vae.encode(pixels.to(vae.device, vae.dtype, memory_format=self.runtime.layout)).latent_dist
        scale = vae.config.scaling_factor
        return {"mean": posterior.mean.float() * scale, "deviation": (posterior.logvar.float() / 2).exp() * scale}

    @torch.no_grad()
    def decode(self, latents: Tensor, in_strips: bool = False) -> Tensor:
        vae = self.network("vae")
        unscaled = (latents / vae.config.scaling_factor).to(vae.dtype, memory_format=self.runtime.layout)
        pixels: Tensor = decode_in_strips(vae, unscaled) if in_strips else vae.decode(unscaled).sample
        return pixels.float()

    def latent_shape(self, size: Size) -> tuple[int, int, int]:
        return self.network("unet").config.in_channels, size[1] // self.source.stride, size[0] // self.source.stride

    def predict(self, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> Tensor:
        noisy = noisy.to(self.runtime.dtype, memory_format=self.runtime.layout)
        network, added = self._ready("unet", conditioning), self._added_conditioning(conditioning)
        prediction: Tensor = network(noisy, timesteps, conditioning["text"], added_cond_kwargs=added).sample
        return prediction.float()

    def _added_conditioning(self, conditioning: Tensors) -> Tensors | None:
        return None
