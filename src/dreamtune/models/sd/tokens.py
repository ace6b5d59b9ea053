"""Text as CLIP's tokens: in chunks of 75 as ComfyUI and A1111 read it, and with the words that a run adds."""

from typing import Any

import torch
from torch import Tensor, nn

from dreamtune.data.wording import word_pattern
from dreamtune.models.sd.footprint import TOKENS

CHUNK = TOKENS - 2  # each has a start and an end


class Tokenizer:
    def __init__(self, library: Any) -> None:
        self._library, self.end = library, library.eos_token_id
        self._word, self._word_ids = "", range(0)

    def add(self, word: str, ids: range) -> None:
        """Not through the library, which would also find "sks" in "tasks"."""
        self._word, self._word_ids = word, ids

    def ids(self, text: str) -> list[int]:
        first, *rest = word_pattern(self._word).split(text) if self._word else [text]
        found = self._plain(first)
        for piece in rest:
            found += [*self._word_ids, *self._plain(piece)]
        return found

    def chunks(self, ids: list[int], count: int) -> Tensor:
        library = self._library
        rows = [[library.bos_token_id, *ids[n * CHUNK : (n + 1) * CHUNK], self.end] for n in range(count)]
        return torch.tensor([row + [library.pad_token_id] * (TOKENS - len(row)) for row in rows])

    def _plain(self, text: str) -> list[int]:
        return list(self._library(text, add_special_tokens=False, verbose=False).input_ids)


class Extended(nn.Module):
    """A frozen table of token embeddings, and a few more vectors that take the ids after its own."""

    def __init__(self, table: nn.Embedding, vectors: Tensor) -> None:
        super().__init__()
        self.table, self.ids = table, range(len(table.weight), len(table.weight) + len(vectors))
        self.vectors = nn.Parameter(vectors.to(table.weight.device, torch.float32, copy=True), requires_grad=False)

    def forward(self, tokens: Tensor) -> Tensor:
        known = self.table(tokens.clamp(max=self.ids.start - 1))
        chosen = tokens[..., None] == torch.arange(self.ids.start, self.ids.stop, device=tokens.device)
        # A product, as the backward pass of a look-up reads its indices on the host.
        return torch.where(chosen.any(dim=-1, keepdim=True), (chosen.float() @ self.vectors).to(known.dtype), known)
