"""A run goes on with the name and the defaults that it began with. Any other run in its folder gets today's."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from dreamtune.errors import DreamtuneError
from dreamtune.run.folder import RunFolder
from dreamtune.run.plan import Plan
from dreamtune.settings import Resolved, Settings
from dreamtune.settings.overrides import LEARNING_RATES
from dreamtune.settings.presets import PLAIN
from dreamtune.settings.rivals import without_rivals

if TYPE_CHECKING:
    from dreamtune.distributed.world import World

# Options that may change while a run stays the same run, but must not change by themselves.
HELD = ("preset", "steps", "batch_size", "accumulate", "hold_out", "no_previews", "training_adapter")


class Stored(NamedTuple):
    """What the main process reads of the run in the folder, for all processes."""

    defaults: dict[str, Any]
    values: dict[str, Any]  # its settings
    reached: int  # the step of its newest checkpoint


def plan_in(run: RunFolder, given: Settings, settle: Callable[[Settings], Plan], world: "World") -> Plan:
    """The plan of the run that the folder holds, if the command is that run's, and otherwise a new run's."""
    plan = settle(given)
    found = world.gather(_read(run) if world.is_main else None)[0]
    if found:
        stored = Stored(*found)
        for defaults in (stored.defaults, {}):
            candidate = _as_before(given, defaults, stored, settle)
            same = world.is_main and candidate is not None and _continues(candidate, stored)
            if world.any(same)[0] and candidate:
                return _going_on(candidate, stored, _defaults(given, candidate.settings) | stored.defaults)
        if given.from_checkpoint:
            plan = _as_before(given, _still_fitting(given, stored), stored, settle) or plan
            return _going_on(plan, stored, stored.defaults | _defaults(given, plan.settings))
    return replace(plan, defaults=_defaults(given, plan.settings))


def _read(run: RunFolder) -> Stored | None:
    """What the folder stores of its run, or None if there is nothing to go on from."""
    steps = run.checkpoint_steps()
    return Stored(run.defaults(), run.recorded_settings(), max(steps)) if steps and run.record() else None


def _continues(plan: Plan, stored: Stored) -> bool:
    """Whether the plan is the stored run's. A shorter run is another run."""
    return plan.settings.steps >= (plan.settings.from_checkpoint or stored.reached) and not plan.changes()


def _going_on(plan: Plan, stored: Stored, defaults: dict[str, Any]) -> Plan:
    """The plan, set to start at the stored run's checkpoint and to keep its name."""
    start = plan.settings.from_checkpoint or stored.reached
    settings = replace(_with_restarts(plan.settings, stored, start), name=stored.values.get("name", plan.settings.name))
    return replace(plan, settings=settings, defaults=defaults, start=start)


def _still_fitting(given: Settings, stored: Stored) -> dict[str, Any]:
    """The run's defaults, without the learning rates if they followed from something that the command changes."""
    if given.lr in (None, stored.values.get("lr")) and given.optimizer == stored.values.get("optimizer"):
        return stored.defaults
    return {name: value for name, value in stored.defaults.items() if name not in LEARNING_RATES}


def _as_before(
    given: Settings, defaults: dict[str, Any], stored: Stored, settle: Callable[[Settings], Plan]
) -> Plan | None:
    """The command's plan with these defaults in place of today's. None if they do not go with it."""
    if defaults and (given.preset or defaults.get("preset")) != stored.values.get("preset", PLAIN):
        return None
    inherited = _inherited(given, defaults)
    try:
        filled_in = replace(given, **inherited)
        plan = settle(filled_in)
        # A command without a length never makes a run shorter, which would make it another run.
        length = stored.values.get("steps", 0)
        if not (given.steps or given.epochs) and plan.settings.steps < length:
            plan = settle(replace(filled_in, steps=length))
        # What the run did without stays off, even if a preset has since taken it up.
        unset: dict[str, Any] = {name: None for name, value in inherited.items() if value is None}
        return replace(plan, settings=replace(plan.settings, **unset))
    except DreamtuneError:
        return None


def _inherited(given: Settings, defaults: dict[str, Any]) -> dict[str, Any]:
    """The stored defaults of the options that the command leaves open."""
    left_open = given.left_open()
    typed = {name: value for name, value in vars(given).items() if name not in left_open}
    inherited = {name: value for name, value in without_rivals(defaults, typed).items() if name in left_open}
    if len(tables := defaults.get("concepts", ())) == len(given.concepts):
        inherited["concepts"] = [filled | table for filled, table in zip(tables, given.concepts, strict=True)]
    return inherited


def _defaults(given: Settings, settings: Resolved) -> dict[str, Any]:
    """The values that stand where the command left an option open. The precision follows the device instead."""
    lasting = {declared.name for declared, rules in given.declarations() if not rules.free or declared.name in HELD}
    names = (given.left_open() & lasting) - {"precision"}
    if given.epochs:
        names.discard("steps")
    defaults = {name: value for name, value in settings.every_value().items() if name in names}
    if given.concepts:
        defaults["concepts"] = [
            {name: value for name, value in filled.items() if name not in table and getattr(given, name) is None}
            for filled, table in zip(settings.concepts, given.concepts, strict=True)
        ]
    return defaults


def _with_restarts(settings: Resolved, stored: Stored, start: int) -> Resolved:
    """The settings, with a restart of the cosine schedule wherever a finished run was made longer.

    A finished cosine has fallen to zero, and the tail of a longer one would teach the added steps next to nothing.
    """
    if settings.schedule != "cosine":
        return settings
    steps = {*settings.restart_at, *stored.values.get("restart_at", [])}
    if start == stored.values.get("steps") and start < settings.steps and settings.preset != PLAIN:
        steps.add(start)
    return replace(settings, restart_at=tuple(sorted(steps)))
