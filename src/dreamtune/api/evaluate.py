"""`dreamtune evaluate`."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dreamtune.data.dataset import read_dataset
from dreamtune.data.framed import FramedDataset, read_framed
from dreamtune.errors import DreamtuneError
from dreamtune.evaluation.image_cache import ImageCache
from dreamtune.evaluation.judge import Judge
from dreamtune.evaluation.prompts import ScoredPrompt, TrainedConcept, scored_prompts
from dreamtune.evaluation.rule import VALIDATION_LOSS, recommend
from dreamtune.evaluation.table import absences, table
from dreamtune.files import user_path
from dreamtune.models.sources.prediction import with_prediction
from dreamtune.progress.console import reporting
from dreamtune.progress.reporter import Reporter
from dreamtune.progress.wording import listed
from dreamtune.report.writer import write_report
from dreamtune.run.finding import moved_out, named_run, unlinked
from dreamtune.run.folder import METRICS_FILE, REPORT_FILE, RunFolder
from dreamtune.run.history import History
from dreamtune.run.image_list import MOST_NAMED, data_digest, recorded_images, unknown_images
from dreamtune.run.keeping import check_replaceable, keep
from dreamtune.run.ledger import Ledger
from dreamtune.run.scores import read_scores, recommendation, write_scores
from dreamtune.run.selection import base_of
from dreamtune.run.state import holding, read_status, scoring
from dreamtune.run.weights import checkpoint_weights
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import budget_bytes, capped, memory_advice
from dreamtune.settings import Concept, ModelChoice
from dreamtune.settings.evaluate import EvaluateSettings

MOST_REFERENCES = 100  # training images of each concept

Drawn = dict[ScoredPrompt, list[Path]]


def evaluate(run: str | Path = "", *, reporter: Reporter | None = None, **options: Any) -> dict[str, Any]:
    """Scores a run's checkpoints, and returns what scores.json holds. `options` are `EvaluateSettings`' fields."""
    with reporting(reporter) as reporter:
        settings = EvaluateSettings.from_mapping(options | {"run": run})
        folder = named_run(user_path(settings.run))
        if folder.exposed:
            folder = moved_out(unlinked(folder.output), reporter)
        with holding(folder, "Wait for it to end, or stop it."):
            if settings.keep == "last":
                check_replaceable(folder)
                keep(Ledger(folder, reporter), folder.planned_steps(), "last")
            else:
                with scoring(folder):
                    evaluate_locked(folder, settings, reporter)
            if write_report(folder, reporter):
                reporter.say(f"See the images in {folder.path / REPORT_FILE}")
            return read_scores(folder) or {}


def evaluate_locked(run: RunFolder, settings: EvaluateSettings, reporter: Reporter) -> None:
    steps = sorted({*settings.checkpoint} or run.checkpoint_steps())
    if not steps:
        raise DreamtuneError(f"{run.path} has no checkpoint yet.")
    if missing := sorted(set(steps).difference(run.checkpoint_steps())):
        raise DreamtuneError(f"{run.path} has no checkpoint of step {missing[0]}. {run.describe_checkpoints()}")
    base = with_prediction(base_of(run, ModelChoice()))
    if settings.keep:
        check_replaceable(run)
    trials = _trials(run, settings, reporter)
    gallery = ImageCache(run, base, settings, reporter)
    for note in base.notes:
        reporter.say(note)
    drawn = dict(_draw(gallery, steps, trials))
    runtime = Runtime.choose(settings)
    with (
        memory_advice("Try --device cpu, which will use the images that are drawn."),
        capped(runtime, budget_bytes(runtime, settings.memory_gb)),
    ):
        judge = Judge(settings, runtime.device, gallery.reconstructions)
        before, *rows = reporter.track("Scoring", _rows(run, judge, drawn), len(drawn))
    step, rule = recommend(before, rows)
    status = read_status(run)
    scores = {
        "recommended": step,
        "rule": rule,
        "reached": status.step,
        "missing": judge.missing,
        "models": {"dino": settings.dino_model, "clip": settings.clip_model},
        "prompts": [trial.prompt for trial in trials],
        "base": before,
        "checkpoints": [row | {"weights": checkpoint_weights(run, row["step"]).digest} for row in rows],
    }
    ledger = Ledger(run, reporter)
    write_scores(ledger, scores)
    _tell(scores, reporter)
    reporter.say(recommendation(scores, status))
    if settings.keep:
        keep(ledger, step, "best")


def _trials(run: RunFolder, settings: EvaluateSettings, reporter: Reporter) -> list[ScoredPrompt]:
    trained = run.settings()
    groups = [_references(concept, trained.seed, reporter) for concept in trained.each_concept()]
    if not settings.current_images:
        _refuse_other_images(run, groups, reporter)
    subjects = [
        TrainedConcept(
            tuple(group.typical_views()),
            [word.strip() for word in (trained.token, group.concept.trigger) if word],
            group.concept.prompt,
        )
        for group in groups
    ]
    return scored_prompts(subjects, settings.prompt, settings.identifier)


def _references(concept: Concept, seed: int, reporter: Reporter) -> FramedDataset:
    some = replace(concept, max_images=min(concept.max_images or MOST_REFERENCES, MOST_REFERENCES))
    try:
        group = read_framed(some, seed, reporter)
        if group.dataset.examples:
            return group
        raise DreamtuneError(f"No image in {concept.data} can be read.")
    except DreamtuneError as error:
        advice = "Scoring needs the training images. If they have moved, mend the path in the run's settings.toml."
        raise DreamtuneError(f"{error}\n{advice}") from error


def _refuse_other_images(run: RunFolder, references: Sequence[FramedDataset], reporter: Reporter) -> None:
    """Likeness to an image that the run never saw says nothing of what it learnt."""
    way_on = "Put back the images that it trained on, or add --current-images to compare with those that are there."
    if (before := recorded_images(run)) is not None:
        if unknown := unknown_images(before, [group.dataset for group in references]):
            raise DreamtuneError(f"The run never trained on these images:{listed(unknown, MOST_NAMED)}\n{way_on}")
        return
    trained = run.settings()
    datasets = [read_dataset(concept, trained.seed, reporter) for concept in trained.each_concept()]
    if data_digest(datasets) != run.identity().get("data"):
        raise DreamtuneError(f"The run's images or captions have changed since it trained. {way_on}")


def _draw(gallery: ImageCache, steps: Sequence[int], trials: Sequence[ScoredPrompt]) -> Iterator[tuple[int, Drawn]]:
    """A checkpoint that is damaged, or has broken down, does not cost the others their scores."""
    failed = 0
    for step in (0, *steps):
        try:
            yield step, dict(zip(trials, gallery.generated(step, [trial.prompt for trial in trials]), strict=True))
        except DreamtuneError as error:
            failed += 1
            if not step or failed == len(steps):
                raise
            gallery.reporter.say(f"Passing over step {step:,}. {error}")


def _rows(run: RunFolder, judge: Judge, drawn: dict[int, Drawn]) -> Iterator[dict[str, Any]]:
    (history := History(run.path / METRICS_FILE)).refresh()
    losses = dict(history.curve(VALIDATION_LOSS, most=sys.maxsize))
    for step, pictures in drawn.items():
        names = [[file.relative_to(run.path).as_posix() for file in files] for files in pictures.values()]
        yield {"step": step, **judge.score(pictures), VALIDATION_LOSS: losses.get(step), "pictures": names}


def _tell(scores: dict[str, Any], reporter: Reporter) -> None:
    headings, rows = table(scores)
    for cells in (headings, *rows.values()):
        reporter.say("  ".join(cell.rjust(max(7, len(title))) for cell, title in zip(cells, headings, strict=True)))
    for sentence in absences(scores):
        reporter.say(sentence)
