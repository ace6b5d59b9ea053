"""Fills in what the user left open. docs/training.md cites the published recipe behind each figure."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dreamtune.errors import DreamtuneError
from dreamtune.settings import presets
from dreamtune.settings.concept import Concept
from dreamtune.settings.engines import ENGINES
from dreamtune.settings.method import Layers
from dreamtune.settings.optimization import Schedule
from dreamtune.settings.train import Resolved, Settings

TOKEN_LR = 5e-4
LOKR_LR = 1e-3
LION_SHARE = 0.2
CLASS_IMAGES = 200
FEWEST_TO_SPARE, MOST_HELD_OUT = 50, 32
FEWEST_TO_CHOOSE_FROM = 5
FEWEST_STEPS_TO_VALIDATE = 50  # one validation costs about four steps
# A preview has 25 passes forward, which on a card are launched one by one while a step replays from a graph.
# So each is taken to cost 30 steps.
FEWEST_STEPS_TO_PREVIEW = 300
MOST_OWN_PROMPTS = 4
CAPTIONED_EPOCHS, CAPTIONED_MOST_STEPS = 100, 15_000


@dataclass(frozen=True)
class Recipe:
    """The defaults are those of diffusers' examples. Old tools' commands and earlier releases' runs rest on them."""

    steps: int
    lr: float
    total_batch: int = 1
    rank: int = 4
    alpha_share: float = 1
    layers: Layers = "attention"
    lora_init: str = "normal"
    train_text_encoder: bool = False
    text_share: float = 1
    schedule: Schedule = "constant"


def preset_name(settings: Settings) -> str:
    return settings.preset or (presets.DEFAULT if settings.has_adapter else presets.PLAIN)


def _accumulation(settings: Settings, total_batch: int) -> int:
    """A recipe gives a total batch, which a larger --batch-size or more processes already supply."""
    return settings.accumulate or max(1, total_batch // (settings.batch_size * settings.processes))


def _preset_recipe(settings: Settings, family: str, images: int) -> Recipe:
    preset = presets.PRESETS[family][preset_name(settings)]
    total_batch = settings.batch_size * settings.processes * _accumulation(settings, preset.total_batch)
    lokr = settings.method == "lokr"
    return Recipe(
        steps=preset.steps(images, total_batch),
        lr=LOKR_LR if lokr else preset.lr,
        total_batch=preset.total_batch,
        rank=preset.rank,
        alpha_share=presets.ALPHA_SHARE,
        layers=preset.layers,
        lora_init="normal" if lokr else "uniform",  # as in kohya, on which these learning rates were found
        train_text_encoder=preset.train_text_encoder and ENGINES[settings.engine].allows("train_text_encoder", True),
        text_share=presets.TEXT_SHARE,
        schedule="cosine",
    )


def _plain_recipe(settings: Settings, family: str) -> Recipe:
    if settings.method == "embedding":
        return Recipe(3000, TOKEN_LR)
    if settings.has_adapter:
        return Recipe(500, LOKR_LR if settings.method == "lokr" else 1e-4, total_batch=4 if family == "sdxl" else 1)
    if family == "sdxl":
        return Recipe(800, 1e-6, total_batch=4)
    if settings.train_text_encoder:
        return Recipe(800, 2e-6)
    return Recipe(800 if any(concept.class_prompt for concept in settings.each_concept()) else 400, 5e-6)


def held_out(concept: Concept, images: int) -> int:
    if concept.hold_out is None:
        return min(images // 20, MOST_HELD_OUT) if images >= FEWEST_TO_SPARE else 0
    if concept.hold_out >= images:
        raise DreamtuneError(f"--hold-out {concept.hold_out} leaves none of the {images:,} images to train on.")
    return concept.hold_out


def resolve(
    settings: Settings, *, family: str, resolution: int, images: int, captioned: bool, prompts: Sequence[str] = ()
) -> Resolved:
    """Fills in whatever the user left open. `resolution` is final: the model decides which sizes it can take.

    `prompts` are what the sets of images are trained on, for previews. Default: each concept's prompt.
    """
    plain = preset_name(settings) == presets.PLAIN
    chosen = _plain_recipe(settings, family) if plain else _preset_recipe(settings, family, images)
    accumulate = _accumulation(settings, chosen.total_batch)
    epoch = math.ceil(images / (settings.batch_size * settings.processes * accumulate))
    usual = chosen.steps
    if plain and captioned:
        usual = max(usual, min(CAPTIONED_EPOCHS * epoch, CAPTIONED_MOST_STEPS))
    steps = settings.epochs * epoch if settings.epochs else settings.steps or usual
    trains_text = chosen.train_text_encoder if settings.train_text_encoder is None else settings.train_text_encoder
    defaults = {
        "preset": preset_name(settings),
        "steps": steps,
        "accumulate": accumulate,
        "name": run_name(settings),
        "layers": chosen.layers,
        "lora_init": chosen.lora_init,
        "train_text_encoder": trains_text,
        "schedule": chosen.schedule,
    }
    defaults |= _rates(settings, chosen, trains_text) | _pauses(settings, steps)
    if settings.has_adapter:
        defaults |= {"rank": chosen.rank, "alpha": chosen.alpha_share * (settings.rank or chosen.rank)}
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
        "own_prompts": _own_prompts(settings, prompts, steps),
    }
    return Resolved.from_mapping(defaults | settings.to_mapping() | final)


def _rates(settings: Settings, recipe: Recipe, trains_text: bool) -> dict[str, Any]:
    """Lion's steps are all of full size, and Prodigy's rate only multiplies the one that it finds."""
    prodigy = settings.optimizer == "prodigy"
    share = LION_SHARE if settings.optimizer == "lion" else 1
    # A text encoder that learns alone learns at --lr itself.
    usual = recipe.lr * recipe.text_share if settings.freeze_unet else recipe.lr
    text_share = 1 if prodigy or settings.freeze_unet else recipe.text_share
    lr = settings.lr or (1.0 if prodigy else share * usual)
    rates = {"lr": lr}
    if trains_text:
        rates["text_encoder_lr"] = settings.text_encoder_lr or share_of(lr, text_share)
    if settings.token and settings.has_adapter:
        rates["token_lr"] = settings.token_lr or (lr if prodigy else share * TOKEN_LR)
    if prodigy and {*rates.values(), lr * settings.lora_plus} != {lr}:
        raise DreamtuneError("Prodigy finds one rate for all weights. Give it equal rates, and no --lora-plus.")
    return rates


def share_of(value: float, share: float) -> float:
    """The product, without the stray last digits that would show in settings.toml."""
    return value if share == 1 else float(f"{value * share:.12g}")


def _own_prompts(settings: Settings, prompts: Sequence[str], steps: int) -> list[str]:
    """What is previewed when no prompt is given for that. Nothing, if the run is too short to afford it."""
    if settings.no_previews or settings.sample_prompt or settings.previews:
        return []
    texts = prompts or [concept.prompt or "" for concept in settings.each_concept()]
    own = list(dict.fromkeys(text for text in texts if text))[:MOST_OWN_PROMPTS]
    if settings.asks_for_previews:
        return own or [""]
    return own[: steps // FEWEST_STEPS_TO_PREVIEW]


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
