"""Loads what was selected, ready to draw with."""

from dreamtune.adapters.lora import apply_lora
from dreamtune.api.selection import Selected
from dreamtune.events import Reporter
from dreamtune.families.registry import Model, open_model
from dreamtune.formats.embedding import read_embedding
from dreamtune.formats.lora import read_lora
from dreamtune.runtime.device import Runtime
from dreamtune.training.checkpoints import trained_weights


def load_selected(selected: Selected, runtime: Runtime, reporter: Reporter, strength: float = 1.0) -> Model:
    source = selected.source
    lora = read_lora(selected.lora, source, reporter) if selected.lora else {}
    word = read_embedding(selected.embedding, source) if selected.embedding else None
    source.download()
    model = open_model(source, runtime)
    for part, weights in trained_weights(selected.checkpoint).items():
        model.network(part).load_state_dict(weights, strict=False)
    apply_lora(model, lora, strength)
    if word:
        model.add_word(*word)
    return model
