"""Refuses the options that a run's engine lacks."""

from dreamtune.errors import DreamtuneError
from dreamtune.progress.wording import listed
from dreamtune.settings import Settings
from dreamtune.settings.engines import ENGINES
from dreamtune.settings.options import flag


def refuse_lacking(settings: Settings) -> None:
    """Raises one error that names every such option, those of each concept too."""
    engine = ENGINES[settings.engine]
    lacking = set()
    for table in (vars(settings), *settings.concepts):
        for name, value in table.items():
            if not engine.allows(name, value):
                lacking.add(flag(name) if value is True else f"{flag(name)} {value}")
    if lacking:
        advice = "Leave them out, or use --engine torch"
        raise DreamtuneError(f"--engine {settings.engine} lacks these options. {advice}:{listed(sorted(lacking))}")
