"""Where one component of a model is stored."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dreamtune.errors import DreamtuneError
from dreamtune.files import file_digest
from dreamtune.hub.repository import FP16, Repository
from dreamtune.tensors.weight_files import WeightFile

NETWORKS = {
    "unet": "UNet2DConditionModel",
    "vae": "AutoencoderKL",
    "text_encoder": "CLIPTextModel",
    "text_encoder_2": "CLIPTextModelWithProjection",
}
VOCABULARY = ("vocab.json", "merges.txt")
# In the order of download. The vocabulary comes last, so that a copy which has it has the padding token too.
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    *VOCABULARY,
)


@dataclass(frozen=True)
class FolderPart:
    """A network or a tokenizer in diffusers' layout. It refuses to be made unless its files are listed."""

    name: str
    repository: Repository
    prefix: str  # "unet/", or "" for a component that has a repository to itself
    variant: str | None = None

    def __post_init__(self) -> None:
        if not self.files:
            missing = "weights" if self.name in NETWORKS else "vocabulary"
            missing += " in safetensors" * (not self.repository.pickles and self.name in NETWORKS)
            raise DreamtuneError(f"{self.repository.name} is not a whole model: {self.name} has no {missing}.")

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.repository.read_json(f"{self.prefix}config.json")

    @cached_property
    def files(self) -> list[str]:
        """What loading reads. Of several copies of the weights: safetensors first, then the variant asked for."""
        inside = {file.removeprefix(self.prefix) for file in self.repository.files if file.startswith(self.prefix)}
        if self.name not in NETWORKS:
            whole = set(VOCABULARY) <= inside or "tokenizer.json" in inside
            return [file for file in TOKENIZER_FILES if file in inside and whole]
        stems = ("model", "pytorch_model") if self.name.startswith("text") else ("diffusion_pytorch_model",) * 2
        infixes = [f".{self.variant}", "", f".{FP16}"] if self.variant else ["", f".{FP16}"]
        for stem, suffix in zip(stems, ("safetensors", "bin")[: 1 + self.repository.pickles], strict=False):
            for infix in infixes:
                if (whole_file := f"{stem}{infix}.{suffix}") in inside:
                    return ["config.json", whole_file]
                if (index := f"{stem}.{suffix}.index{infix}.json") in inside:
                    shards = set(self.repository.read_json(self.prefix + index)["weight_map"].values())
                    if shards <= inside:
                        return ["config.json", index, *sorted(shards)]
        return []

    @property
    def half(self) -> bool:
        """Whether the weights are the fp16 variant."""
        return f".{FP16}." in self.files[-1]

    @property
    def downloaded(self) -> bool:
        return not any(self.prefix + file in self.repository.remote for file in self.files)

    def other_precision(self) -> list["FolderPart"]:
        """The same network in fp32 if this is in fp16, or the other way round. Empty if there is no such copy."""
        if self.variant not in (None, FP16):  # it may be another network altogether, such as non_ema
            return []
        other = replace(self, variant=None if self.half else FP16)
        return [] if other.files == self.files else [other]

    def paths(self) -> list[Path]:
        return [self.repository.fetch(self.prefix + file) for file in self.files]

    def digests(self) -> list[str]:
        return [self.repository.digest(self.prefix + file) for file in self.files]

    def weight_files(self) -> list[WeightFile]:
        return [WeightFile(path) for path in self.paths() if path.suffix in (".safetensors", ".bin")]

    def parameter_count(self) -> int:
        return sum(math.prod(shape) for file in self.weight_files() for shape in file.shapes.values())


@dataclass(frozen=True)
class FilePart:
    """A network inside a single file, under the names of the original code."""

    name: str
    file: WeightFile
    prefix: str
    config: dict[str, Any]
    ema: bool = False

    def paths(self) -> list[Path]:
        return [self.file.path]

    def digests(self) -> list[str]:
        return [file_digest(self.file.path)]

    def weight_files(self) -> list[WeightFile]:
        return [self.file]

    def parameter_count(self) -> int:
        return sum(math.prod(shape) for name, shape in self.file.shapes.items() if name.startswith(self.prefix))


Part = FolderPart | FilePart
