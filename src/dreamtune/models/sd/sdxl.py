"""SDXL: two text encoders, and a UNet that is told how each image was sized and cropped."""

import torch
from torch import Tensor

from dreamtune.data.images import Size
from dreamtune.models.sd import clip
from dreamtune.models.sd.sd import StableDiffusion
from dreamtune.tensors.named import Tensors


class StableDiffusionXL(StableDiffusion):
    guidance = 5.0

    def unused(self) -> tuple[str, ...]:
        last = self.source.config("text_encoder")["num_hidden_layers"] - 1
        return f"text_encoder.encoder.layers.{last}.", "text_encoder.final_layer_norm."

    def encode_text(self, tokenized: Tensors) -> dict[str, Tensor]:
        """The pooled text is that of the first chunk."""
        first, second = (self._ready(part, tokenized) for part in self.source.text_encoders)
        rows, _, chunks, _ = tokenized["tokens"].shape
        first_tokens, second_tokens = tokenized["tokens"].transpose(0, 1).flatten(1, 2)
        narrow = clip.hidden_states(first, first_tokens, skip=1, recompute=self._recompute_text)[-1]
        *_, wide, last = clip.hidden_states(second, second_tokens, recompute=self._recompute_text)
        pooled = clip.pooled(second, last[::chunks], second_tokens[::chunks], self.tokenizers[1].end)
        text = torch.cat([narrow, wide], dim=-1)
        return {"text": text.view(rows, -1, text.shape[-1]), "text_embeds": pooled}

    def encode_negative(self, prompt: str) -> dict[str, Tensor]:
        encoded = super().encode_negative(prompt)
        if prompt or not self.source.index.get("force_zeros_for_empty_prompt", True):
            return encoded
        return {name: torch.zeros_like(tensor) for name, tensor in encoded.items()}

    def encode_geometry(self, original: Size, size: Size, left: int = 0, top: int = 0) -> dict[str, Tensor]:
        return {"time_ids": torch.tensor([original[1], original[0], top, left, size[1], size[0]], dtype=torch.float32)}

    def _added_conditioning(self, conditioning: Tensors) -> Tensors:
        return {name: conditioning[name] for name in ("text_embeds", "time_ids")}
