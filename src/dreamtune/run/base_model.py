"""Settles which files of the base model a run trains on, and towards which prediction type."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dreamtune.models.source import Source
from dreamtune.models.sources.matching import matching
from dreamtune.models.sources.prediction import with_prediction
from dreamtune.progress.reporter import Reporter
from dreamtune.run.folder import RunFolder
from dreamtune.run.plan import Plan

if TYPE_CHECKING:
    from dreamtune.distributed.world import World


def plan_with_base(
    run: RunFolder, source: Source, plan_for: Callable[[Source], Plan], world: "World", reporter: Reporter
) -> Plan:
    """The plan with the base model as the folder's run began with it, if the command is that run's.

    Otherwise an unmarked file is probed first, which reads its denoiser. So this comes after every cheap check.
    """
    stored = run.identity().get("model") if world.is_main and run.checkpoint_steps() else None
    begun = matching(source, world.gather(stored)[0])
    if all(world.gather(begun is not None)) and begun:
        plan = plan_for(begun)
        same = world.is_main and bool(plan.settings.from_checkpoint or not plan.changes())
        if world.any(same)[0]:
            return plan
    probed = with_prediction(source)
    for note in probed.notes[len(source.notes) :]:
        reporter.say(note)
    return plan_for(_as_the_main_process_has_it(probed, world))


def _as_the_main_process_has_it(source: Source, world: "World") -> Source:
    """The caches of several machines may hold the model in different precisions."""
    if world.size == 1:
        return source
    identity = world.gather(source.identity())[0]
    if source.identity() == identity:
        return source
    return matching(source, identity) or source
