"""A run as it will be done."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dreamtune.data.dataset import Dataset
from dreamtune.data.examples import Example
from dreamtune.data.framed import FramedDataset
from dreamtune.files import digest, file_digest
from dreamtune.models.source import Source
from dreamtune.run.folder import RunFolder, shaping_values
from dreamtune.run.image_list import data_digest
from dreamtune.run.layout import Layout
from dreamtune.settings import Resolved

if TYPE_CHECKING:
    from dreamtune.runtime.device import Runtime


@dataclass(frozen=True)
class Plan:
    settings: Resolved
    source: Source
    framed_datasets: list[FramedDataset]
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
        return [framed.dataset for framed in self.framed_datasets]

    def changes(self) -> list[str]:
        """The names of what differs from the folder's run, but for the class images, which may not be there yet."""
        return self.run.differences(self.identity(), ["class_dir", *self.may_differ])

    @property
    def may_differ(self) -> list[str]:
        """The names in which the run may differ from the stored one. An automatic precision follows the device."""
        return ["precision"] if self.auto_precision else []

    def identity(self, class_images: Sequence[Sequence[Example]] = ()) -> dict[str, Any]:
        """The digests and settings that make this run what it is: one that differs in any is another run.

        `class_images` holds each concept's, once they are known.
        """
        identity = {
            "data": data_digest(self.datasets),
            "model": self.source.identity(),
            **shaping_values(self.settings),
        }
        # Class images in the cache follow from the model and the prompt, and may be made again with other rounding.
        in_class_folders = [
            [image.digest for image in images]
            for framed, images in zip(self.framed_datasets, class_images, strict=False)
            if framed.concept.class_dir
        ]
        if in_class_folders:
            identity["class_dir"] = digest(in_class_folders)
        held_out = [dataset.held_out for dataset in self.datasets]
        if any(held_out):
            identity["hold_out"] = held_out
        if self.settings.start_from:
            identity["start_from"] = [file_digest(path) for path in self.settings.start_from]
        if self.source.training_adapter:
            identity["training_adapter"] = self.source.training_adapter.digest()
        return identity
