"""What a sample is made of: its image, caption and mask, each encoded once and kept in the cache."""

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

TOKENIZED_IN_MEMORY = 2**14  # captions
CAPTIONS_AT_ONCE = 32


class Encodings:
    def __init__(self, model: Model, cache: Cache, settings: Resolved) -> None:
        self._model = model
        self._cache = cache
        self._encodes_text_live = settings.encodes_text_live
        self._max_tokens = settings.max_tokens
        self._image_key = model.image_key()
        self._text_key = digest(model.text_key(), settings.max_tokens)
        self._tokens = lru_cache(TOKENIZED_IN_MEMORY)(partial(model.tokenize, max_tokens=settings.max_tokens))
        self.text_length = lru_cache(TOKENIZED_IN_MEMORY)(partial(model.text_length, max_tokens=settings.max_tokens))

    def fill(self, samples: Iterable[Sample], reporter: Reporter) -> None:
        """Encodes what the cache lacks of these samples, and releases the encoders that the step has no use for."""
        # Sets that keep their order, so that all processes share out the same lists.
        views: dict[View, None] = {}
        masked_views: dict[View, None] = {}
        captions: dict[str, None] = {}
        for sample in samples:
            views[sample.view] = None
            if sample.unmasked < 1:
                masked_views[sample.view] = None
            if not self._encodes_text_live:
                captions[sample.caption] = None

        self._report_cut_captions(views, reporter)
        if not self._encodes_text_live:
            self._encode_missing("Encoding captions", captions, self._caption_key, self._encode_captions, reporter)
            self._model.release(*self._model.source.text_encoders)
        self._encode_missing("Encoding images", views, self._view_key, self._encode_views, reporter)
        self._encode_missing("Reading masks", masked_views, self._mask_key, self._encode_masks, reporter)
        self._model.release("vae")

    def posterior(self, view: View) -> Tensors:
        """Returns the "mean" and "std" of the view's latents (channels, height, width)."""
        return self._cache.get(self._view_key(view))

    def text(self, caption: str) -> Tensors:
        """Returns the caption's conditioning, or its "tokens" if the step itself encodes text."""
        if self._encodes_text_live:
            return {"tokens": self._tokens(caption)}
        return self._cache.get(self._caption_key(caption))

    def mask(self, view: View) -> Tensor:
        """Returns the share (1, height, width) of each latent that lies within the view's mask."""
        return self._cache.get(self._mask_key(view))["mask"]

    def _view_key(self, view: View) -> str:
        return digest(self._image_key, view.recipe())

    def _mask_key(self, view: View) -> str:
        return digest("mask", view.example.mask_digest, view.latent_scale, view.recipe())

    def _caption_key(self, caption: str) -> str:
        return digest(self._text_key, caption)

    def _report_cut_captions(self, views: Iterable[View], reporter: Reporter) -> None:
        limit = min(filter(None, [self._max_tokens, self._model.source.max_text_tokens]), default=None)
        if not limit:
            return
        captions = dict.fromkeys(text for view in views for text in view.example.entry.captions)
        if cut := [f"{text[:70]}..." for text in captions if self._model.count_tokens(text) > limit]:
            reporter.say(f"Only the first {limit} tokens are read of {counted(len(cut), 'caption')}:{listed(cut, 5)}")

    def _encode_missing(
        self,
        task: str,
        items: Iterable[T],
        key: Callable[[T], str],
        encode: Callable[[list[T]], Iterator[Tensors]],
        reporter: Reporter,
    ) -> None:
        """Puts in the cache the items that it lacks. The processes share the work, and each keeps every result."""
        by_key = {key(item): item for item in items}
        missing = self._cache.claim(by_key)

        def serialized(names: list[str]) -> Iterator[bytes]:
            for tensors in encode([by_key[name] for name in names]):
                if not all(tensor.isfinite().all() for tensor in tensors.values()):
                    advice = "Try --precision fp32, or another model."
                    raise DreamtuneError(f"{task} gave values that are not numbers. {advice}")
                yield save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})

        encoded = self._model.runtime.world.share_out([name for name in by_key if name in missing], serialized)
        for name, content in reporter.track(task, encoded, len(missing)):
            self._cache.put(name, load(content))

    def _encode_captions(self, captions: list[str]) -> Iterator[Tensors]:
        # Alone on the CPU, where a result must not depend on its neighbours down to the last bit.
        batch_size = 1 if self._model.runtime.device.type == "cpu" else CAPTIONS_AT_ONCE
        for _, alike in groupby(captions, self.text_length):
            for batch in chunks(list(alike), batch_size):
                yield from unstack(self._model.encode_prompts(batch, self._max_tokens))

    def _encode_views(self, views: list[View]) -> Iterator[Tensors]:
        for pixels in in_threads(lambda view: as_pixels(view.render()), views):
            yield from unstack(self._model.encode_images(pixels))

    def _encode_masks(self, views: list[View]) -> Iterator[Tensors]:
        for mask in in_threads(View.mask, views):
            yield {"mask": torch.from_numpy(np.asarray(mask) / 255)[None]}
