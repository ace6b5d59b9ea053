"""A learnt token's file, as ComfyUI, A1111 and diffusers' load_textual_inversion read it."""

from collections.abc import Mapping
from pathlib import Path

from dreamtune.errors import DreamtuneError
from dreamtune.models.source import Source
from dreamtune.tensors.named import Tensors, save_tensors
from dreamtune.tensors.weight_files import WeightFile

WORD = "dreamtune.token"  # the header entry that holds the word
SDXL_KEYS = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}
WORDLESS_KEYS = ("emb_params", "*", *SDXL_KEYS.values())  # any other name of a tensor is the word


def write_embedding(path: Path, word: str, vectors: Tensors, metadata: Mapping[str, str]) -> None:
    """Writes each text encoder's vectors, of shape (count, width). diffusers takes a lone tensor's name as the word."""
    names = SDXL_KEYS if len(vectors) > 1 else {"text_encoder": word}
    save_tensors({names[part]: tensor for part, tensor in vectors.items()}, path, {**metadata, WORD: word})


def read_embedding(path: Path, source: Source) -> tuple[str, Tensors]:
    """The word, and its vectors of shape (count, width) by text encoder. The file's name stands in for no word."""
    if not path.is_file():
        raise DreamtuneError(f"There is no embedding file {path}.")
    file = WeightFile(path)
    tensors = file.tensors()
    names = {"text_encoder": next(iter(tensors))} if len(tensors) == 1 else SDXL_KEYS
    vectors = {part: tensors[name].view(-1, tensors[name].shape[-1]) for part, name in names.items() if name in tensors}
    widths = {part: source.config(part)["hidden_size"] for part in source.text_encoders}
    if {part: tensor.shape[1] for part, tensor in vectors.items()} != widths:
        raise DreamtuneError(f"{path} is not an embedding for {source.name}.")
    words = (name for name in tensors if name not in WORDLESS_KEYS)
    return file.metadata.get(WORD) or next(words, path.stem), vectors
