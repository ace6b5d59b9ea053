"""LoRA files in kohya's, diffusers' and cloneofsimo's layouts."""

from collections.abc import Mapping
from pathlib import Path

import torch

from dreamtune.errors import DreamtuneError
from dreamtune.formats.lora import cloneofsimo, kohya, peft
from dreamtune.formats.lora.layers import Lora, LoraLayer, Place, family_of_lora, low_rank, tensors_of, with_tensors
from dreamtune.models.source import Source
from dreamtune.progress.reporter import Reporter
from dreamtune.tensors.named import save_pickle, save_tensors
from dreamtune.tensors.weight_files import WeightFile

__all__ = [
    "Lora",
    "LoraLayer",
    "Place",
    "cast",
    "cloneofsimo",
    "family_of_lora",
    "peft",
    "read_lora",
    "read_lora_file",
    "tensors_of",
    "write_lora",
]


def read_lora(path: Path, base: Source | None = None, reporter: Reporter | None = None) -> Lora:
    """With the file in which cloneofsimo keeps the text encoder's half, if there is one."""
    companion = path.with_suffix(".text_encoder.pt")
    both = path.suffix == ".pt" and companion.is_file()
    return read_lora_file(path, base, reporter) | (read_lora_file(companion, base, reporter) if both else {})


def read_lora_file(path: Path, base: Source | None, reporter: Reporter | None) -> Lora:
    """`base` is needed only to place the nameless layers of an unusual model."""
    if not path.is_file():
        raise DreamtuneError(f"There is no LoRA file {path}.")
    if not (file := WeightFile(path)).is_lora:
        raise DreamtuneError(f"{path} is not a LoRA.")
    tensors = {name: tensor for name, tensor in file.tensors().items() if file.metadata.get(name) != "<embed>"}
    if reporter and (tokens := sorted(file.shapes.keys() - tensors.keys())):
        reporter.say(f"{path.name} also holds the learnt tokens {', '.join(tokens)}. They are left out.")
    try:
        if any(name.startswith("lora_") for name in tensors):
            return kohya.from_tensors(tensors)
        if any("lora" in name for name in tensors):
            return peft.from_tensors(tensors, file.metadata)
        return cloneofsimo.from_tensors(tensors, file.metadata, base)
    except DreamtuneError as error:
        raise DreamtuneError(f"{path} cannot be used: {error}.") from error


def write_lora(path: Path, lora: Lora, layout: str, family: str, metadata: Mapping[str, str]) -> None:
    """cloneofsimo's pickles hold one network each, so `lora` must then have only one."""
    pickled = WeightFile(path).pickled
    if layout == "cloneofsimo" and pickled:
        (listed,) = cloneofsimo.to_lists(lora).values()
        save_pickle(listed, path)
        return
    if layout == "kohya":
        tensors, needed = kohya.to_tensors(lora, family), dict[str, str]()
    elif layout == "diffusers":
        tensors, needed = peft.to_tensors(low_rank(lora, layout, ("lora", "dora")))
    else:
        tensors, needed = cloneofsimo.to_tensors(lora)
    if pickled:
        save_pickle(tensors, path)
    else:
        save_tensors(tensors, path, {**metadata, **needed})


def cast(lora: Lora, dtype: torch.dtype | None) -> Lora:
    """A DoRA's magnitudes stay as they are: rounding them would move the whole weight."""
    return {
        place: with_tensors(layer, {role: x.to(dtype) for role, x in tensors_of(layer).items() if role != "magnitude"})
        for place, layer in lora.items()
    }
