"""The weights at one moment of a run, in any format that a layout can name."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from dreamtune.adapters.methods import TOKEN, Trainable
from dreamtune.errors import DreamtuneError
from dreamtune.formats import lora as lora_files
from dreamtune.formats.embedding import write_embedding
from dreamtune.formats.metadata import lora_metadata, model_metadata
from dreamtune.formats.names import Format
from dreamtune.formats.pipeline import write_network, write_pipeline
from dreamtune.formats.single_file import Average, write_single_file
from dreamtune.models.source import Source
from dreamtune.models.sources.loading import stored_weights, updated
from dreamtune.runtime.device import DTYPES
from dreamtune.settings import Resolved
from dreamtune.tensors.named import Tensors, under


@dataclass(frozen=True)
class Snapshot:
    """Valid until the next step. With a moving average, that is the result."""

    source: Source
    trainable: Trainable
    settings: Resolved
    step: int
    images: int
    state: Tensors
    earlier_updates: int = 0  # behind the moving average that the run went on from

    @property
    def _result(self) -> Tensors:
        return under("ema/" if self.settings.ema else "weights/", self.state)

    def write(self, path: Path, kind: Format, dtype: str | None = None, extra: Mapping[str, str] | None = None) -> None:
        source = self.source
        if kind == "pipeline":
            write_pipeline(path, source, self._weights)
        elif kind == "networks":
            for part in source.trained_parts(self.settings):
                write_network(path / part, source, part, self._unaveraged(part))
                if self.settings.ema:
                    write_network(path / f"{part}_ema", source, part, self._weights(part))
        elif kind == "single-file":
            updates = int(self.state["updates"]) + self.earlier_updates
            write_single_file(
                path,
                source,
                lambda part: self._unaveraged(part) if part == "unet" else self._weights(part),
                model_metadata(source, self.settings.name),
                step=self.step,
                average=Average(self._weights("unet"), updates) if self.settings.ema else None,
            )
        elif kind == "embedding":
            metadata = model_metadata(source, self.settings.name)
            metadata["modelspec.architecture"] += "/textual-inversion"
            write_embedding(path, self.settings.token or "", under(TOKEN, self._result), metadata)
        else:
            layout, _, detail = kind.partition("-")
            lora = lora_files.cast(self.trainable.lora_with(self._result), DTYPES[dtype or "fp32"])
            if not all(x.isfinite().all() for layer in lora.values() for x in lora_files.tensors_of(layer).values()):
                raise DreamtuneError(f"The LoRA's weights are too large for {dtype}. Try a lower learning rate.")
            if detail == "folder":
                path.mkdir()
                path /= lora_files.peft.FILE
            elif detail:
                lora = {place: layer for place, layer in lora.items() if place[0].startswith(detail)}
            metadata = lora_metadata(source, self.settings, self.step, self.images) | dict(extra or {})
            lora_files.write_lora(path, lora, layout, source.family.name, metadata)

    def _unaveraged(self, part: str) -> Tensors:
        return self._on_base(part, under("weights/", self.state))

    def _weights(self, part: str) -> Tensors:
        return self._on_base(part, self._result)

    def _on_base(self, part: str, weights: Tensors) -> Tensors:
        trained = {name: weight.float() for name, weight in under(f"{part}.", weights).items()}
        return updated(stored_weights(self.source, part, torch.float32), trained)
