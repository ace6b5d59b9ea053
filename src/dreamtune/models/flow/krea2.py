"""Krea 2."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from dreamtune.data.images import Size
from dreamtune.files import digest
from dreamtune.models.flow.language import decoder_of, hidden_states, trim_language_model
from dreamtune.models.flow.model import FlowModel
from dreamtune.models.flow.qwen_image import CLOSING, OPENING, OPENING_TOKENS, PATCH
from dreamtune.models.flow.qwen_vae import QwenCodec
from dreamtune.models.flow.tokens import (
    masked_text,
    padded_length,
    positions,
    to_latents,
    to_tokens,
    without_masked_text,
)
from dreamtune.runtime.blocks import call_block
from dreamtune.runtime.modules import replace_forward
from dreamtune.tensors.named import Tensors

USUAL_TEXT_LAYERS = range(2, 36, 3)
CAPTION_TOKENS = 507  # the closing's five make 512


class Krea2(FlowModel):
    codec = QwenCodec()

    @property
    def _text_layers(self) -> list[int]:
        return list(self.source.index.get("text_encoder_select_layers") or USUAL_TEXT_LAYERS)

    def text_key(self) -> str:
        return digest(super().text_key(), self._text_layers)

    def trim(self, part: str, network: Any) -> None:
        if part == "text_encoder":
            deepest = max(self._text_layers)
            reads_final_norm = deepest == len(decoder_of(network).layers)
            trim_language_model(network, None if reads_final_norm else deepest)

    def streamline(self, part: str, network: Any) -> None:
        super().streamline(part, network)
        for module in network.modules():
            if type(module).__name__ == "Krea2RMSNorm":
                replace_forward(module, _norm_in_fp32)
        if part == "transformer":
            network.text_fusion.gradient_checkpointing = False  # diffusers then sets it along with the transformer's
            replace_forward(network.text_fusion, _fuse_text)

    def _chat_ids(self, text: str) -> list[int]:
        """The pipeline pads before the closing. That padding is masked and has no positions, so it is left out."""
        return self._ids(OPENING + text)[: OPENING_TOKENS + CAPTION_TOKENS] + self._ids(CLOSING)

    def encoded_length(self, text: str, references: Sequence[Size] = ()) -> int:
        return padded_length(len(self._chat_ids(text)) - OPENING_TOKENS, self.source.family.text_tokens)

    def encode_prompt(self, text: str, references: Sequence[Image.Image] = ()) -> dict[str, Tensor]:
        """Returns "text" (1, positions, layers, width) and "text_mask" (1, positions)."""
        states = hidden_states(self.network("text_encoder"), input_ids=torch.tensor([self._chat_ids(text)]))
        stacked = torch.stack([states[layer] for layer in self._text_layers], dim=2)
        return masked_text(stacked[:, OPENING_TOKENS:], self.source.family.text_tokens)

    def without_padding(self, batch: Tensors) -> Tensors:
        return without_masked_text(batch)

    def velocity(self, transformer: Any, noisy: Tensor, times: Tensor, conditioning: Tensors) -> Tensor:
        text = conditioning["text"]
        _, _, height, width = noisy.shape
        image_positions = positions(noisy.device, range(1), range(height // PATCH), range(width // PATCH))
        (tokens,) = transformer(
            hidden_states=to_tokens(noisy, PATCH),
            encoder_hidden_states=text,
            encoder_attention_mask=conditioning.get("text_mask"),
            timestep=times,
            position_ids=pad(image_positions, (0, 0, text.shape[1], 0)),  # the text comes first, all at the origin
            return_dict=False,
        )
        return to_latents(tokens, noisy.shape, PATCH)


def _fuse_text(fusion: Any, text: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Returns (batch, positions, width) from (batch, positions, layers, width), through blocks that can be recomputed.

    The first blocks take each layer of each position for a token, so they hold about as much as an image's.
    """
    by_position = text.flatten(0, 1).contiguous()
    for block in fusion.layerwise_blocks:
        by_position = call_block(fusion, block, by_position)
    fused: Tensor = fusion.projector(by_position.reshape(text.shape).mT).squeeze(-1)
    for block in fusion.refiner_blocks:
        fused = call_block(fusion, block, fused, attention_mask)
    return fused


def _norm_in_fp32(norm: Any, hidden: Tensor) -> Tensor:
    """The weight is the scale minus 1. Added in half precision, the 1 would round most of it away."""
    return rms_norm(hidden.float(), (norm.dim,), norm.weight.float() + 1, norm.eps).to(hidden.dtype)
