"""Saves and restores a step's state. Data order and noise follow from the step number, so nothing else is needed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from dreamtune.events import Reporter
from dreamtune.files import check_format, remove_files, replacing
from dreamtune.formats.names import EMBEDDING_FILE, LORA_FILE, STATE_FILE
from dreamtune.run.folder import RunFolder
from dreamtune.runtime.tensors import CHECKSUM, Tensors, checksum, save_tensors, under
from dreamtune.runtime.weight_files import DamagedError, WeightFile

FORMAT = 1


@contextmanager
def save_checkpoint(run: RunFolder, step: int, state: Tensors, keep: int | None) -> Iterator[Path]:
    """Yields the folder, for an adapter's loadable files. Older checkpoints go only once this one is whole."""
    with replacing(run.checkpoint(step), run.path) as draft:
        draft.mkdir()
        save_tensors(state, draft / STATE_FILE, {"dreamtune_format": str(FORMAT)})
        yield draft
    for old in [saved for saved in run.checkpoint_steps() if saved <= step][:-keep] if keep else []:
        remove_files(run.checkpoint(old), (LORA_FILE, EMBEDDING_FILE, STATE_FILE))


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


def numerics(run: RunFolder, step: int) -> tuple[bool, bool]:
    """Whether the checkpoint has 8-bit moments, and whether its weights are bf16."""
    dtypes = WeightFile(run.checkpoint(step) / STATE_FILE).dtypes
    rounded = any(name.startswith("weights/") and dtype == torch.bfloat16 for name, dtype in dtypes.items())
    return any(name.endswith("/state1") for name in dtypes), rounded


def newest_good(run: RunFolder, reporter: Reporter) -> int:
    """The step to continue from; 0 if there is none."""
    for step in reversed(run.checkpoint_steps()):
        try:
            read_state(run.checkpoint(step), verify=True)
        except DamagedError as error:
            reporter.say(f"Passing over a checkpoint. {error}")
        else:
            return step
    return 0
