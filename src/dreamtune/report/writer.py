"""report.html: one file that shows a run to anyone with a browser. It is made from the run's folder alone."""

from datetime import timedelta
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dreamtune.errors import first_line
from dreamtune.evaluation.rule import VALIDATION_LOSS
from dreamtune.evaluation.table import absences, step_name, table
from dreamtune.progress.reporter import Reporter
from dreamtune.report.charts import chart
from dreamtune.report.grids import embedded, evaluation_grid, preview_grid
from dreamtune.report.usage import usage
from dreamtune.run.branching import branches
from dreamtune.run.folder import METRICS_FILE, REPORT_FILE, SHEET_FILE, RunFolder
from dreamtune.run.history import History
from dreamtune.run.ledger import Ledger, read_ledger
from dreamtune.run.scores import read_scores, recommendation, recommended_step
from dreamtune.run.state import Status, read_status
from dreamtune.settings import Resolved

CURVES = {"loss": "Training loss", VALIDATION_LOSS: "Validation loss", "lr": "Learning rate"}
MOST_POINTS = 100  # means of several steps, as one step's loss is mostly the luck of its timestep


def write_report(run: RunFolder, reporter: Reporter) -> bool:
    """Returns whether it could. A report is never worth the failure of a command."""
    try:
        Ledger(run, reporter).write_text(run.path / REPORT_FILE, render(run))
    except Exception as error:
        reporter.say(f"{REPORT_FILE} was not written: {first_line(error)}")
        return False
    return True


def refresh_report(run: RunFolder, reporter: Reporter) -> None:
    """Rewrites the report of a run that has moved or goes on, if it has one. A kill would leave no chance later."""
    if run.record() and read_ledger(run).holds(run.path / REPORT_FILE, None):
        write_report(run, reporter)


def render(run: RunFolder) -> str:
    settings = run.settings()
    status = read_status(run)
    scores = read_scores(run)
    sheet = run.path / SHEET_FILE
    history = History(run.path / METRICS_FILE)
    history.refresh()
    reached = history.last["step"] if history.last else 0
    curves = {title: history.curve(key, MOST_POINTS) for key, title in CURVES.items()}
    best = recommended_step(scores, status)
    templates = Environment(
        loader=PackageLoader("dreamtune.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return templates.get_template("page.html").render(
        status=status,
        facts=_facts(settings, status, history, best),
        branches=branches(run),
        charts={title: chart(points, reached, best) for title, points in curves.items() if points},
        best=best,
        scores=scores
        and {"table": table(scores), "absences": absences(scores), "advice": recommendation(scores, status)},
        unscored=scores and {*run.checkpoint_steps()} - {row["step"] for row in scores["checkpoints"]},
        evaluation=scores and evaluation_grid(run, scores),
        previews=preview_grid(run),
        sheet=read_ledger(run).holds(sheet, None) and embedded(sheet.read_bytes()),
        usage=status.result and usage(run, settings, status.result),
        settings=_settings(settings),
        step_name=step_name,
    )


def _facts(settings: Resolved, status: Status, history: History, best: int | None) -> dict[str, str]:
    facts = {
        "Base model": settings.model.replace("\\", "/").rpartition("/")[2],
        "Method": f"{settings.method}, rank {settings.rank}" if settings.rank else settings.method,
        **status.facts(),
    }
    for _, seconds in history.curve("seconds", most=1):
        facts["Training time"] = str(timedelta(seconds=round(seconds * status.step)))
    if best:
        facts["Recommended"] = f"step {best:,}"
    return facts


def _settings(settings: Resolved) -> dict[bool, dict[str, Any]]:
    """The values, by whether they are at their defaults."""
    values = settings.to_mapping()
    found: dict[bool, dict[str, Any]] = {False: {}, True: {}}
    for declared, _ in settings.declarations():
        if values.get(declared.name) not in (None, "", []):
            found[getattr(settings, declared.name) == declared.default][declared.name] = values[declared.name]
    return found
