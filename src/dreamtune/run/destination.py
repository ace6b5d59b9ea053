"""Checks that a run can write all it must, and that none of that touches its inputs."""

import math
import re
import shutil
from itertools import product
from pathlib import Path
from string import Formatter

from dreamtune.errors import DreamtuneError
from dreamtune.families.source import Source
from dreamtune.files import cache_root, user_path
from dreamtune.run.folder import CONTENTS, RunFolder
from dreamtune.run.layout import Layout
from dreamtune.settings import Resolved, Settings
from dreamtune.settings.optimization import MOMENT_BYTES
from dreamtune.settings.recipes import output_folder


def check_inputs_are_safe(settings: Settings, layout: Layout | None) -> None:
    output, concepts = output_folder(settings), settings.each_concept()
    data = [("the data", Path(concept.data)) for concept in concepts]
    data += [("the masks", concept.mask_dir) for concept in concepts if concept.mask_dir]
    models = [("the base model", user_path(name)) for name in (settings.model, settings.vae) if name]
    classes = [("the class folder", concept.class_dir) for concept in concepts if concept.class_dir]
    inputs = [(name, path) for name, path in data + models if path.exists()]
    written = [("the output", layout.root if layout else output), ("the cache", cache_root())]
    written += [("the logs", settings.log_dir)] if settings.log_dir else []
    for (name, path), (role, folder) in [*product(inputs + classes, written), *product(inputs, classes)]:
        refuse_inside(folder, role, path, name)
    for (_, path), (_, folder) in product(data, classes):
        if _inside(path, folder):
            raise DreamtuneError(f"The data is inside {folder}. Give the class images a folder of their own.")
    for name, path in inputs + classes + [("the starting LoRA", path) for path in settings.start_from]:
        if any(_inside(path, output / own) for own in CONTENTS) or (layout and _published(path, layout, settings)):
            raise DreamtuneError(f"{path} is {name}, but this run would replace it. Give another output.")


def _published(path: Path, layout: Layout, settings: Settings) -> bool:
    """Whether the path lies where the layout may write at any step, or where an earlier run here did."""
    templates = [*layout.result, *layout.on_checkpoint, *(name for series in layout.series for name in series.files)]
    name = re.escape(settings.name or "")
    patterns = [
        "".join(
            re.escape(text) + ("" if field is None else name if field == "name" else r"\d+")
            for text, field, *_ in parts
        )
        for parts in map(Formatter().parse, templates)
    ]
    patterns += map(re.escape, RunFolder(output_folder(settings)).published())
    inside = _inside(path, layout.root) and path.resolve().relative_to(layout.root.resolve()).as_posix()
    return bool(inside and re.match(f"({'|'.join(patterns)})(/|$)", inside))


def refuse_inside(folder: Path, role: str, path: Path, name: str) -> None:
    if _inside(folder, path):
        raise DreamtuneError(f"{folder} is inside {name} ({path}), which is never written to. Put {role} elsewhere.")


def check_disk_space(settings: Resolved, source: Source, layout: Layout) -> None:
    """Only a full model is large enough to matter."""
    if settings.method != "full":
        return
    trained = sum(map(source.parameter_count, source.trained_parts(settings)))
    checkpoint = trained * (4 + MOMENT_BYTES[settings.optimizer] + 4 * settings.ema)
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
