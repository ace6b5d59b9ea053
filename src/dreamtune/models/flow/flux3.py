"""FLUX.3 klein."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from dreamtune.data.images import Size
from dreamtune.models.flow.language import hidden_states, trim_language_model, user_turn
from dreamtune.models.flow.model import FlowModel
from dreamtune.models.flow.tokens import padded_length, positions, to_latents, to_tokens
from dreamtune.models.flow.vaes import PatchCodec
from dreamtune.runtime.modules import replace_forward
from dreamtune.tensors.named import Tensors

TEXT_LAYERS = range(4, 33, 4)
PADDING_POSITION = 1  # in the text encoder
IMAGE_POSITION_STEP = 0.5  # from one row or column to the next


class Flux3(FlowModel):
    codec = PatchCodec()

    def trim(self, part: str, network: Any) -> None:
        if part == "text_encoder":
            trim_language_model(network, max(TEXT_LAYERS))

    def streamline(self, part: str, network: Any) -> None:
        super().streamline(part, network)
        if part == "transformer":
            for module in network.modules():
                if isinstance(module, nn.RMSNorm):
                    replace_forward(module, _norm_in_fp32)

    def encoded_length(self, text: str, references: Sequence[Size] = ()) -> int:
        """The transformer attends to the padding, so every text has just as much as the pipeline gives it."""
        padded = padded_length(len(self._ids(user_turn(self.tokenizer, text))), self.source.family.text_tokens)
        return min(padded, self.source.max_text_tokens or padded)

    def encode_prompt(self, text: str, references: Sequence[Image.Image] = ()) -> dict[str, Tensor]:
        """Returns "text" (1, positions, eight layers x width)."""
        length = self.encoded_length(text)
        padding = {"padding": "max_length", "padding_side": "right", "truncation": True, "max_length": length}
        tokens = self.tokenizer(user_turn(self.tokenizer, text), **padding, return_tensors="pt")
        states = hidden_states(
            self.network("text_encoder"),
            input_ids=tokens.input_ids,
            attention_mask=tokens.attention_mask,
            position_ids=torch.where(tokens.attention_mask.bool(), torch.arange(length), PADDING_POSITION),
        )
        return {"text": torch.cat([states[layer] for layer in TEXT_LAYERS], dim=-1)}

    def velocity(self, transformer: Any, noisy: Tensor, times: Tensor, conditioning: Tensors) -> Tensor:
        text = conditioning["text"]
        reference_tokens = None
        reference_ids = None
        if "references" in conditioning:
            references = conditioning["references"].unbind(1)
            reference_tokens = torch.cat([to_tokens(latents) for latents in references], dim=1)
            reference_ids = torch.cat([_image_ids(latents, -number) for number, latents in enumerate(references, 1)])
        (tokens,) = transformer(
            hidden_states=to_tokens(noisy),
            encoder_hidden_states=text,
            timestep=times,
            img_ids=_image_ids(noisy, 0),
            txt_ids=positions(noisy.device, range(1), range(1), range(1), range(text.shape[1])),
            image_cond_hidden_states=reference_tokens,
            image_cond_ids=reference_ids,
            return_dict=False,
        )
        return to_latents(tokens, noisy.shape)


def _image_ids(latents: Tensor, place: int) -> Tensor:
    """Returns the positions (tokens, 4) of an image that lies at this place on the text's axis."""
    _, _, height, width = latents.shape
    ids = positions(latents.device, range(1), range(height), range(width), range(place, place + 1))
    ids[:, 1:3] *= IMAGE_POSITION_STEP
    return ids


def _norm_in_fp32(norm: nn.RMSNorm, states: Tensor) -> Tensor:
    """Attention gives its norms fp32, for which diffusers keeps their weights so. Ours are of the network's type."""
    return nn.functional.rms_norm(states, norm.normalized_shape, norm.weight.float(), norm.eps)
