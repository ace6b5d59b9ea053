"""`dreamtune train`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dreamtune.api.destination import check_disk_space
from dreamtune.api.plan import Plan, make_plan
from dreamtune.console import reporting
from dreamtune.data.examples import Example
from dreamtune.data.schedule import Schedule, Subject
from dreamtune.events import Reporter
from dreamtune.files import digest, file_digest
from dreamtune.layout import Layout
from dreamtune.runs import RunFolder
from dreamtune.settings import Settings
from dreamtune.settings.file import gather_settings
from dreamtune.stopping import Watch

MEMORY_ADVICE = "Try --gradient-checkpointing, a smaller --batch-size or --resolution, or --optimizer adamw8bit."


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
        return run_training(gather_settings(config, options | ({} if data is None else {"data": data})), None, reporter)


def run_training(given: Settings, layout: Layout | None, reporter: Reporter) -> Path:
    plan = make_plan(given, layout, reporter)
    reporter.plan(plan.rows())
    settings, upload = plan.settings, None
    watch = Watch([settings.output, plan.layout.root], reporter)
    with RunFolder(settings.output).locked(), watch.listening():
        if settings.push_to_hub:
            from dreamtune.api.upload import Upload

            upload = Upload(plan, settings.push_to_hub, plan.layout.hub_token)
        plan.source.download()
        check_disk_space(settings, plan.source, plan.layout)
        results = _carry_out(plan, watch)
    watch.say(f"Done: {', '.join(map(str, results))}")
    if upload:
        watch.say(f"Uploaded to {upload.send(results)} on the Hub.")
    return plan.layout.root


def _carry_out(plan: Plan, reporter: Watch) -> list[Path]:
    from dreamtune.adapters.methods import open_for_training
    from dreamtune.data.cache import Cache
    from dreamtune.runtime.device import memory_advice, tf32_products
    from dreamtune.training.checkpoints import newest_good
    from dreamtune.training.trackers import tracking
    from dreamtune.training.trainer import Trainer

    settings, run = plan.settings, RunFolder(plan.settings.output)
    with memory_advice(MEMORY_ADVICE), tf32_products(settings.tf32), Cache(settings.cache_gb * 1e9) as cache:
        classes = _class_images(plan, reporter)
        # An automatic precision follows the device, and a run may move to another device.
        run.claim(settings, _identity(plan, classes), reporter, may_differ=["precision"] * plan.auto_precision)
        if start := newest_good(run, reporter):
            reporter.say(f"Continuing from step {start:,}." if start < settings.steps else "This run has finished.")
        subjects = [
            Subject(group.dataset.examples, class_images, group.framing)
            for group, class_images in zip(plan.groups, classes, strict=True)
        ]
        schedule = Schedule(subjects, total_batch=settings.total_batch, seed=settings.seed)
        model = open_for_training(plan.source, plan.runtime, settings)
        with tracking(settings, plan.layout) as trackers:
            return Trainer(model, schedule, cache, settings, plan.layout, trackers, reporter, start).train()


def _class_images(plan: Plan, reporter: Reporter) -> list[list[Example]]:
    from dreamtune.families.registry import open_model
    from dreamtune.training.prior import class_examples

    base = open_model(plan.source, plan.runtime)
    classes = [class_examples(base, group.concept, reporter) for group in plan.groups]
    base.release(*plan.source.networks)
    return classes


def _identity(plan: Plan, classes: Sequence[Sequence[Example]]) -> dict[str, Any]:
    """A run that differs in any of this is another run."""
    settings, groups = plan.settings, plan.groups
    # Class images in the cache follow from the model and the prompt, and may be made again with other rounding.
    own = [
        [image.digest for image in images]
        for group, images in zip(groups, classes, strict=True)
        if group.concept.class_dir
    ]
    optional = {
        "concepts": [group.concept.shaping() for group in groups] if settings.concepts else None,
        "class_dir": own and digest(own),
        "start_from": [file_digest(path) for path in settings.start_from],
    }
    return {
        "data": digest([group.dataset.digest() for group in groups]),
        "model": plan.source.identity(),
        "total_batch": settings.total_batch,
        **settings.shaping(),
        **{name: value for name, value in optional.items() if value},
    }
