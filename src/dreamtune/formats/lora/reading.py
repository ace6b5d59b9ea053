"""Reads a LoRA in whichever layout it is."""

from collections.abc import Iterable
from pathlib import Path

from dreamtune.errors import DreamtuneError
from dreamtune.formats.lora import cloneofsimo, kohya, peft
from dreamtune.formats.lora.layers import Lora
from dreamtune.models.source import Source
from dreamtune.progress.reporter import Reporter
from dreamtune.tensors.weight_files import WeightFile


def read_lora(files: Iterable[Path], base: Source | None = None, reporter: Reporter | None = None) -> Lora:
    """The layers of all the files, of which a later one wins.

    `base` is needed only to place cloneofsimo's nameless layers in an unusual model.
    """
    lora: Lora = {}
    for file in files:
        lora |= _read_file(file, base, reporter)
    return lora


def _read_file(path: Path, base: Source | None, reporter: Reporter | None) -> Lora:
    if not path.is_file():
        raise DreamtuneError(f"There is no LoRA file {path}.")
    file = WeightFile(path)
    if not file.is_lora:
        raise DreamtuneError(f"{path} is not a LoRA.")
    tokens = sorted(name for name in file.shapes if file.metadata.get(name) == cloneofsimo.TOKEN_MARK)
    if reporter and tokens:
        reporter.say(f"{path.name} also holds the learnt tokens {', '.join(tokens)}. They are left out.")
    tensors = {name: tensor for name, tensor in file.tensors().items() if name not in tokens}
    try:
        if any(name.startswith("lora_") for name in tensors):
            return kohya.from_tensors(tensors)
        if any("lora" in name for name in tensors):
            return peft.from_tensors(tensors, file.metadata)
        return cloneofsimo.from_tensors(tensors, file.metadata, base)
    except DreamtuneError as error:
        raise DreamtuneError(f"{path} cannot be used: {error}.") from error
