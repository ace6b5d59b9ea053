"""What the families share whose text encoders are CLIP and T5."""

from typing import Any

import torch
from torch import Tensor

from dreamtune.models.flow.model import FlowModel

CLIP_TOKENS = 77


class T5AndClipModel(FlowModel):
    """Each encoder is given all of its padding and no mask, as when these models were trained."""

    def dtype(self, part: str) -> torch.dtype:
        """T5's activations pass fp16's largest value, and in fp32 it would need 19 GB."""
        if self.runtime.precision == "fp16" and part == self.source.text_encoders[-1]:
            return torch.bfloat16
        return super().dtype(part)

    def run_clip(self, part: str, text: str) -> Any:
        """Returns the whole output of a CLIP encoder, with its hidden states."""
        return self.network(part)(self._padded_ids(part, text, CLIP_TOKENS), output_hidden_states=True)

    def run_t5(self, text: str) -> Tensor:
        """Returns the last state (1, the model's limit of tokens, width)."""
        part = self.source.text_encoders[-1]
        states: Tensor = self.network(part)(self._padded_ids(part, text, self.t5_tokens)).last_hidden_state
        return states.to(self.runtime.dtype)

    @property
    def t5_tokens(self) -> int:
        return self.source.max_text_tokens or self.source.family.text_tokens

    def _padded_ids(self, part: str, text: str, length: int) -> Tensor:
        tokenizer = self.tokenizers[part.replace("text_encoder", "tokenizer")]
        tokens = tokenizer(text, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
        ids: Tensor = tokens.input_ids.to(self.runtime.device)
        return ids
