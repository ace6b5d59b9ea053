"""Generates previews on another model of the same shapes, without room for a second denoiser.

Its weights are written over the frozen ones, a tensor at a time from disk, and the base model's are then read back in
the same way. No tensor moves, so captured graphs stay valid.
"""

from functools import partial

import torch
from torch import Tensor

from dreamtune.adapters.modules import Decomposed
from dreamtune.errors import DreamtuneError, first_line
from dreamtune.models.model import Model
from dreamtune.models.registry import open_model
from dreamtune.models.source import Source
from dreamtune.models.sources.loading import open_network
from dreamtune.runtime.frozen.named import NamedWeights
from dreamtune.tensors.named import Tensors, checksum


class PreviewModel:
    def __init__(self, model: Model, source: Source) -> None:
        """Make it before an adapter is attached, as that renames the denoiser's weights."""
        self._model = model
        self._source = source
        self._network = model.network(source.denoiser)
        self._frozen = NamedWeights(self._network)
        self._checksums: dict[str, str] = {}  # of the base model's tensors, as they were loaded
        self._overwritten: list[str] = []  # the names of those that are not the base model's
        self._base_squares: dict[Decomposed, Tensor] = {}

    @torch.no_grad()
    def swap_in(self) -> Model:
        """Returns the preview model, with the adapter that learns. Even if this fails, call `restore` afterwards."""
        weights = self._stored(self._source)
        self._stored(self._model.source)  # nothing is overwritten if the base model's files have gone
        for name in self._frozen.names:
            if name not in self._checksums:
                self._checksums[name] = checksum({name: self._frozen.read(name)})
            self._overwritten.append(name)
            self._frozen.write(name, weights)
        for module in self._network.modules():
            if isinstance(module, Decomposed):
                self._base_squares.setdefault(module, module.base_squares)
                module.measure_base()

        preview = open_model(self._source, self._model.runtime, self._model.plan)
        preview.loaded = self._model.loaded
        preview.before_pass = self._model.before_pass
        return preview

    @torch.no_grad()
    def restore(self) -> None:
        """Puts the base model's weights back, bit for bit. If it raises, the run must stop."""
        while self._base_squares:
            module, squares = self._base_squares.popitem()
            module.base_squares = squares
        if not self._overwritten:
            return
        base = self._model.source
        try:
            weights = self._stored(base)
            for name in self._overwritten:
                self._frozen.write(name, weights)
                if checksum({name: self._frozen.read(name)}) != self._checksums[name]:
                    raise DreamtuneError(f"Its {name} has changed since training began.")
        except (DreamtuneError, OSError, RuntimeError) as error:  # as a RuntimeError, it would be saved and tried again
            raise DreamtuneError(
                f"Training stops, as {base.name} could not be read back after a preview: {first_line(error)}\n"
                "The checkpoints are kept. Once the model is as it was, the same command goes on from the last one."
            ) from error
        self._overwritten.clear()

    def _stored(self, source: Source) -> Tensors:
        """Returns the denoiser's tensors as loading would make them, each read when it is asked for."""
        part = source.denoiser
        return open_network(source, part, self._model.dtype(part), partial(self._model.trim, part))[1]
