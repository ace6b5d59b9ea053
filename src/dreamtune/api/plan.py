"""Everything that can be settled, and found wrong, before a model loads."""

import math
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

from dreamtune.data.dataset import Dataset, read_dataset
from dreamtune.data.views import Framing
from dreamtune.errors import DreamtuneError, counted
from dreamtune.events import Reporter
from dreamtune.families.source import Source, locate
from dreamtune.files import cache_root, check_writable
from dreamtune.recipes import output_folder, resolve
from dreamtune.runs import CONTENTS, RunFolder
from dreamtune.settings import Resolved, Settings

if TYPE_CHECKING:
    from dreamtune.runtime.device import Runtime


@dataclass(frozen=True)
class Plan:
    settings: Resolved
    source: Source
    dataset: Dataset
    runtime: "Runtime"
    auto_precision: bool

    @property
    def framing(self) -> Framing:
        return Framing(self.settings.resolution, self.source.stride, self.settings.crop, self.settings.flip)

    def rows(self) -> dict[str, str]:
        settings, examples, framing = self.settings, self.dataset.examples, self.framing
        buckets = Counter(framing.bucket(example.size) for example in examples).most_common()
        sizes = ", ".join(f"{number:,} at {width}x{height}" for (width, height), number in buckets)
        own, prompted = self.dataset.captioned, len(examples) - self.dataset.captioned
        captions = [f"{own:,} of their own"] * bool(own) + [f'{prompted:,} "{settings.prompt or ""}"'] * bool(prompted)
        method = f"LoRA of rank {settings.rank} on {settings.layers} layers" if settings.rank else "all weights"
        epochs = settings.steps / math.ceil(len(examples) / settings.total_batch)
        captured = self.runtime.has_graphs and not settings.eager
        rows = {
            "Model": self.source.describe(),
            "Images": f"{len(examples):,} ({sizes})",
            "Captions": ", ".join(captions),
            "Class": settings.class_prompt
            and f'{settings.class_images:,} images of "{settings.class_prompt}", weight {settings.prior_weight:g}',
            "Training": f"{method} of the UNet{' and text encoder' * settings.train_text_encoder}",
            "Steps": f"{settings.steps:,} ({round(epochs, 1):g} epochs) of {counted(settings.total_batch, 'image')}, "
            f"learning rate {settings.lr:g}",
            "Device": self.runtime.describe() + ", CUDA graphs" * captured,
            "Precision": settings.precision,
            "Output": str(settings.output),
        }
        return {label: text for label, text in rows.items() if text}

    def check_disk_space(self) -> None:
        """Only a full model is large enough to matter."""
        settings, source = self.settings, self.source
        if settings.method != "full":
            return
        trained = sum(map(source.parameter_count, source.trained_parts(settings)))
        checkpoint = trained * (4 + (2 if settings.optimizer == "adamw8bit" else 8) + 4 * settings.ema)
        saves = math.ceil(settings.steps / settings.checkpoint_every)
        # The oldest goes only once a newer one is whole. Those that are here already take no more room.
        at_once = min(saves, (settings.keep_checkpoints or saves) + 1)
        present = len(RunFolder(settings.output).checkpoint_steps())
        needed = checkpoint * max(1, at_once - present) + 4 * sum(map(source.parameter_count, source.networks))
        if (free := shutil.disk_usage(settings.output).free) < needed:
            raise DreamtuneError(
                f"This run needs {needed / 1e9:.1f} GB in {settings.output}, and {free / 1e9:.1f} GB is free. "
                "Make room, or give another --output or a lower --keep-checkpoints."
            )


def make_plan(given: Settings, reporter: Reporter) -> Plan:
    if (data := Path(given.data).expanduser()).exists():
        given = replace(given, data=str(data.absolute()))
    _check_inputs_are_safe(given)
    dataset = read_dataset(given, reporter)
    source = locate(given.model)
    # Importing torch takes seconds, so the likelier mistakes are reported first.
    from dreamtune.runtime.device import Runtime

    runtime = Runtime.choose(given)
    settings = resolve(
        replace(given, model=source.name, precision=runtime.precision),
        family=source.family,
        resolution=source.resolution(given.resolution),
        images=len(dataset.examples),
        captioned=dataset.captioned > 0,
    )
    for folder in filter(None, (settings.class_dir, settings.output, cache_root())):
        check_writable(folder)
    return Plan(settings, source, dataset, runtime, given.precision == "auto")


def _check_inputs_are_safe(settings: Settings) -> None:
    """Nothing is ever written into the data or the base model, and a run never moves its own inputs aside."""
    output = output_folder(settings)
    inputs = {"the data": Path(settings.data), "the base model": Path(settings.model).expanduser()}
    inputs = {name: path for name, path in inputs.items() if path.exists()}
    written = {"--output": output, "--class-dir": settings.class_dir, "DREAMTUNE_CACHE": cache_root()}
    if settings.class_dir:
        inputs["--class-dir"] = settings.class_dir
    for (name, path), (option, folder) in product(inputs.items(), written.items()):
        if folder and name != option and _inside(folder, path):
            raise DreamtuneError(
                f"{folder} is inside {name} ({path}), which is never written to. Set {option} elsewhere."
            )
    for (name, path), content in product(inputs.items(), CONTENTS):
        if _inside(path, output / content):
            raise DreamtuneError(f"{path} is {name}, but this run would replace it. Give another --output.")
    if settings.class_dir and _inside(inputs.get("the data", output), settings.class_dir):
        raise DreamtuneError(
            f"The data is inside --class-dir ({settings.class_dir}). Give the class images their own folder."
        )


def _inside(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())
