"""Writes report.html from the run's folder alone."""

from datetime import timedelta
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from dreamtune.errors import first_line
from dreamtune.evaluation.table import LEGEND, absences, step_name, table
from dreamtune.progress.reporter import Reporter
from dreamtune.report.charts import CURVES, MAX_POINTS, Chart, chart
from dreamtune.report.grids import data_url, evaluation_grid, preview_grid
from dreamtune.report.usage import usage
from dreamtune.run.branching import branches
from dreamtune.run.folder import METRICS_FILE, REPORT_FILE, SHEET_FILE, RunFolder
from dreamtune.run.history import History
from dreamtune.run.ledger import Ledger, read_ledger
from dreamtune.run.scores import read_scores, recommendation, recommendation_fact, recommended_step
from dreamtune.run.state import Status, read_status
from dreamtune.settings import Resolved


def write_report(run: RunFolder, reporter: Reporter) -> bool:
    """Writes report.html, and returns whether it could. A report is never worth the failure of a command."""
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
    """The report's HTML."""
    settings = run.settings()
    status = read_status(run)
    scores = read_scores(run)
    best_step = recommended_step(scores, status)
    history = History(run.path / METRICS_FILE)
    history.refresh()
    changed_settings, default_settings = _split_settings(settings)
    return _template().render(
        status=status,
        facts=_facts(settings, status, history) | recommendation_fact(scores, status),
        branches=branches(run),
        charts=_charts(history, best_step),
        best=best_step,
        scores=_scores_section(run, scores, status) if scores else None,
        previews=preview_grid(run),
        sheet=_dataset_sheet(run),
        usage=usage(run, settings, status.result) if status.result else None,
        changed_settings=changed_settings,
        default_settings=default_settings,
        step_name=step_name,
    )


@cache
def _template() -> Template:
    """The page's template. Compiling it takes longer than filling it in, so that is done once."""
    loader = PackageLoader("dreamtune.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template("page.html")


def _facts(settings: Resolved, status: Status, history: History) -> dict[str, str]:
    facts = {
        "Base model": settings.model.replace("\\", "/").rpartition("/")[2],
        "Method": f"{settings.method}, rank {settings.rank}" if settings.rank else settings.method,
        **status.facts(),
    }
    if points := history.curve("seconds", most=1):
        _, mean_seconds = points[0]
        facts["Training time"] = str(timedelta(seconds=round(mean_seconds * status.step)))
    return facts


def _charts(history: History, best_step: int | None) -> dict[str, Chart]:
    """A chart of each curve that the run has logged, by its title."""
    last_step = history.last["step"] if history.last else 0
    charts = {}
    for key, title in CURVES.items():
        if points := history.curve(key, MAX_POINTS):
            charts[title] = chart(points, last_step, best_step)
    return charts


def _scores_section(run: RunFolder, scores: dict[str, Any], status: Status) -> dict[str, Any]:
    scored_steps = {checkpoint["step"] for checkpoint in scores["checkpoints"]}
    return {
        "advice": recommendation(scores, status),
        "unscored": set(run.checkpoint_steps()) - scored_steps,
        "table": table(scores),
        "notes": [LEGEND, *absences(scores)],
        "grid": evaluation_grid(run, scores),
    }


def _dataset_sheet(run: RunFolder) -> str | None:
    """The contact sheet as a data URL, if it is still as the run wrote it."""
    file = run.path / SHEET_FILE
    return data_url(file.read_bytes()) if read_ledger(run).holds(file, None) else None


def _split_settings(settings: Resolved) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that differ from their defaults, and those that do not. Empty ones are left out."""
    values = settings.to_mapping()
    changed = {}
    defaults = {}
    for declared, _ in settings.declarations():
        value = values.get(declared.name)
        if value in (None, "", []):
            continue
        if getattr(settings, declared.name) == declared.default:
            defaults[declared.name] = value
        else:
            changed[declared.name] = value
    return changed, defaults
