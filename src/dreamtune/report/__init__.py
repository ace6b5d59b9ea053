"""report.html: one file that shows a run to anyone with a browser. It is made from the run's folder alone."""

from datetime import timedelta
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dreamtune.errors import first_line
from dreamtune.evaluation.rule import LOSS
from dreamtune.evaluation.table import absences, step_name, table
from dreamtune.events import Reporter
from dreamtune.files import replacing
from dreamtune.report.charts import chart
from dreamtune.report.pictures import embedded, evaluation_grid, preview_grid
from dreamtune.report.usage import usage
from dreamtune.run.folder import METRICS_FILE, REPORT_FILE, SHEET_FILE, RunFolder
from dreamtune.run.history import History
from dreamtune.settings import Resolved

CURVES = {"loss": "Training loss", LOSS: "Validation loss", "lr": "Learning rate"}
MOST_POINTS = 100  # means of several steps, as one step's loss is mostly the luck of its timestep


def write_report(run: RunFolder, reporter: Reporter) -> bool:
    """Returns whether it could. A report is never worth the failure of a command."""
    try:
        page = render(run)
        with replacing(run.path / REPORT_FILE) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
    except Exception as error:
        reporter.say(f"{REPORT_FILE} was not written: {first_line(error)}")
        return False
    return True


def render(run: RunFolder) -> str:
    settings, scores, sheet = run.settings(), run.scores(), run.path / SHEET_FILE
    (history := History(run.path / METRICS_FILE)).refresh()
    reached = history.last["step"] if history.last else 0
    curves = {title: history.curve(key, MOST_POINTS) for key, title in CURVES.items()}
    best = scores["recommended"] if scores else None
    templates = Environment(
        loader=PackageLoader(__name__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return templates.get_template("page.html").render(
        name=settings.name,
        facts=_facts(run, settings, history, reached, scores or {}),
        charts={title: chart(points, reached, best) for title, points in curves.items() if points},
        best=best,
        scores=scores and {"table": table(scores), "absences": absences(scores), "rule": scores["rule"]},
        unscored=scores and {*run.checkpoint_steps()} - {row["step"] for row in scores["checkpoints"]},
        evaluation=scores and evaluation_grid(run, scores),
        previews=preview_grid(run),
        sheet=sheet.exists() and embedded(sheet.read_bytes()),
        usage=run.finished() and usage(run, settings),
        settings=_settings(settings),
        step_name=step_name,
    )


def _facts(
    run: RunFolder, settings: Resolved, history: History, reached: int, scores: dict[str, Any]
) -> dict[str, str]:
    facts = {
        "Base model": settings.model.replace("\\", "/").rpartition("/")[2],
        "Method": settings.method + f", rank {settings.rank}" * bool(settings.rank),
        "Steps": f"{reached:,}" + f" of {settings.steps:,}" * (reached != settings.steps),
    }
    for _, seconds in history.curve("seconds", most=1):
        facts["Training time"] = str(timedelta(seconds=round(seconds * reached)))
    steps = {"Recommended": scores.get("recommended"), "Result": scores.get("kept") or (run.finished() and reached)}
    return facts | {label: f"step {step:,}" for label, step in steps.items() if step}


def _settings(settings: Resolved) -> dict[bool, dict[str, Any]]:
    """The values, by whether they are at their defaults."""
    values = settings.to_mapping()
    found: dict[bool, dict[str, Any]] = {False: {}, True: {}}
    for declared, _ in settings.declarations():
        if values.get(declared.name) not in (None, "", []):
            found[getattr(settings, declared.name) == declared.default][declared.name] = values[declared.name]
    return found
