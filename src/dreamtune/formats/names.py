"""The kinds of file that trained weights are written as, and dreamtune's own names for them. It needs no torch."""

from pathlib import Path
from typing import Literal

Format = Literal[
    "kohya",
    "diffusers",
    "diffusers-folder",
    "cloneofsimo",
    "cloneofsimo-unet",
    "cloneofsimo-text",
    "embedding",
    "pipeline",
    "networks",
    "single-file",
]

LORA_FILE = "lora.safetensors"
EMBEDDING_FILE = "embedding.safetensors"
STATE_FILE = "state.safetensors"
MODEL_FOLDER = "model"


def embedding_beside(lora: Path) -> Path | None:
    """The file of the token that a run learnt together with this adapter, if it learnt one."""
    file = lora.with_name(EMBEDDING_FILE)
    return file if lora.name == LORA_FILE and file.is_file() else None
