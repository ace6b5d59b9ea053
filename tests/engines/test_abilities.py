"""What an engine declares reaches the presets and the planner. None of this needs the engine installed."""

from typing import get_args

import pytest

from benchmarks import counts
from dreamtune import DreamtuneError, Settings
from dreamtune.engines.limits import refuse_lacking
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.settings.engines import ENGINES, EngineName


def test_the_table_has_every_engine_and_limits_only_real_settings():
    assert set(ENGINES) == set(get_args(EngineName))
    defaults = vars(Settings(data="-"))
    for engine in ENGINES.values():
        assert all(engine.allows(name, defaults[name]) for name in engine.limits)


def test_only_an_engine_that_lacks_an_option_refuses_it():
    refuse_lacking(Settings(data="-", ema=True))
    with pytest.raises(DreamtuneError, match=r"--engine mindspore lacks these options.*\s+--ema$"):
        refuse_lacking(Settings(data="-", ema=True, engine="mindspore"))


@pytest.mark.parametrize(("engine", "expected"), [("torch", True), ("mindspore", False)])
def test_the_planner_offers_only_what_the_engine_can_do(engine, expected):
    planner = counts.planned("sd15", {"method": "full", "accumulate": 4, "engine": engine}, 80)[2]
    plans = list(planner._candidates.plans(MemoryPlan(), planner._estimate.recomputable_blocks, None))
    assert any(plan.recomputed for plan in plans) == expected
    assert any(plan.eight_bit for plan in plans) == expected
    assert any(plan.micro_batch > 1 for plan in plans) == expected
