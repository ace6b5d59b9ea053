"""The file in a checkpoint that holds the step's state: weights, their average, the optimizer's state and counters."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from dreamtune.files import check_format
from dreamtune.formats.names import QUANTIZE_ENTRY, STATE_FILE
from dreamtune.models.memory_plan import MemoryPlan, Numerics
from dreamtune.tensors.lazy import LazyTensors
from dreamtune.tensors.named import CHECKSUM, Tensors, checksum, save_tensors, under
from dreamtune.tensors.weight_files import DamagedError, WeightFile

FORMAT = 2
UNQUANTISED_FORMAT = 1  # releases that know no later one would go on without quantising

# Keys of the header. The first releases wrote only the format.
FORMAT_KEY = "dreamtune_format"
MOMENTS_KEY = "dreamtune.moments"  # "8-bit" or "fp32"
WEIGHTS_KEY = "dreamtune.weights"  # "bf16" or "fp32"
EXCEPTIONS_KEY = "dreamtune.quantize_exceptions"  # JSON: the format of each layer that is kept more precise


@dataclass(frozen=True)
class Resumption:
    """The point that training starts from."""

    step: int  # 0 for the beginning
    checkpoint: Path
    changed: frozenset[str]  # the settings that had other values when it was saved
    numerics: Numerics = field(default_factory=Numerics)  # what the checkpoint fixes

    def state(self) -> Tensors:
        """The checkpoint's tensors by name, without those of an optimizer that the run has since left."""
        saved = read_state(self.checkpoint)
        if "optimizer" not in self.changed:
            return saved
        names = [name for name in saved if not name.startswith("optimizer/")]
        return LazyTensors(names, saved.__getitem__)


def write_state(state: Tensors, file: Path, plan: MemoryPlan) -> None:
    """Writes the state. The header notes the numerics of the plan, which a resumed run must keep."""
    header = {
        FORMAT_KEY: str(UNQUANTISED_FORMAT),
        MOMENTS_KEY: "8-bit" if plan.eight_bit else "fp32",
        WEIGHTS_KEY: "bf16" if plan.bf16_weights else "fp32",
    }
    if plan.storage.quantize != "none":
        header[FORMAT_KEY] = str(FORMAT)
        header[QUANTIZE_ENTRY] = plan.storage.quantize
        header[EXCEPTIONS_KEY] = json.dumps(dict(plan.storage.exceptions))
    save_tensors(state, file, header)


def read_state(folder: Path, *, verify: bool = False) -> Tensors:
    """The state's tensors by name. Each is read when it is asked for, as all together may not fit in RAM."""
    file = WeightFile(folder / STATE_FILE)
    version = file.metadata.get(FORMAT_KEY, "")
    if version.isdigit():
        check_format(file.path, int(version), FORMAT)
    state = file.tensors()
    if verify and (not version.isdigit() or checksum(state) != file.metadata.get(CHECKSUM)):
        raise DamagedError(f"{file.path} is damaged: its content does not match its checksum.")
    return state


def read_numerics(folder: Path) -> Numerics | None:
    """The numerics under which the checkpoint was trained. None if its header does not say."""
    header = WeightFile(folder / STATE_FILE).metadata
    if MOMENTS_KEY not in header or WEIGHTS_KEY not in header:
        return None
    return Numerics(
        eight_bit=header[MOMENTS_KEY] == "8-bit",
        bf16_weights=header[WEIGHTS_KEY] == "bf16",
        quantize=header.get(QUANTIZE_ENTRY, "none"),
        exceptions=json.loads(header.get(EXCEPTIONS_KEY, "{}")),
    )


def trained_weights(folder: Path | None) -> dict[str, Tensors]:
    """The result that a full fine-tune's checkpoint holds, by part. With a moving average, that is the result."""
    if folder is None:
        return {}
    state = read_state(folder, verify=True)
    weights = under("ema/", state) or under("weights/", state)
    parts = {part_of(name) for name in weights}
    return {part: under(f"{part}.", weights) for part in parts}


def part_of(weight_name: str) -> str:
    """The part of the model that a trained weight belongs to, such as `text_encoder`."""
    return weight_name.partition(".")[0]
