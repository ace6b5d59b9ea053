"""What a row is made of: its image, caption and mask, each encoded once and kept in the cache."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import groupby
from typing import TypeVar

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from dreamtune.data.cache import Cache
from dreamtune.data.samples import Sample, chunks
from dreamtune.data.threads import in_threads
from dreamtune.data.views import View
from dreamtune.errors import DreamtuneError
from dreamtune.files import digest
from dreamtune.models.model import Model
from dreamtune.progress.reporter import Reporter
from dreamtune.progress.wording import counted, listed
from dreamtune.settings import Resolved
from dreamtune.tensors.named import Tensors, as_pixels, unstack

T = TypeVar("T")

MOST_TOKENIZED = 2**14


class Encodings:
    def __init__(self, model: Model, cache: Cache, settings: Resolved) -> None:
        self._model, self._cache = model, cache
        self._live, self._most_tokens = settings.encodes_text_live, settings.max_tokens
        source, device = model.source, model.runtime.device.type
        self._image_encoder = digest(source.digest("vae"), model.dtype("vae"), device)
        text = source.digest(*source.tokenizers, *source.text_encoders), source.clip_skip, self._most_tokens
        self._text_encoder = digest(*text, model.runtime.dtype, device)
        self.tokens = lru_cache(MOST_TOKENIZED)(partial(model.tokenize, most=self._most_tokens))

    def fill(self, rows: Iterable[Sample], reporter: Reporter) -> None:
        """Then releases the encoders that the step has no use for."""
        model, views, masked, captions = self._model, dict[View, None](), dict[View, None](), dict[str, None]()
        for row in rows:
            views[row.view] = None
            masked |= {row.view: None} if row.unmasked < 1 else {}
            captions |= {} if self._live else {row.caption: None}
        self._tell_of_cuts({text: None for view in views for text in view.example.entry.captions}, reporter)
        if not self._live:
            self._encode_missing("Encoding captions", captions, self._caption_key, self._encode_captions, reporter)
            model.release(*model.source.text_encoders)
        self._encode_missing("Encoding images", views, self._view_key, self._encode_views, reporter)
        self._encode_missing("Reading masks", masked, self._mask_key, self._encode_masks, reporter)
        model.release("vae")

    def posterior(self, view: View) -> Tensors:
        return self._cache.get(self._view_key(view))

    def text(self, caption: str) -> Tensors:
        return {"tokens": self.tokens(caption)} if self._live else self._cache.get(self._caption_key(caption))

    def mask(self, view: View) -> Tensor:
        return self._cache.get(self._mask_key(view))["mask"]

    def _view_key(self, view: View) -> str:
        return digest(self._image_encoder, view.recipe())

    def _mask_key(self, view: View) -> str:
        return digest("mask", view.example.mask_digest, view.latent_scale, view.recipe())

    def _caption_key(self, caption: str) -> str:
        return digest(self._text_encoder, caption)

    def _tell_of_cuts(self, captions: Iterable[str], reporter: Reporter) -> None:
        most, tokenizer = self._most_tokens, self._model.tokenizers[0]
        if most and (cut := [f"{text[:70]}..." for text in captions if len(tokenizer.ids(text)) > most]):
            reporter.say(f"Only the first {most} tokens are read of {counted(len(cut), 'caption')}:{listed(cut, 5)}")

    def _encode_missing(
        self,
        task: str,
        items: Iterable[T],
        key: Callable[[T], str],
        encode: Callable[[list[T]], Iterator[Tensors]],
        reporter: Reporter,
    ) -> None:
        by_key = {key(item): item for item in items}
        absent = self._cache.claim(by_key)

        def make(names: list[str]) -> Iterator[bytes]:
            for tensors in encode([by_key[name] for name in names]):
                if not all(tensor.isfinite().all() for tensor in tensors.values()):
                    advice = "Try --precision fp32, or another model."
                    raise DreamtuneError(f"{task} gave values that are not numbers. {advice}")
                yield save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})

        made = self._model.runtime.world.share_out([name for name in by_key if name in absent], make)
        for name, content in reporter.track(task, made, len(absent)):
            self._cache.put(name, load(content))

    def _encode_captions(self, captions: list[str]) -> Iterator[Tensors]:
        # Alone on the CPU, where a result must not depend on its neighbours down to the last bit.
        size = 1 if self._model.runtime.device.type == "cpu" else 32
        for _, alike in groupby(captions, lambda caption: self.tokens(caption).shape):
            for batch in chunks(list(alike), size):
                yield from unstack(self._model.encode_prompts(batch, self._most_tokens))

    def _encode_views(self, views: list[View]) -> Iterator[Tensors]:
        for pixels in in_threads(lambda view: as_pixels(view.render()), views):
            yield from unstack(self._model.encode_images(pixels))

    def _encode_masks(self, views: list[View]) -> Iterator[Tensors]:
        for mask in in_threads(View.mask, views):
            yield {"mask": torch.from_numpy(np.asarray(mask) / 255)[None]}
