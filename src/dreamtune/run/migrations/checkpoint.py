"""Checkpoints whose headers do not state their numerics."""

from pathlib import Path

from dreamtune.formats.names import STATE_FILE
from dreamtune.models.memory_plan import Numerics
from dreamtune.tensors.unmapped import read_header


def numerics_before_headers(checkpoint: Path) -> Numerics:
    """Whether a checkpoint whose header does not say has 8-bit moments, and bf16 weights, going by its tensors."""
    tensors, _ = read_header(checkpoint / STATE_FILE)
    eight_bit = any(name.endswith("/state1") for name in tensors)  # bitsandbytes' name for the first moment
    bf16_weights = any(name.startswith("weights/") and tensors[name].type_name == "bfloat16" for name in tensors)
    return Numerics(eight_bit, bf16_weights, "none", {})
