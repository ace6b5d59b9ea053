"""The file that holds a step's state."""

from dataclasses import dataclass
from pathlib import Path

import torch

from dreamtune.files import check_format
from dreamtune.formats.names import STATE_FILE
from dreamtune.tensors.lazy import LazyTensors
from dreamtune.tensors.named import CHECKSUM, Tensors, checksum, save_tensors, under
from dreamtune.tensors.weight_files import DamagedError, WeightFile

FORMAT = 1


@dataclass(frozen=True)
class Resumption:
    """Where training takes up."""

    step: int  # 0 for the beginning
    checkpoint: Path
    changed: frozenset[str]  # the settings that had other values when it was saved

    def state(self) -> Tensors:
        """The checkpoint's tensors by name, without those of an optimizer that the run has since left."""
        saved = read_state(self.checkpoint)
        names = [name for name in saved if not (name.startswith("optimizer/") and "optimizer" in self.changed)]
        return LazyTensors(names, saved.__getitem__)


def write_state(state: Tensors, file: Path) -> None:
    save_tensors(state, file, {"dreamtune_format": str(FORMAT)})


def read_state(folder: Path, *, verify: bool = False) -> Tensors:
    """The state's tensors by name. Each is read when it is asked for, as all together may not fit in RAM."""
    file = WeightFile(folder / STATE_FILE)
    version = file.metadata.get("dreamtune_format", "")
    if version.isdigit():
        check_format(file.path, int(version), FORMAT)
    state = file.tensors()
    if verify and (not version.isdigit() or checksum(state) != file.metadata.get(CHECKSUM)):
        raise DamagedError(f"{file.path} is damaged: its content does not match its checksum.")
    return state


def trained_weights(folder: Path | None) -> dict[str, Tensors]:
    """The result that a full fine-tune's checkpoint holds, by network."""
    state = read_state(folder, verify=True) if folder else {}
    weights = under("ema/", state) or under("weights/", state)
    return {part: under(f"{part}.", weights) for part in {name.partition(".")[0] for name in weights}}


def numerics(folder: Path) -> tuple[bool, bool]:
    """Whether the checkpoint has 8-bit moments, and whether its weights are bf16."""
    dtypes = WeightFile(folder / STATE_FILE).dtypes
    rounded = any(name.startswith("weights/") and dtype == torch.bfloat16 for name, dtype in dtypes.items())
    return any(name.endswith("/state1") for name in dtypes), rounded
