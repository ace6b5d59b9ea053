"""The report of a run that is training. Nothing here may cost the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from dreamtune.data.sheets import contact_sheet
from dreamtune.progress.reporter import only_warning
from dreamtune.progress.stopping import Watch
from dreamtune.report.writer import write_report
from dreamtune.run.folder import SHEET_FILE
from dreamtune.run.image_list import data_digest
from dreamtune.run.ledger import Ledger, read_ledger
from dreamtune.run.plan import Plan

MAX_ON_SHEET = 48


@contextmanager
def reported(plan: Plan, watch: Watch) -> Iterator[None]:
    """Writes the report on leaving, however training has ended."""
    try:
        yield
    finally:
        if plan.run.record():
            with only_warning("The report will not show the dataset", watch):
                _write_sheet(plan, watch)
            write_report(plan.run, watch)


def _write_sheet(plan: Plan, watch: Watch) -> None:
    """Writes the contact sheet into the run folder, so that a later report need not read the data."""
    path = plan.run.path / SHEET_FILE
    data = data_digest(plan.datasets)
    # Until the claim, the folder may still be another run's.
    if plan.run.identity().get("data") == data and not read_ledger(plan.run).holds(path, None, data):
        views = [view for framed in plan.framed_datasets for view in framed.typical_views()]
        sheet = contact_sheet(views, MAX_ON_SHEET)
        Ledger(plan.run, watch).write(path, lambda draft: sheet.save(draft, quality=80), form=data)
