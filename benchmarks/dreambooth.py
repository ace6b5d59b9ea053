"""The protocol of the DreamBooth paper (arXiv 2208.12242): 30 subjects, 25 prompts each, 4 images a prompt.

python -m benchmarks.dreambooth DATASET --model sd15

DATASET is the folder `dataset` of github.com/google/dreambooth. The same command continues after a stop.
"""

import argparse
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import dreamtune
from dreamtune.evaluation.rule import TITLES
from dreamtune.files import digest
from dreamtune.formats.names import MODEL_FOLDER
from dreamtune.run.folder import CHECKPOINTS, RunFolder
from dreamtune.run.scores import read_scores
from dreamtune.settings.evaluate import EvaluateSettings
from dreamtune.settings.file import read_settings
from dreamtune.settings.rivals import without_rivals

INDEX, IDENTIFIER, PICTURES = "prompts_and_classes.txt", "sks", 4
LIVE = ("cat", "dog")  # the classes that get the second list of prompts
SCORES = ("dino", "clip_i", "clip_t")
RECIPE = {"method": "full", "train_text_encoder": True, "lr": 5e-6, "steps": 1000, "class_images": 1000}


def subjects(dataset: Path) -> Iterator[tuple[Path, str, list[str]]]:
    """The folder, class and prompts of each subject that is there."""
    classes, objects, live = (dataset / INDEX).read_text(encoding="utf-8").split("prompt_list")
    for name, kind in re.findall(r"(?m)^(\w+),(.+?)\s*$", classes):
        if (dataset / name).is_dir():
            templates = re.findall(r"'(.+)'\.format", live if kind in LIVE else objects)
            yield dataset / name, kind, [template.format(IDENTIFIER, kind) for template in templates]


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--config", type=Path, help="training settings, in place of a full fine-tune of 1,000 steps")
    parser.add_argument("--output", type=Path, default=Path("runs/dreambooth"))
    parser.add_argument("--dino-model", default="facebook/dino-vits16")
    parser.add_argument("--clip-model", default=EvaluateSettings.clip_model)
    options = parser.parse_args(words)
    if not (options.dataset / INDEX).is_file() or not (found := list(subjects(options.dataset))):
        parser.error(f"{options.dataset} must hold {INDEX} and a folder for each subject")
    recipe = read_settings(options.config) if options.config else RECIPE
    rows = {folder.name: _score(folder, kind, prompts, recipe, options) for folder, kind, prompts in found}
    rows[f"Mean of {len(rows)}"] = {key: _mean([row[key] for row in rows.values()]) for key in SCORES}
    print(f"\n| Subject | {' | '.join(TITLES[key] for key in SCORES)} |\n|---|---|---|---|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join('missing' if row[key] is None else f'{row[key]:.3f}' for key in SCORES)} |")


def _score(folder: Path, kind: str, prompts: list[str], recipe: dict[str, Any], options: argparse.Namespace) -> Any:
    """Of the last step: choosing a checkpoint by the scores that are then reported would flatter them."""
    judges = {"dino_model": options.dino_model, "clip_model": options.clip_model}
    run = RunFolder(options.output / digest(recipe, options.model, judges)[:8] / folder.name)
    if not (scores := read_scores(run)) or scores["missing"]:
        subject = {"prompt": f"a {IDENTIFIER} {kind}", "model": options.model, "output": run.path}
        prior = {"class_prompt": f"a {kind}"} if "class_images" in recipe else {}
        lean = without_rivals({"keep_checkpoints": 1, "no_previews": True}, recipe)
        dreamtune.train(folder, **lean | recipe | subject | prior)
        wanted = {"checkpoint": run.settings().steps, "prompt": prompts, "count": PICTURES, "identifier": IDENTIFIER}
        scores = dreamtune.evaluate(run.path, **wanted | judges)
    if not scores["missing"]:  # thirty full models with their checkpoints would take half a terabyte
        for name in (CHECKPOINTS, MODEL_FOLDER):
            shutil.rmtree(run.path / name, ignore_errors=True)
    return scores["checkpoints"][0]


def _mean(values: list[float | None]) -> float | None:
    return None if None in values else fmean(values)


if __name__ == "__main__":
    try:
        main()
    except dreamtune.DreamtuneError as error:
        raise SystemExit(f"Error: {error}") from None
