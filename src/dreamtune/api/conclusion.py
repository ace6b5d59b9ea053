"""What follows the last step: `--keep best` and the report. Neither may cost the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from dreamtune.api.check import contact_sheet, typical_views
from dreamtune.errors import first_line
from dreamtune.files import replacing
from dreamtune.report import write_report
from dreamtune.run.folder import SHEET_FILE, RunFolder
from dreamtune.run.plan import Plan
from dreamtune.settings import MemorySettings
from dreamtune.settings.evaluate import EvaluateSettings
from dreamtune.stopping import Stopped, Watch

MOST_ON_SHEET = 48


@contextmanager
def concluding(plan: Plan, watch: Watch) -> Iterator[None]:
    run, finished = RunFolder(plan.settings.output), False
    try:
        yield
        finished = True
        with _only_warning("The checkpoints were not compared, so the result is the last step's", watch):
            if (scores := run.scores()) and scores.get("kept"):  # training has just written its own result over it
                run.write_scores(scores | {"kept": None})
            if plan.settings.keep == "best":
                _keep_best(run, plan, watch)
    finally:
        # Until training begins, the folder may still be another run's.
        if finished or watch.deferring:
            with _only_warning("The report will not show the dataset", watch):
                _write_sheet(run, plan)
            write_report(run, watch)


def _keep_best(run: RunFolder, plan: Plan, watch: Watch) -> None:
    from dreamtune.api.evaluate import evaluate_locked

    runtime = plan.runtime
    hardware = plan.settings.part(MemorySettings, device=str(runtime.device))
    settings = EvaluateSettings(run=str(run.path), keep="best", **vars(hardware))
    runtime.reclaim()
    watch.deferring = False  # all is saved, so a request to stop need not wait
    try:
        evaluate_locked(run, settings, watch)
    except Stopped:
        raise Stopped("Stopped while comparing checkpoints. Training is done, and the same command goes on.") from None
    finally:
        watch.deferring = True


def _write_sheet(run: RunFolder, plan: Plan) -> None:
    """Kept in the folder, so that a later report need not read the data. A run's data never changes."""
    if not (path := run.path / SHEET_FILE).exists():
        views = [view for group in plan.groups for view in typical_views(group)]
        with replacing(path) as draft:
            contact_sheet(views, MOST_ON_SHEET).save(draft, quality=80)


@contextmanager
def _only_warning(consequence: str, watch: Watch) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        watch.say(f"{consequence}: {first_line(error)}")
