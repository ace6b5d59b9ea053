"""`dreamtune train`."""

from pathlib import Path
from typing import Any

from dreamtune.api.conclusion import concluding
from dreamtune.api.destination import check_disk_space
from dreamtune.api.plan import make_plan
from dreamtune.console import reporting
from dreamtune.events import Reporter
from dreamtune.layout import Layout
from dreamtune.runs import RunFolder
from dreamtune.settings import Settings
from dreamtune.settings.file import gather_settings
from dreamtune.stopping import Watch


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
        from dreamtune.api.execution import carry_out

        with concluding(plan, watch):
            results = carry_out(plan, watch)
    watch.say(f"Done: {', '.join(map(str, results))}")
    if upload:
        watch.say(f"Uploaded to {upload.send(results)} on the Hub.")
    return plan.layout.root
