"""What the flow-matching transformers share. Their text encoders are frozen, and run before training."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from dreamtune.data.images import Size
from dreamtune.hub.silence import quiet
from dreamtune.models.flow.vaes import Codec
from dreamtune.models.model import Model
from dreamtune.models.noise.process import NoiseProcess
from dreamtune.models.sources.loading import load_tokenizer
from dreamtune.runtime.blocks import repeated_blocks
from dreamtune.runtime.cpu_blocks import attend_again_later, attend_and_keep, replace_attention
from dreamtune.runtime.modules import replace_forward
from dreamtune.tensors.named import Tensors

SLICING_GATES = ("Flux2SwiGLU", "Flux3SwiGLU")


class FlowModel(Model):
    """A family names its `codec`, and fills in the three abstract methods."""

    codec: ClassVar[Codec]

    @abstractmethod
    def encoded_length(self, text: str, references: Sequence[Size] = ()) -> int:
        """Returns how many positions `encode_prompt` gives the text with references of these sizes. It runs nothing."""

    @abstractmethod
    def encode_prompt(self, text: str, references: Sequence[Image.Image] = ()) -> dict[str, Tensor]:
        """Returns the conditioning as a batch of one. Its "text" is (1, positions, ...).

        Only a family whose row says `text_sees_references` is given any.
        """

    @abstractmethod
    def velocity(self, transformer: Any, noisy: Tensor, times: Tensor, conditioning: Tensors) -> Tensor:
        """Returns the predicted noise minus latents, shaped as `noisy` (batch, channels, height, width).

        `times` (batch,) are the shares of noise, in fp32. A graph captures this, so it may neither read a tensor on
        the host nor make one from the host's data. In an edit, the conditioning has "references": clean latents of
        the shape (batch, references, channels, height, width), whose sides need not be those of `noisy`.
        """

    @cached_property
    def tokenizers(self) -> dict[str, Any]:
        """Each tokenizer, by its part's name."""
        return {part: load_tokenizer(self.source, part) for part in self.source.tokenizers}

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that reads the most of a text, and by which --max-tokens counts."""
        return self.tokenizers[self.source.tokenizers[-1]]

    @cached_property
    def image_processor(self) -> Any:
        """What prepares references for a Qwen encoder. The whole processor would need torchvision, for videos."""
        from transformers import Qwen2VLImageProcessorPil

        with quiet():
            return Qwen2VLImageProcessorPil.from_pretrained(self.source.parts["processor"].paths()[0].parent)

    def count_tokens(self, text: str) -> int:
        return len(self._ids(text))

    def text_length(self, text: str, max_tokens: int | None = None) -> int:
        return self.encoded_length(self._cut(text, max_tokens))

    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str], max_tokens: int | None = None) -> dict[str, Tensor]:
        # One at a time: these encoders are so large that a batch would be little faster, and might not fit.
        encoded = [self.encode_prompt(self._cut(prompt, max_tokens)) for prompt in prompts]
        return {name: torch.cat([each[name] for each in encoded]) for name in encoded[0]}

    def instruction_length(self, text: str, references: Sequence[Size], max_tokens: int | None = None) -> int:
        return self.encoded_length(self._cut(text, max_tokens), references)

    @torch.no_grad()
    def encode_instruction(
        self, text: str, references: Sequence[Image.Image], max_tokens: int | None = None
    ) -> dict[str, Tensor]:
        return self.encode_prompt(self._cut(text, max_tokens), references)

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return ids

    def _cut(self, text: str, max_tokens: int | None) -> str:
        if max_tokens and self.count_tokens(text) > max_tokens:
            return str(self.tokenizer.decode(self._ids(text)[:max_tokens]))
        return text

    def streamline(self, part: str, network: Any) -> None:
        if part == "vae":
            self.codec.streamline(network)
        for module in network.modules():
            if type(module).__name__ in SLICING_GATES:
                replace_forward(module, _gated_halves)

    def choose_cpu_kernels(self, denoiser: Any) -> None:
        super().choose_cpu_kernels(denoiser)
        if self.source.attends_in_chunks("cpu", self.runtime.precision):
            attend = attend_and_keep if self.plan.keep_attention_probabilities else attend_again_later
            replace_attention(repeated_blocks(denoiser), attend)

    @torch.no_grad()
    def encode_images(self, pixels: Tensor) -> dict[str, Tensor]:
        vae = self.network("vae")
        mean, std = self.codec.encode(vae, pixels.to(vae.device, vae.dtype, memory_format=self.runtime.layout))
        return {"mean": mean, "std": std}

    @torch.no_grad()
    def decode(self, latents: Tensor, in_strips: bool = False) -> Tensor:
        return self.codec.decode(self.network("vae"), latents, in_strips).float()

    def predict(self, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> Tensor:
        transformer = self.network_for_pass(self.source.denoiser, conditioning)
        times = timesteps.expand(len(noisy))
        if "references" in conditioning:
            conditioning = {**conditioning, "references": conditioning["references"].to(self.runtime.dtype)}
        return self.velocity(transformer, noisy.to(self.runtime.dtype), times, conditioning).float()

    @cached_property
    def noise_process(self) -> NoiseProcess:
        source = self.source
        kind = resolve_name(source.family.noise_class)
        process: NoiseProcess = kind(source.noise_schedule, latent_scale=source.latent_scale)
        return process


def _gated_halves(module: Any, states: Tensor) -> Any:
    """The gradients of two slices would each be filled up with zeros, and then added."""
    gate, values = states.chunk(2, dim=-1)
    return module.gate_fn(gate) * values
