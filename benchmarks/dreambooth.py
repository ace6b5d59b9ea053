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
from benchmarks.command_line import argument_parser, print_header, print_row
from dreamtune.evaluation.rule import TITLES
from dreamtune.files import digest
from dreamtune.formats.names import MODEL_FOLDER
from dreamtune.run.folder import CHECKPOINTS, RunFolder
from dreamtune.run.scores import read_scores
from dreamtune.settings.evaluate import EvaluateSettings
from dreamtune.settings.file import read_settings
from dreamtune.settings.rivals import without_rivals

INDEX = "prompts_and_classes.txt"
IDENTIFIER = "sks"
IMAGES_PER_PROMPT = 4
LIVE = ("cat", "dog")  # the classes that get the second list of prompts
SCORES = ("dino", "clip_i", "clip_t")
RECIPE = {"method": "full", "train_text_encoder": True, "lr": 5e-6, "steps": 1000, "class_images": 1000}


def subjects(dataset: Path) -> Iterator[tuple[Path, str, list[str]]]:
    """The folder, class and prompts of each subject that is there."""
    classes, object_prompts, live_prompts = (dataset / INDEX).read_text(encoding="utf-8").split("prompt_list")
    for name, noun in re.findall(r"(?m)^(\w+),(.+?)\s*$", classes):
        if (dataset / name).is_dir():
            templates = re.findall(r"'(.+)'\.format", live_prompts if noun in LIVE else object_prompts)
            yield dataset / name, noun, [template.format(IDENTIFIER, noun) for template in templates]


def main(words: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--config", type=Path, help="training settings, in place of a full fine-tune of 1,000 steps")
    parser.add_argument("--output", type=Path, default=Path("runs/dreambooth"))
    parser.add_argument("--dino-model", default="facebook/dino-vits16")
    parser.add_argument("--clip-model", default=EvaluateSettings.clip_model)
    args = parser.parse_args(words)
    found = list(subjects(args.dataset)) if (args.dataset / INDEX).is_file() else []
    if not found:
        parser.error(f"{args.dataset} must hold {INDEX} and a folder for each subject")
    recipe = read_settings(args.config) if args.config else RECIPE
    rows = {folder.name: _score(folder, noun, prompts, recipe, args) for folder, noun, prompts in found}
    rows[f"Mean of {len(rows)}"] = {key: _mean([row[key] for row in rows.values()]) for key in SCORES}
    print()
    print_header("Subject", *(TITLES[key] for key in SCORES))
    for name, row in rows.items():
        print_row(name, *("missing" if row[key] is None else f"{row[key]:.3f}" for key in SCORES))


def _score(folder: Path, noun: str, prompts: list[str], recipe: dict[str, Any], args: argparse.Namespace) -> Any:
    """One subject's scores at the last step. Choosing a checkpoint by the reported scores would flatter them."""
    judges = {"dino_model": args.dino_model, "clip_model": args.clip_model}
    run = RunFolder(args.output / digest(recipe, args.model, judges)[:8] / folder.name)
    scores = read_scores(run)
    if not scores or scores["missing"]:
        subject = {"prompt": f"a {IDENTIFIER} {noun}", "model": args.model, "output": run.path}
        if "class_images" in recipe:
            subject["class_prompt"] = f"a {noun}"
        defaults = without_rivals({"keep_checkpoints": 1, "no_previews": True}, recipe)
        dreamtune.train(folder, **defaults | recipe | subject)
        last_step = run.settings().steps
        scores = dreamtune.evaluate(
            run.path, checkpoint=last_step, prompt=prompts, count=IMAGES_PER_PROMPT, identifier=IDENTIFIER, **judges
        )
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
