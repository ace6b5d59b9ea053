"""`dreamtune evaluate`."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dreamtune.api.check import read_group, typical_views
from dreamtune.api.gallery import Gallery
from dreamtune.api.keeping import check_replaceable, keep
from dreamtune.console import reporting
from dreamtune.data.views import View
from dreamtune.errors import DreamtuneError
from dreamtune.evaluation.prompts import Subject, Trial, trials_for
from dreamtune.evaluation.rule import LOSS, recommend
from dreamtune.evaluation.scores import Judge
from dreamtune.evaluation.table import absences, table
from dreamtune.events import Reporter
from dreamtune.files import user_path
from dreamtune.report import write_report
from dreamtune.run.folder import METRICS_FILE, REPORT_FILE, RunFolder
from dreamtune.run.history import History
from dreamtune.run.selection import select
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import budget_bytes, capped, memory_advice
from dreamtune.settings import Concept, Resolved
from dreamtune.settings.commands import Selection
from dreamtune.settings.evaluate import EvaluateSettings

MOST_REFERENCES = 100  # training images of each concept

Drawn = dict[Trial, list[Path]]


def evaluate(run: str | Path = "", *, reporter: Reporter | None = None, **options: Any) -> dict[str, Any]:
    """Scores a run's checkpoints, and returns what scores.json holds. `options` are `EvaluateSettings`' fields."""
    with reporting(reporter) as reporter:
        settings = EvaluateSettings.from_mapping(options | {"run": run})
        if not (folder := RunFolder.within(user_path(settings.run))):
            raise DreamtuneError(f"{settings.run} is not a run folder. Give the output folder of dreamtune train.")
        with folder.locked("Wait for it to end, or stop it."):
            scores = evaluate_locked(folder, settings, reporter)
            if write_report(folder, reporter):
                reporter.say(f"See the pictures in {folder.path / REPORT_FILE}")
        return scores


def evaluate_locked(run: RunFolder, settings: EvaluateSettings, reporter: Reporter) -> dict[str, Any]:
    steps, kept = sorted({*settings.checkpoint} or run.checkpoint_steps()), (run.scores() or {}).get("kept")
    if not steps or steps[0] < 1:
        raise DreamtuneError(f"{run.path} has no checkpoint {f'of step {steps[0]}' if steps else 'yet'}.")
    base, *_ = [select(Selection(source=str(run.path), checkpoint=step)).source for step in steps]
    if settings.keep:
        check_replaceable(run)
    trials, gallery = _trials(run.settings(), settings, reporter), Gallery(run, base, settings, reporter)
    for note in base.notes:
        reporter.say(note)
    drawn = dict(_draw(gallery, steps, trials))
    runtime = Runtime.choose(settings)
    with (
        memory_advice("Try --device cpu, which will use the pictures that are drawn."),
        capped(runtime, budget_bytes(runtime, settings.memory_gb)),
    ):
        judge = Judge(settings, runtime.device, gallery.reconstructions)
        before, *rows = reporter.track("Scoring", _rows(run, judge, drawn), len(drawn))
    step, rule = recommend(before, rows)
    scores = {
        "recommended": step,
        "rule": rule,
        "kept": kept,
        "missing": judge.missing,
        "models": {"dino": settings.dino_model, "clip": settings.clip_model},
        "prompts": [trial.prompt for trial in trials],
        "base": before,
        "checkpoints": rows,
    }
    run.write_scores(scores)
    _tell(scores, reporter)
    if settings.keep:
        keep(run, step)
        run.write_scores(scores | {"kept": step})
        reporter.say(f"The run's result is now that of step {step:,}.")
    return run.scores() or {}


def _trials(trained: Resolved, settings: EvaluateSettings, reporter: Reporter) -> list[Trial]:
    subjects = [
        Subject(
            _references(concept, trained.seed, reporter),
            [word.strip() for word in (trained.token, concept.trigger) if word],
            concept.prompt,
        )
        for concept in trained.each_concept()
    ]
    return trials_for(subjects, settings.prompt, settings.identifier)


def _references(concept: Concept, seed: int, reporter: Reporter) -> tuple[View, ...]:
    some = replace(concept, max_images=min(concept.max_images or MOST_REFERENCES, MOST_REFERENCES))
    try:
        if views := typical_views(read_group(some, seed, reporter)):
            return tuple(views)
        raise DreamtuneError(f"No image in {concept.data} can be read.")
    except DreamtuneError as error:
        advice = "Scoring needs the training images. If they have moved, mend the path in the run's settings.toml."
        raise DreamtuneError(f"{error}\n{advice}") from error


def _draw(gallery: Gallery, steps: Sequence[int], trials: Sequence[Trial]) -> Iterator[tuple[int, Drawn]]:
    """A checkpoint that is damaged, or has broken down, does not cost the others their scores."""
    failed = 0
    for step in (0, *steps):
        try:
            yield step, dict(zip(trials, gallery.pictures(step, [trial.prompt for trial in trials]), strict=True))
        except DreamtuneError as error:
            failed += 1
            if not step or failed == len(steps):
                raise
            gallery.reporter.say(f"Passing over step {step:,}. {error}")


def _rows(run: RunFolder, judge: Judge, drawn: dict[int, Drawn]) -> Iterator[dict[str, Any]]:
    (history := History(run.path / METRICS_FILE)).refresh()
    losses = dict(history.curve(LOSS, most=sys.maxsize))
    for step, pictures in drawn.items():
        names = [[file.relative_to(run.path).as_posix() for file in files] for files in pictures.values()]
        yield {"step": step, **judge.score(pictures), LOSS: losses.get(step), "pictures": names}


def _tell(scores: dict[str, Any], reporter: Reporter) -> None:
    headings, rows = table(scores)
    for cells in (headings, *rows.values()):
        reporter.say("  ".join(cell.rjust(max(7, len(title))) for cell, title in zip(cells, headings, strict=True)))
    for sentence in absences(scores):
        reporter.say(sentence)
    reporter.say(f"Recommended: step {scores['recommended']:,}. {scores['rule']}")
