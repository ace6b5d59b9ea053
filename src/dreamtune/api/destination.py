"""Checks that a run can write all it must, and that none of that touches its inputs."""

import math
import shutil
from itertools import product
from pathlib import Path

from dreamtune.errors import DreamtuneError
from dreamtune.families.source import Source
from dreamtune.files import cache_root, user_path
from dreamtune.layout import Layout
from dreamtune.runs import CONTENTS, RunFolder
from dreamtune.settings import Resolved, Settings
from dreamtune.settings.recipes import output_folder


def check_inputs_are_safe(settings: Settings, layout: Layout | None) -> None:
    output, concepts = output_folder(settings), settings.each_concept()
    data = [("the data", Path(concept.data)) for concept in concepts]
    models = [("the base model", user_path(name)) for name in (settings.model, settings.vae) if name]
    classes = [("the class folder", concept.class_dir) for concept in concepts if concept.class_dir]
    inputs = [(name, path) for name, path in data + models if path.exists()]
    written = [("the output", layout.root if layout else output), ("the cache", cache_root())]
    for (name, path), (role, folder) in [*product(inputs + classes, written), *product(inputs, classes)]:
        refuse_inside(folder, role, path, name)
    for (_, path), (_, folder) in product(data, classes):
        if _inside(path, folder):
            raise DreamtuneError(f"The data is inside {folder}. Give the class images a folder of their own.")
    replaced = [output / name for name in CONTENTS]
    replaced += (
        [layout.root / name.format(name=settings.name, step=0) for name in layout.result if name != "."]
        if layout
        else []
    )
    for (name, path), place in product(
        inputs + classes + [("the starting LoRA", path) for path in settings.start_from], replaced
    ):
        if _inside(path, place):
            raise DreamtuneError(f"{path} is {name}, but this run would replace it. Give another output.")


def refuse_inside(folder: Path, role: str, path: Path, name: str) -> None:
    if _inside(folder, path):
        raise DreamtuneError(f"{folder} is inside {name} ({path}), which is never written to. Put {role} elsewhere.")


def check_disk_space(settings: Resolved, source: Source, layout: Layout) -> None:
    """Only a full model is large enough to matter."""
    if settings.method != "full":
        return
    trained = sum(map(source.parameter_count, source.trained_parts(settings)))
    checkpoint = trained * (4 + (2 if settings.optimizer == "adamw8bit" else 8) + 4 * settings.ema)
    saves = math.ceil(settings.steps / settings.checkpoint_every)
    # The oldest goes only once a newer one is whole. Those that are here already take no more room.
    at_once = min(saves, (settings.keep_checkpoints or saves) + 1)
    present = len(RunFolder(settings.output).checkpoint_steps())
    needed = checkpoint * max(1, at_once - present) + 4 * sum(map(source.parameter_count, source.networks))
    for series in layout.series:
        copies = 1 if present else settings.steps // series.every
        needed += 4 * trained * min(copies, series.keep or copies)
    if (free := shutil.disk_usage(settings.output).free) < needed:
        raise DreamtuneError(
            f"This run needs {needed / 1e9:.1f} GB in {settings.output}, and {free / 1e9:.1f} GB is free. "
            "Make room, choose another output folder, or keep fewer checkpoints."
        )


def _inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())
