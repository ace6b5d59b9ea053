"""From scores to a recommended checkpoint. docs/evaluating.md gives the reasons."""

from collections.abc import Mapping, Sequence
from typing import Any

StepScores = Mapping[str, Any]

TITLES = {
    "likeness": "Likeness",
    "dino": "DINO",
    "clip_i": "CLIP-I",
    "clip_t": "CLIP-T",
    "diversity": "Diversity",
    "nearness": "Nearness",
}
VALIDATION_LOSS = "validation_loss"
NOISE = 0.02  # a smaller difference in likeness may be the luck of the seeds
LEARNT = 0.75  # of the way from the base model's likeness to the best
COPYING = 0.95  # nearness
# Shares of an earlier model's scores, past which a later one is overtrained.
LEAST_KEPT = {"clip_t": 0.95, "diversity": 0.8}
MOST_LOSS = 1.02


def recommend(base: StepScores, rows: Sequence[StepScores]) -> tuple[int, str]:
    """The step, and the reasoning in words. `rows` are in the order of their steps, and may lack any score."""
    key = next((key for key in ("likeness", "clip_i") if base.get(key) is not None), None)
    if not key:
        step, words = _by_loss(rows)
        return step, f"No image could be scored, so this is {words}."
    name, best = "likeness" if key == "likeness" else TITLES[key], max(row[key] for row in rows)
    if best - base[key] <= NOISE:
        near = [row for row in rows if row[key] >= best - NOISE]
        opening = f"No checkpoint's {name} is clearly above the base model's. Of those within {NOISE} of the best"
        if sound := [row for row in near if not _overtrained(row, base)]:
            step, words = _by_loss(sound)
            return step, f"{opening} that show no overtraining, this is {words}. More training may help."
        return near[0]["step"], f"{opening}, all show overtraining, and this is the earliest."
    first, *later = rows[[row[key] - base[key] >= LEARNT * (best - base[key]) for row in rows].index(True) :]
    sound = [first, *(row for row in later if not _overtrained(row, first))]
    enough = max(row[key] for row in sound) - NOISE
    return next(row["step"] for row in sound if row[key] >= enough), (
        f"Step {first['step']:,} is the first to make {LEARNT:.0%} of the run's gain in {name} over the base model. "
        f"Of it and the later checkpoints that show no overtraining ({len(sound) - 1} of {len(later)}), "
        f"this is the earliest within {NOISE} of their best {name}."
    )


def _overtrained(row: StepScores, earlier: StepScores) -> bool:
    known = {key for key, value in row.items() if value is not None and earlier.get(key) is not None}
    return (
        any(row[key] < share * earlier[key] for key, share in LEAST_KEPT.items() if key in known)
        or ("nearness" in known and row["nearness"] > COPYING)
        or (VALIDATION_LOSS in known and row[VALIDATION_LOSS] > MOST_LOSS * earlier[VALIDATION_LOSS])
    )


def _by_loss(rows: Sequence[StepScores]) -> tuple[int, str]:
    if measured := [row for row in rows if row.get(VALIDATION_LOSS) is not None]:
        return min(measured, key=lambda row: row[VALIDATION_LOSS])[
            "step"
        ], "the checkpoint with the lowest validation loss"
    return rows[-1]["step"], "the last checkpoint"
