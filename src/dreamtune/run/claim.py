"""Makes a folder a run's. What an earlier try at the same run left stays; anything else moves aside."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamtune.errors import DreamtuneError
from dreamtune.events import Reporter
from dreamtune.files.aside import fresh_aside, move_into
from dreamtune.run import folder as runs
from dreamtune.run.folder import RunFolder
from dreamtune.run.plan import Plan
from dreamtune.settings import Resolved

RESULTS = (runs.LORA_FILE, runs.EMBEDDING_FILE, runs.MODEL_FOLDER, runs.PUBLISHED_FILE)
# In a folder that never was a run, the user's own folders of these names are in nobody's way.
SPARED = (runs.CHECKPOINTS, runs.SAMPLES, runs.LOGS, runs.EVALUATION)


def claim(run: RunFolder, plan: Plan, identity: Mapping[str, Any], reporter: Reporter) -> None:
    settings, root = plan.settings, plan.layout.root
    steps, before = run.checkpoint_steps(), run.planned_steps()
    if reason := _why_not_continued(run, plan, identity):
        if settings.resume and steps:
            raise DreamtuneError(f"The run in {run.path} cannot be resumed: {reason}.")
        if aside := _move_aside(run, root):
            reporter.say(f"The output folder holds earlier work, and {reason}. It moves to {aside}.")
    elif steps and settings.schedule != "constant" and before != settings.steps:
        reporter.say(_rescheduled(settings, before))
    if settings.resume and not steps:
        reporter.say(f"There is nothing to resume in {root}, so training starts from the beginning.")
    run.describe(settings, identity, plan.defaults)


def _rescheduled(settings: Resolved, before: int) -> str:
    if before in settings.restart_at:
        return f"The learning rate starts over for the steps after {before:,}, as it had fallen to zero."
    return f"From here on, the learning rate follows a schedule of {settings.steps:,} steps, not {before:,}."


def _why_not_continued(run: RunFolder, plan: Plan, identity: Mapping[str, Any]) -> str:
    reached, last = max(run.checkpoint_steps(), default=0), plan.settings.steps
    if changed := run.differences(identity, plan.may_differ):
        return f"it differs in {', '.join(changed)}" if run.identity() else "it is no dreamtune run"
    has_result = any((run.path / name).exists() for name in RESULTS)
    if has_result and not reached:
        return "it has no checkpoint to go on from"
    # A result may have outlived the checkpoint that went with it.
    log = run.path / runs.METRICS_FILE
    unsaved = has_result and log.exists() and log.read_bytes().count(b"\n") > last
    return f"it went past step {last:,}" if reached > last or unsaved else ""


def _move_aside(run: RunFolder, root: Path) -> Path | None:
    spared = () if run.identity() or run.checkpoint_steps() else SPARED
    own = [run.path / name for name in runs.CONTENTS if name not in spared]
    present = [path for path in [*(root / name for name in run.published()), *own] if path.exists()]
    if not present:
        return None
    aside = fresh_aside(root)
    for path in filter(Path.exists, present):  # one may have gone along with its folder
        move_into(aside, path, root)
    return aside
