"""Defaults for each family and method. docs/training.md cites the published recipe behind each figure."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from dreamtune.settings.train import Resolved, Settings

RANK = 4
CLASS_IMAGES = 200
CAPTIONED_EPOCHS, CAPTIONED_MOST_STEPS = 100, 15_000


@dataclass(frozen=True)
class Recipe:
    steps: int
    lr: float
    accumulate: int = 1


def recipe(settings: Settings, family: str) -> Recipe:
    if settings.method == "lora":
        return Recipe(500, 1e-4, accumulate=4 if family == "sdxl" else 1)
    if family == "sdxl":
        return Recipe(800, 1e-6, accumulate=4)
    if settings.train_text_encoder:
        return Recipe(800, 2e-6)
    return Recipe(800 if any(concept.class_prompt for concept in settings.each_concept()) else 400, 5e-6)


def resolve(settings: Settings, *, family: str, resolution: int, images: int, captioned: bool) -> Resolved:
    """Fills in whatever the user left open. `resolution` is final: the model decides which sizes it can take."""
    chosen = recipe(settings, family)
    # The recipe's accumulation is a total batch, which a larger --batch-size already supplies.
    batch = settings.batch_size * settings.processes
    accumulate = settings.accumulate or max(1, chosen.accumulate // batch)
    epoch = math.ceil(images / (batch * accumulate))
    usual = max(chosen.steps, min(CAPTIONED_EPOCHS * epoch, CAPTIONED_MOST_STEPS)) if captioned else chosen.steps
    steps = settings.epochs * epoch if settings.epochs else settings.steps or usual
    adapter = settings.method == "lora"
    defaults = {
        "steps": steps,
        "accumulate": accumulate,
        "lr": chosen.lr,
        "name": run_name(settings),
        "checkpoint_every": min(max(steps // 500 * 100, 100 if adapter else 500), 1000),
    }
    if adapter:
        defaults |= {"rank": RANK, "alpha": settings.rank or RANK}
    else:
        defaults |= {"keep_checkpoints": 2}
    if settings.train_text_encoder:
        defaults |= {"text_encoder_lr": settings.lr or chosen.lr}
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


def run_name(settings: Settings) -> str:
    return settings.name or Path(os.path.abspath(settings.each_concept()[0].data)).name.strip() or "run"


def output_folder(settings: Settings) -> Path:
    return (settings.output or Path("runs", folder_name(run_name(settings)))).absolute()


def folder_name(name: str) -> str:
    """The name without what Windows forbids, or what would lead out of the folder."""
    safe = re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", name)[:60].strip(". ") or "run"
    return f"_{safe}" if re.fullmatch(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?", safe) else safe
