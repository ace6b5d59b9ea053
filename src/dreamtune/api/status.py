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
from dreamtune.run.scores import read_scores, recommendation_fact, recommended_step
from dreamtune.run.state import KILLED, Status, holding, read_status


def status(run: str | Path, *, reporter: Reporter | None = None) -> dict[str, Any]:
    """Says how a run stands, and returns the same as plain values."""
    with reporting(reporter, computes=False) as reporter:
        folder = named_run(user_path(run))
        run_status = read_status(folder)
        if run_status.reason == KILLED and folder.record():  # it had no chance to say so in its report
            with suppress(DreamtuneError), holding(folder):
                write_report(folder, reporter)
        reporter.plan(_labelled_lines(folder, run_status))
        return _plain_values(folder, run_status)


def _plain_values(run: RunFolder, run_status: Status) -> dict[str, Any]:
    result = None
    if run_status.result:
        result = {
            "step": run_status.result.step,
            "why": run_status.result.why,
            "files": _file_digests(run, run_status.result.paths),
        }
    return vars(run_status) | {
        "result": result,
        "recommended": recommended_step(read_scores(run), run_status),
        "checkpoints": run.checkpoint_steps(),
        "folder": str(run.path),
    }


def _file_digests(run: RunFolder, result_paths: list[Path]) -> dict[str, str]:
    """The SHA-256 of each file of the result that is still as the run wrote it, by its path."""
    written = read_ledger(run)
    digests = {}
    for path in written.intact_result():
        if path in result_paths:
            for name, file in written.entries[path].files.items():
                digests[str(path / name)] = file.sha256
    return digests


def _labelled_lines(run: RunFolder, run_status: Status) -> dict[str, str]:
    lines = {"Name": run_status.name, **run_status.facts(), "Reason": run_status.reason}
    if run_status.result:
        intact = read_ledger(run).intact_result()
        names = [str(path) if path in intact else f"{path} (gone or replaced)" for path in run_status.result.paths]
        lines["Files"] = ", ".join(names)
    lines |= recommendation_fact(read_scores(run), run_status)
    lines["Went on"] = "; ".join(branch.describe() for branch in branches(run))
    lines["Saved"] = ", ".join(map(str, run.checkpoint_steps()))
    lines["Run folder"] = str(run.path)
    return {label: text for label, text in lines.items() if text}
