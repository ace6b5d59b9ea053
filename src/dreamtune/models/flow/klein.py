"""FLUX.2 klein."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from dreamtune.data.images import Size
from dreamtune.models.flow.language import hidden_states, trim_language_model, user_turn
from dreamtune.models.flow.model import FlowModel
from dreamtune.models.flow.tokens import positions, to_latents, to_tokens
from dreamtune.models.flow.vaes import PatchCodec
from dreamtune.models.noise.flow import FlowProcess
from dreamtune.models.noise.process import Shape
from dreamtune.tensors.named import Tensors

TEXT_LAYERS = (9, 18, 27)
FRAME_GAP = 10  # on the first axis of the positions, from the image to its first reference and on to each next


class Klein(FlowModel):
    codec = PatchCodec()

    def trim(self, part: str, network: Any) -> None:
        if part == "text_encoder":
            trim_language_model(network, max(TEXT_LAYERS))

    def encoded_length(self, text: str, references: Sequence[Size] = ()) -> int:
        """The transformer attends to the padding, so every text has all of it."""
        return int(min(self.source.family.text_tokens, self.tokenizer.model_max_length))

    def encode_prompt(self, text: str, references: Sequence[Image.Image] = ()) -> dict[str, Tensor]:
        """Returns "text" (1, 512, three layers x width)."""
        chat = user_turn(self.tokenizer, text, enable_thinking=False)
        length = self.encoded_length(text)
        tokens = self.tokenizer(chat, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
        encoder = self.network("text_encoder")
        states = hidden_states(encoder, input_ids=tokens.input_ids, attention_mask=tokens.attention_mask)
        return {"text": torch.cat([states[layer] for layer in TEXT_LAYERS], dim=-1)}

    def velocity(self, transformer: Any, noisy: Tensor, times: Tensor, conditioning: Tensors) -> Tensor:
        text = conditioning["text"]
        _, _, height, width = noisy.shape
        image = to_tokens(noisy)
        image_positions = positions(noisy.device, range(1), range(height), range(width), range(1))
        if "references" in conditioning:
            references = conditioning["references"]
            _, count, _, rows, columns = references.shape
            frames = range(FRAME_GAP, FRAME_GAP * (count + 1), FRAME_GAP)
            image = torch.cat([image, *map(to_tokens, references.unbind(dim=1))], dim=1)
            reference_positions = positions(noisy.device, frames, range(rows), range(columns), range(1))
            image_positions = torch.cat([image_positions, reference_positions])
        (tokens,) = transformer(
            hidden_states=image,
            encoder_hidden_states=text,
            timestep=times,
            img_ids=image_positions,
            txt_ids=positions(noisy.device, range(1), range(1), range(1), range(text.shape[1])),
            return_dict=False,
        )
        return to_latents(tokens, noisy.shape)


class KleinProcess(FlowProcess):
    def sampling_mu(self, shape: Shape, steps: int) -> float:
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        return float(compute_empirical_mu(self.tokens(shape), steps))
