"""Reads files of tensors, safetensors or pickled, without running any code from them."""

import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from dreamtune.errors import DreamtuneError, first_line

if TYPE_CHECKING:
    from torch import Tensor

PICKLE_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin")
NESTED = ("state_dict", "string_to_param")  # where Lightning, and A1111's embeddings, keep their tensors
METADATA = "metadata"  # where a pickle keeps what safetensors keeps in its header


class DamagedError(DreamtuneError):
    pass


@dataclass(frozen=True)
class WeightFile:
    """Tensors are memory-mapped wherever the format allows. The items of a pickled list are named by number."""

    path: Path

    @property
    def pickled(self) -> bool:
        return self.path.suffix.casefold() in PICKLE_SUFFIXES

    @property
    def is_lora(self) -> bool:
        """By the names of kohya and diffusers, of cloneofsimo's list, or of its safetensors."""
        return any("lora" in name or name == "0" or name.endswith(":up") for name in self.shapes)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        if self.pickled:
            return {name: tuple(tensor.shape) for name, tensor in self.tensors().items()}
        with self._open("numpy") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118

    @cached_property
    def metadata(self) -> dict[str, str]:
        if self.pickled:
            found = self._unpickled().get(METADATA)
            return (
                {key: text for key, text in found.items() if isinstance(text, str)} if isinstance(found, dict) else {}
            )
        with self._open("numpy") as file:
            return dict(file.metadata() or {})

    def tensors(self, prefix: str | tuple[str, ...] = "") -> dict[str, "Tensor"]:
        import torch

        if not self.pickled:
            with self._open("pt") as file:
                return {name: file.get_tensor(name) for name in file.keys() if name.startswith(prefix)}  # noqa: SIM118
        content = self._unpickled()
        named = next((content[key] for key in NESTED if isinstance(content.get(key), dict)), content)
        return {
            str(name): value.detach()
            for name, value in named.items()
            if torch.is_tensor(value) and str(name).startswith(prefix)
        }

    def _open(self, framework: str) -> Any:
        try:
            return safe_open(self.path, framework)
        except SafetensorError as error:
            raise DamagedError(f"{self.path} is damaged or only partly downloaded: {error}") from error

    def _unpickled(self) -> dict[Any, Any]:
        """torch's restricted loader, with a harmless stand-in for each class that it would refuse."""
        import torch

        zipped = zipfile.is_zipfile(self.path)
        try:
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(self.path) if zipped else []
            stand_ins: list[Any] = [
                (type("StandIn", (_Mapping if "dict" in name.casefold() else _Inert,), {}), name)
                for name in {*foreign, "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint"}
            ]
            with torch.serialization.safe_globals(stand_ins):
                content = torch.load(self.path, map_location="cpu", weights_only=True, mmap=zipped)
        except pickle.UnpicklingError as error:
            reason = "it is damaged, or holds something that cannot be read without running its code"
            raise DreamtuneError(f"{self.path} was not loaded: {reason}.") from error
        except (RuntimeError, ValueError, EOFError, LookupError, TypeError, OSError) as error:
            raise DamagedError(f"{self.path} is damaged or only partly downloaded: {first_line(error)}") from error
        return dict(enumerate(content)) if isinstance(content, list) else content if isinstance(content, dict) else {}


class _Inert:
    """Takes the place of Lightning's callbacks, NumPy's scalars and the like."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _Mapping:
    """The loader fills only the standard mappings with items."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()
