"""`dreamtune train`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dreamtune.api.plan import Plan, make_plan
from dreamtune.console import reporting
from dreamtune.data.examples import Example
from dreamtune.data.schedule import Schedule
from dreamtune.events import Reporter
from dreamtune.files import digest
from dreamtune.runs import RunFolder
from dreamtune.settings_file import gather_settings


def train(
    data: str | Path | None = None,
    *,
    config: str | Path | None = None,
    reporter: Reporter | None = None,
    **options: Any,
) -> Path:
    """Fine-tunes a model, or continues the same run from its last checkpoint. Returns the run folder.

    `options` are the fields of `Settings`, and win over the TOML file `config`.
    """
    with reporting(reporter) as reporter:
        plan = make_plan(gather_settings(config, options | ({} if data is None else {"data": data})), reporter)
        reporter.plan(plan.rows())
        with RunFolder(plan.settings.output).locked():
            plan.source.download()
            plan.check_disk_space()
            result = _carry_out(plan, reporter)
        reporter.say(f"Done: {result}")
        return plan.settings.output


def _carry_out(plan: Plan, reporter: Reporter) -> Path:
    from dreamtune.adapters.methods import open_for_training
    from dreamtune.data.cache import Cache
    from dreamtune.runtime.device import memory_advice
    from dreamtune.training.checkpoints import newest_good
    from dreamtune.training.prior import class_examples
    from dreamtune.training.trainer import Trainer

    settings, run = plan.settings, RunFolder(plan.settings.output)
    advice = "Try --gradient-checkpointing, a smaller --batch-size or --resolution, or --optimizer adamw8bit."
    with memory_advice(advice), Cache(settings.cache_gb * 1e9) as cache:
        class_images = class_examples(plan.source, plan.runtime, settings, reporter)
        # An automatic precision follows the device, and a run may move to another device.
        run.claim(settings, _identity(plan, class_images), reporter, ["precision"] * plan.auto_precision)
        if start := newest_good(run, reporter):
            reporter.say(
                f"Continuing from step {start:,}." if start < settings.steps else "This run has already finished."
            )
        schedule = Schedule(
            plan.dataset.examples,
            class_images,
            plan.framing,
            total_batch=settings.total_batch,
            seed=settings.seed,
            prior_weight=settings.prior_weight,
        )
        model = open_for_training(plan.source, plan.runtime, settings)
        return Trainer(model, schedule, cache, settings, reporter, start).train()


def _identity(plan: Plan, class_images: Sequence[Example]) -> dict[str, Any]:
    source = plan.source
    identity = {"data": plan.dataset.digest(), "model": source.identity(), **plan.settings.maths()}
    # Those in the cache follow from the model and the prompt, and may be generated again with other rounding.
    if plan.settings.class_dir:
        identity["class_dir"] = digest([example.digest for example in class_images])
    return identity
