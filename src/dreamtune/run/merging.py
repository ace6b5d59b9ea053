"""Makes one whole model of what was selected, ready to be written."""

import torch

from dreamtune.adapters.lora import merged
from dreamtune.errors import DreamtuneError
from dreamtune.formats.lora.reading import read_lora
from dreamtune.formats.writing import WholeModel
from dreamtune.models.sources.loading import stored_weights, updated
from dreamtune.progress.reporter import Reporter
from dreamtune.run.selection import Selected
from dreamtune.tensors.named import Tensors
from dreamtune.training.state_file import trained_weights


def merged_model(
    selected: Selected, dtype: torch.dtype | None, reporter: Reporter, *, strength: float = 1.0, title: str = ""
) -> WholeModel:
    """The base model, with its checkpoint's weights and its LoRA in it. Without `dtype`, tensors keep their types."""
    source = selected.source
    lora = read_lora(selected.lora_files, source, reporter)
    if missing := {part for part, _ in lora} - set(source.networks):
        raise DreamtuneError(f"The LoRA was made for another model: this one has no {min(missing)}.")
    source.download(reporter)
    trained = trained_weights(selected.checkpoint)

    def weights(part: str) -> Tensors:
        tensors = updated(stored_weights(source, part), trained.get(part, {}))
        tensors = merged(part, tensors, lora, strength, dtype)
        return {name: tensor.to(dtype) for name, tensor in tensors.items()}

    origin = selected.weights.origin_metadata() if selected.weights else {}
    return WholeModel(source, weights, title=title, metadata=origin)
