"""Defaults for each family and method. docs/training.md cites the published recipe behind each figure."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dreamtune.errors import DreamtuneError
from dreamtune.settings.shared import Concept
from dreamtune.settings.train import Resolved, Settings

RANK = 4
TOKEN_LR, LION_SHARE = 5e-4, 0.2
CLASS_IMAGES = 200
FEWEST_TO_SPARE, MOST_HELD_OUT = 50, 32
FEWEST_TO_CHOOSE_FROM = 5
FEWEST_STEPS_TO_VALIDATE = 50  # one validation costs about four steps
CAPTIONED_EPOCHS, CAPTIONED_MOST_STEPS = 100, 15_000


@dataclass(frozen=True)
class Recipe:
    steps: int
    lr: float
    accumulate: int = 1


def recipe(settings: Settings, family: str) -> Recipe:
    if settings.method == "embedding":
        return Recipe(3000, TOKEN_LR)
    if settings.has_adapter:
        return Recipe(500, 1e-3 if settings.method == "lokr" else 1e-4, accumulate=4 if family == "sdxl" else 1)
    if family == "sdxl":
        return Recipe(800, 1e-6, accumulate=4)
    if settings.train_text_encoder:
        return Recipe(800, 2e-6)
    return Recipe(800 if any(concept.class_prompt for concept in settings.each_concept()) else 400, 5e-6)


def held_out(concept: Concept, images: int) -> int:
    if concept.hold_out is None:
        return min(images // 20, MOST_HELD_OUT) if images >= FEWEST_TO_SPARE else 0
    if concept.hold_out >= images:
        raise DreamtuneError(f"--hold-out {concept.hold_out} leaves none of the {images:,} images to train on.")
    return concept.hold_out


def resolve(settings: Settings, *, family: str, resolution: int, images: int, captioned: bool) -> Resolved:
    """Fills in whatever the user left open. `resolution` is final: the model decides which sizes it can take."""
    chosen = recipe(settings, family)
    # The recipe's accumulation is a total batch, which a larger --batch-size already supplies.
    batch = settings.batch_size * settings.processes
    accumulate = settings.accumulate or max(1, chosen.accumulate // batch)
    epoch = math.ceil(images / (batch * accumulate))
    usual = max(chosen.steps, min(CAPTIONED_EPOCHS * epoch, CAPTIONED_MOST_STEPS)) if captioned else chosen.steps
    steps = settings.epochs * epoch if settings.epochs else settings.steps or usual
    defaults = {"steps": steps, "accumulate": accumulate, "name": run_name(settings)}
    defaults |= _rates(settings, chosen.lr) | _pauses(settings, steps)
    if settings.has_adapter:
        defaults |= {"rank": RANK, "alpha": settings.rank or RANK}
    tables = [
        table | {"class_images": CLASS_IMAGES} if concept.class_prompt and not concept.class_images else table
        for table, concept in zip(settings.concepts or [{}], settings.each_concept(), strict=True)
    ]
    defaults |= {} if settings.concepts else tables[0]
    final = {
        "epochs": None,
        "resolution": resolution,
        "output": output_folder(settings),
        "concepts": tables if settings.concepts else [],
    }
    return Resolved.from_mapping(defaults | settings.to_mapping() | final)


def _rates(settings: Settings, adamw: float) -> dict[str, Any]:
    """Lion's steps are all of full size, and Prodigy's rate only multiplies the one that it finds."""
    prodigy, share = settings.optimizer == "prodigy", LION_SHARE if settings.optimizer == "lion" else 1
    rates = {"lr": (lr := settings.lr or (1.0 if prodigy else share * adamw))}
    if settings.train_text_encoder:
        rates["text_encoder_lr"] = settings.text_encoder_lr or lr
    if settings.token and settings.has_adapter:
        rates["token_lr"] = settings.token_lr or (lr if prodigy else share * TOKEN_LR)
    if prodigy and {*rates.values(), lr * settings.lora_plus} != {lr}:
        raise DreamtuneError("Prodigy finds one rate for all weights. Give it equal rates, and no --lora-plus.")
    return rates


def _pauses(settings: Settings, steps: int) -> dict[str, Any]:
    full, best = settings.method == "full", settings.keep == "best"
    usual = min(max(steps // 500 * 100, 500 if full else 100), 1000)
    every = settings.checkpoint_every or (min(usual, max(1, steps // FEWEST_TO_CHOOSE_FROM)) if best else usual)
    validate = every if best else math.ceil(FEWEST_STEPS_TO_VALIDATE / every) * every
    worthwhile = validate < steps or any(concept.hold_out for concept in settings.each_concept())
    kept = {"keep_checkpoints": 2} if full and not best else {}
    return {"checkpoint_every": every, "validate_every": validate if worthwhile else 0} | kept


def run_name(settings: Settings) -> str:
    return settings.name or Path(os.path.abspath(settings.each_concept()[0].data)).name.strip() or "run"


def output_folder(settings: Settings) -> Path:
    return (settings.output or Path("runs", folder_name(run_name(settings)))).absolute()


def folder_name(name: str) -> str:
    """The name without what Windows forbids, or what would lead out of the folder."""
    safe = re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", name)[:60].strip(". ") or "run"
    return f"_{safe}" if re.fullmatch(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?", safe) else safe
