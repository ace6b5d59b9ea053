"""Sends metrics and previews to TensorBoard and Weights & Biases."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from dreamtune.errors import DreamtuneError, first_line
from dreamtune.run.folder import LOGS
from dreamtune.run.layout import Layout
from dreamtune.settings import Resolved


class Tracker(Protocol):
    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def images(self, step: int, images: Sequence[Image.Image]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path, settings: Resolved, layout: Layout) -> None:
        from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(str(folder), flush_secs=10)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def images(self, step: int, images: Sequence[Image.Image]) -> None:
        for number, image in enumerate(images):
            self._writer.add_image(f"validation/{number}", np.asarray(image), step, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, settings: Resolved, layout: Layout) -> None:
        if not find_spec("wandb"):
            raise DreamtuneError("Reporting to wandb needs its package: pip install wandb")
        import wandb

        # By default wandb uploads the command line and the console, and a token may stand in either.
        private = wandb.Settings(x_disable_meta=True, console="off", api_key=layout.wandb_key)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._run = wandb.init(
                project=layout.project, name=settings.name, dir=folder, config=settings.shaping(), settings=private
            )
        except wandb.Error as error:
            raise DreamtuneError(f"wandb did not start: {first_line(error)}") from error
        self._image = wandb.Image

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step)

    def images(self, step: int, images: Sequence[Image.Image]) -> None:
        self._run.log({"validation": [self._image(image) for image in images]}, step=step)

    def close(self) -> None:
        self._run.finish()


@contextmanager
def tracking(settings: Resolved, layout: Layout) -> Iterator[list[Tracker]]:
    kinds: dict[str, type[TensorBoard | WeightsAndBiases]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
    folder = settings.log_dir or settings.output / LOGS
    with ExitStack() as stack:
        yield [stack.enter_context(closing(kinds[name](folder, settings, layout))) for name in set(settings.report_to)]
