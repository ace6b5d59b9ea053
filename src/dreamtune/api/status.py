"""`dreamtune status`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from dreamtune.errors import DreamtuneError
from dreamtune.files import user_path
from dreamtune.progress.console import reporting
from dreamtune.progress.reporter import Reporter
from dreamtune.report.writer import write_report
from dreamtune.run.branching import branches
from dreamtune.run.finding import named_run
from dreamtune.run.folder import RunFolder
from dreamtune.run.ledger import read_ledger
from dreamtune.run.scores import read_scores, recommended_step
from dreamtune.run.state import KILLED, Status, holding, read_status


def status(run: str | Path, *, reporter: Reporter | None = None) -> dict[str, Any]:
    """Says how a run stands, and returns the same as plain values."""
    with reporting(reporter, computes=False) as reporter:
        folder = named_run(user_path(run))
        found = read_status(folder)
        if found.reason == KILLED and folder.record():  # it had no chance to say so in its report
            with suppress(DreamtuneError), holding(folder):
                write_report(folder, reporter)
        values = _values(folder, found)
        reporter.plan(_rows(folder, found, values))
        return values


def _values(run: RunFolder, found: Status) -> dict[str, Any]:
    written = read_ledger(run)
    result = None
    if found.result:
        intact = [path for path in written.intact_result() if path in found.result.paths]
        files = {str(path / name): x.sha256 for path in intact for name, x in written.entries[path].files.items()}
        result = {"step": found.result.step, "why": found.result.why, "files": files}
    return vars(found) | {
        "result": result,
        "recommended": recommended_step(read_scores(run), found),
        "checkpoints": run.checkpoint_steps(),
        "folder": str(run.path),
    }


def _rows(run: RunFolder, found: Status, values: dict[str, Any]) -> dict[str, str]:
    rows = {"Name": found.name, **found.facts(), "Reason": found.reason}
    if found.result:
        intact = read_ledger(run).intact_result()
        names = [str(path) if path in intact else f"{path} (gone or replaced)" for path in found.result.paths]
        rows["Files"] = ", ".join(names)
    if values["recommended"]:
        rows["Best"] = f"step {values['recommended']:,}"
    rows["Went on"] = "; ".join(branch.describe() for branch in branches(run))
    rows["Saved"] = ", ".join(map(str, values["checkpoints"]))
    rows["Run folder"] = str(run.path)
    return {label: text for label, text in rows.items() if text}
