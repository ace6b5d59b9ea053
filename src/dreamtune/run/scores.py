"""scores.json: what `evaluate` found, and whether its recommendation still stands."""

from collections.abc import Mapping
from typing import Any

from dreamtune.files.records import read_versioned, record_text
from dreamtune.run.folder import SCORES_FILE, RunFolder
from dreamtune.run.ledger import Ledger, read_ledger
from dreamtune.run.state import Status

FORMAT = 1


def read_scores(run: RunFolder) -> dict[str, Any] | None:
    """What scores.json holds, or None if the run has not been scored."""
    return read_versioned(run.path / SCORES_FILE, FORMAT) or None


def write_scores(ledger: Ledger, scores: Mapping[str, Any]) -> None:
    """Writes scores.json, adding `kept`: the step of the run's result, if that was chosen as the best."""
    result = read_ledger(ledger.run).result
    kept = result.step if result and result.why == "best" else None
    ledger.write_text(ledger.run.path / SCORES_FILE, record_text({"format": FORMAT, **scores, "kept": kept}))


def note_kept(ledger: Ledger) -> None:
    """Brings the scores, if there are any, into line with a new result."""
    if scores := read_scores(ledger.run):
        write_scores(ledger, scores)


def recommended_step(scores: Mapping[str, Any] | None, status: Status) -> int | None:
    """The step that scoring recommended, or None if the run has not been scored or has trained on since."""
    if not scores or _scored_at(scores) != status.step:
        return None
    return int(scores["recommended"])


def recommendation_fact(scores: Mapping[str, Any] | None, status: Status) -> dict[str, str]:
    """The recommended step as a labelled line beside `Status.facts`. Empty if there is none."""
    step = recommended_step(scores, status)
    return {"Best": f"step {step:,}"} if step else {}


def recommendation(scores: Mapping[str, Any], status: Status) -> str:
    """The recommendation with its reasons, or why there is none."""
    if step := recommended_step(scores, status):
        return f"Step {step:,} is recommended. {scores['rule']}"
    return (
        f"These scores go up to step {_scored_at(scores):,}, and the run has reached step {status.step:,}. "
        "Score it again for a recommendation."
    )


def _scored_at(scores: Mapping[str, Any]) -> int:
    """The step that the run had reached when it was scored."""
    return int(scores.get("reached") or max(checkpoint["step"] for checkpoint in scores["checkpoints"]))
