"""What follows the last step: `--keep best` and the report. Neither may cost the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from dreamtune.data.sheets import contact_sheet
from dreamtune.errors import first_line
from dreamtune.progress.stopping import Stopped, Watch
from dreamtune.report.writer import write_report
from dreamtune.run.folder import SHEET_FILE
from dreamtune.run.image_list import data_digest
from dreamtune.run.ledger import Ledger, read_ledger
from dreamtune.run.plan import Plan
from dreamtune.run.scores import note_kept
from dreamtune.run.state import note_activity
from dreamtune.settings import MemorySettings
from dreamtune.settings.evaluate import EvaluateSettings

MOST_ON_SHEET = 48


@contextmanager
def reported(plan: Plan, watch: Watch) -> Iterator[None]:
    """However training ends, the report tells of it."""
    try:
        yield
    finally:
        if plan.run.record():
            with _only_warning("The report will not show the dataset", watch):
                _write_sheet(plan, watch)
            write_report(plan.run, watch)


def choose_result(plan: Plan, watch: Watch) -> None:
    with _only_warning("The checkpoints were not compared, so the result is the last step's", watch):
        note_kept(Ledger(plan.run, watch))
        written = read_ledger(plan.run)
        if written.result and written.result.why == "best":  # an earlier choice stands, as it may have been by eye
            if written.lacks_result():
                from dreamtune.run.keeping import keep

                keep(Ledger(plan.run, watch), written.result.step, "best")
        elif plan.settings.keep == "best":
            _keep_best(plan, watch)


def _keep_best(plan: Plan, watch: Watch) -> None:
    from dreamtune.api.evaluate import evaluate_locked

    runtime = plan.runtime
    hardware = plan.settings.part(MemorySettings, device=str(runtime.device))
    settings = EvaluateSettings(run=str(plan.run.path), keep="best", **vars(hardware))
    runtime.reclaim()
    note_activity(plan.run, "scoring")
    watch.deferring = False  # all is saved, so a request to stop need not wait
    try:
        evaluate_locked(plan.run, settings, watch)
    except Stopped:
        raise Stopped("Stopped while comparing checkpoints. Training is done, and the same command goes on.") from None
    finally:
        watch.deferring = True


def _write_sheet(plan: Plan, watch: Watch) -> None:
    """Kept in the folder, so that a later report need not read the data."""
    path = plan.run.path / SHEET_FILE
    data = data_digest(plan.datasets)
    # Until the claim, the folder may still be another run's.
    if plan.run.identity().get("data") == data and not read_ledger(plan.run).holds(path, None, data):
        views = [view for framed in plan.framed_datasets for view in framed.typical_views()]
        sheet = contact_sheet(views, MOST_ON_SHEET)
        Ledger(plan.run, watch).write(path, lambda draft: sheet.save(draft, quality=80), form=data)


@contextmanager
def _only_warning(consequence: str, watch: Watch) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        watch.say(f"{consequence}: {first_line(error)}")
