"""Saves and restores a step's state. Data order and noise follow from the step number, so nothing else is needed."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.events import Reporter
from dreamtune.files import check_format
from dreamtune.runs import STATE_FILE, RunFolder
from dreamtune.runtime.tensors import Tensors, save_tensors, under

FORMAT = 1


class DamagedError(DreamtuneError):
    pass


def write_state(folder: Path, state: Tensors) -> None:
    folder.mkdir()
    save_tensors(state, folder / STATE_FILE, {"dreamtune_format": str(FORMAT)})


def read_state(folder: Path) -> dict[str, Tensor]:
    path = folder / STATE_FILE
    try:
        with safe_open(path, "pt") as file:
            check_format(path, int(file.metadata()["dreamtune_format"]), FORMAT)
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise DamagedError(f"{path} is damaged: {error}") from error


def trained_weights(folder: Path | None) -> dict[str, Tensors]:
    """The result that a full fine-tune's checkpoint holds, by network."""
    state = read_state(folder) if folder else {}
    weights = under("ema/", state) or under("weights/", state)
    return {part: under(f"{part}.", weights) for part in {name.partition(".")[0] for name in weights}}


def newest_good(run: RunFolder, reporter: Reporter) -> int:
    """The step to continue from; 0 if there is none."""
    for step in reversed(run.checkpoint_steps()):
        try:
            read_state(run.checkpoint(step))
        except DamagedError as error:
            reporter.say(f"Passing over a checkpoint. {error}")
        else:
            return step
    return 0
