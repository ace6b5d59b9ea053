"""scores.json as a table, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

from dreamtune.evaluation.rule import TITLES, VALIDATION_LOSS


def table(scores: Mapping[str, Any]) -> tuple[list[str], dict[int, list[str]]]:
    """The headings, and the cells of each step. Step 0 is the base model."""
    rows = [scores["base"], *scores["checkpoints"]]
    titles = TITLES | (
        {VALIDATION_LOSS: "Validation loss"} if any(row.get(VALIDATION_LOSS) is not None for row in rows) else {}
    )
    return ["Step", *titles.values()], {
        row["step"]: [
            step_name(row["step"]),
            *("-" if row.get(key) is None else f"{row[key]:.{4 if key == VALIDATION_LOSS else 3}f}" for key in titles),
        ]
        for row in rows
    }


def step_name(step: int) -> str:
    return f"{step:,}" if step else "base"


def absences(scores: Mapping[str, Any]) -> list[str]:
    """One sentence for each reason why scores are missing."""
    missing = scores["missing"]
    return [
        f"No {', '.join(TITLES[key] for key in TITLES if missing.get(key) == reason)}: {reason}"
        for reason in dict.fromkeys(missing.values())
    ]
