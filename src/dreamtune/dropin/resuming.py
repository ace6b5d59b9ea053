"""Turns the tools' resume flags into going on from one of dreamtune's checkpoints."""

from collections.abc import Callable
from pathlib import Path

from dreamtune.distributed.rank import Rank
from dreamtune.dropin.draft import Draft
from dreamtune.errors import DreamtuneError
from dreamtune.run.branching import branches
from dreamtune.run.folder import MARK, RunFolder


def resume_newest(draft: Draft, flag: str, *, needs_checkpoint: bool) -> None:
    """Goes on from the newest checkpoint. Unless it `needs_checkpoint`, a run that has none starts afresh."""
    run = RunFolder(draft.options["output"])
    steps = run.checkpoint_steps() or RunFolder(run.output / MARK).checkpoint_steps()
    if needs_checkpoint and not steps:
        _refuse_foreign_state(flag)
    draft.options["resume"] = True


def resume_state(draft: Draft, flag: str, state: Path, find_step: Callable[[], int]) -> None:
    """Goes on from the step of the saved state that the flag names."""
    if is_foreign_state(state):
        _refuse_foreign_state(flag)
    resume_newest(draft, flag, needs_checkpoint=True)
    # The same command means the same step, even if the name has since gone to later weights, or been pruned.
    earlier = branches(RunFolder(draft.options["output"]))
    is_repeat = earlier and earlier[-1].resumed == state.name
    draft.options.setdefault("from_checkpoint", earlier[-1].step if is_repeat else find_step())
    draft.resumed = state.name


def is_foreign_state(folder: Path) -> bool:
    """Whether the old tool saved this folder, through accelerate."""
    return (folder / "optimizer.bin").exists()


def _refuse_foreign_state(flag: str) -> None:
    if Rank.launched().is_main:  # the others may not see the run folder
        raise DreamtuneError(
            f"--{flag} has no dreamtune checkpoint to continue from, and the old tool's optimizer state cannot be "
            "read. Leave it out to start again; what the old tool saved is kept."
        )
