"""A run as it will be done, and how it is told to the user."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from dreamtune.data.dataset import Dataset
from dreamtune.data.examples import Example
from dreamtune.data.framed import FramedDataset
from dreamtune.files import digest, file_digest
from dreamtune.models.source import Source
from dreamtune.progress.wording import counted
from dreamtune.run.folder import RunFolder, shaping_values
from dreamtune.run.image_list import data_digest
from dreamtune.run.layout import Layout
from dreamtune.settings import Resolved
from dreamtune.settings.presets import PLAIN

if TYPE_CHECKING:
    from dreamtune.runtime.device import Runtime

METHODS = {"lora": "LoRA", "dora": "DoRA", "lokr": "LoKr"}


@dataclass(frozen=True)
class Plan:
    settings: Resolved
    source: Source
    groups: list[FramedDataset]
    runtime: "Runtime"
    layout: Layout
    auto_precision: bool
    defaults: dict[str, Any] = field(default_factory=dict)  # what was taken for the options that were left open
    start: int = 0  # the checkpoint that the run is expected to go on from

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.settings.output)

    @property
    def datasets(self) -> list[Dataset]:
        return [group.dataset for group in self.groups]

    def changes(self) -> list[str]:
        """The names of what differs from the folder's run, but for the class images, which may not be there yet."""
        return self.run.differences(self.identity(), ["class_dir", *self.may_differ])

    @property
    def may_differ(self) -> list[str]:
        """An automatic precision follows the device, and a run may move to another device."""
        return ["precision"] * self.auto_precision

    def identity(self, classes: Sequence[Sequence[Example]] = ()) -> dict[str, Any]:
        """A run that differs in any of this is another run."""
        settings, groups = self.settings, self.groups
        # Class images in the cache follow from the model and the prompt, and may be made again with other rounding.
        own = [[x.digest for x in images] for g, images in zip(groups, classes, strict=False) if g.concept.class_dir]
        optional = {
            "class_dir": own and digest(own),
            "hold_out": any(held := [group.dataset.held_out for group in groups]) and held,
            "start_from": [file_digest(path) for path in settings.start_from],
        }
        return {
            "data": data_digest(self.datasets),
            "model": self.source.identity(),
            **shaping_values(settings),
            **{name: value for name, value in optional.items() if value},
        }

    def rows(self) -> dict[str, str]:
        settings, rows = self.settings, {"Model": self.source.describe()}
        for number, group in enumerate(self.groups, 1):
            rows |= {f"{label} {number}" if self.groups[1:] else label: text for label, text in group.summary().items()}
        text_lr = settings.text_encoder_lr
        rates = f"{settings.lr:g}" + (f" ({text_lr:g} for text)" if text_lr not in (None, settings.lr) else "")
        rates += f" with {settings.optimizer}" * (settings.optimizer != "adamw")
        if settings.schedule != "constant":
            rates += f", {settings.schedule}"
        if settings.preset != PLAIN:
            rows["Preset"] = str(settings.preset)
        images = sum(group.epoch_length for group in self.groups)
        epochs = round(settings.steps / math.ceil(images / settings.total_batch), 1)
        rows |= {
            "Training": _describe_method(settings),
            "Steps": f"{settings.steps:,} ({epochs:g} epochs) of {counted(settings.total_batch, 'image')}, "
            f"learning rate {rates}",
            "Previews": _describe_previews(settings),
            "Device": self.runtime.describe() + f", and {settings.processes - 1} more" * (settings.processes > 1),
            "Precision": settings.precision,
            "Output": str(self.layout.root),
        }
        if self.run.path != self.layout.root:
            rows["Run folder"] = str(self.run.path)
        return rows


def _describe_previews(settings: Resolved) -> str:
    previews = settings.each_preview()
    if not previews:
        return "none" if settings.no_previews else "none; --sample-every asks for them"
    what = counted(len(previews), "prompt") if previews[1:] else f'"{shorten(previews[0].prompt, 80)}"'
    if settings.asks_for_previews:
        return f"{what}, every {counted(settings.sample_every or settings.checkpoint_every, 'step')}"
    return f"{what}, within a tenth of the time"


def _describe_method(settings: Resolved) -> str:
    parts = " and ".join(["UNet"] * (not settings.freeze_unet) + ["text encoder"] * settings.train_text_encoder)
    if settings.method == "full":
        return f"all weights of the {parts}"
    words = [f"the new token {settings.token}"] * bool(settings.token)
    if settings.has_adapter:
        alpha = f" (alpha {settings.alpha:g})" * (settings.alpha != settings.rank)
        layers = f"{'some of the ' * bool(settings.only_layers or settings.skip_layers)}{settings.layers} layers"
        words.insert(0, f"{METHODS[settings.method]} of rank {settings.rank} on {layers}{alpha} of the {parts}")
    return ", and ".join(words)
