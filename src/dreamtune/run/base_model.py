"""Settles which files of the base model a run trains on, and towards which prediction type."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from dreamtune.events import Reporter
from dreamtune.families.matching import matching
from dreamtune.families.prediction import with_prediction
from dreamtune.families.source import Source
from dreamtune.run.folder import RunFolder
from dreamtune.run.plan import Plan

if TYPE_CHECKING:
    from dreamtune.runtime.team import Team


def plan_with_base(
    run: RunFolder, source: Source, plan_for: Callable[[Source], Plan], team: "Team", reporter: Reporter
) -> Plan:
    """The plan with the base model as the folder's run began with it, if the command is that run's.

    Otherwise an unmarked file is probed first, which reads its UNet. So this comes after every cheap check.
    """
    stored = run.identity().get("model") if team.leads and run.checkpoint_steps() else None
    begun = matching(source, team.gather(stored)[0])
    if all(team.gather(begun is not None)) and begun:
        plan = plan_for(begun)
        same = team.leads and bool(plan.settings.from_checkpoint or not plan.changes())
        if team.any(same)[0]:
            return plan
    probed = with_prediction(source)
    for note in probed.notes[len(source.notes) :]:
        reporter.say(note)
    return plan_for(_as_the_leader_has_it(probed, team))


def _as_the_leader_has_it(source: Source, team: "Team") -> Source:
    """The caches of several machines may hold the model in different precisions."""
    if team.size == 1:
        return source
    identity = team.gather(source.identity())[0]
    if source.identity() == identity:
        return source
    return matching(source, identity) or source
