"""What the trainer tells whoever keeps a run's metrics, previews, checkpoints and results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from dreamtune.sampling import Picture
from dreamtune.training.exports import Snapshot


class Records:
    """Writes nothing, as befits every process but the leader."""

    def begin(self, steps: range) -> None: ...

    def log(self, step: int, lr: float, metrics: Tensor, extra: Mapping[str, float]) -> None: ...

    def lacks_validation(self, step: int) -> bool:
        """Whether the step was saved while its validation was cut short."""
        return False

    def add_validation(self, step: int, loss: float) -> None: ...

    def due(self, step: int) -> bool:
        """Whether there are weights to write at this step, even if no checkpoint is due."""
        return False

    def stalled(self) -> bool:
        return False

    def seconds_a_step(self) -> float:
        """0 until a step has been logged."""
        return 0.0

    def previewed(self) -> set[int]:
        """The steps that have previews."""
        return set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        yield

    def save(self, snapshot: Snapshot, *, checkpoint: bool) -> None: ...

    def previews(self, step: int, pictures: Sequence[Picture]) -> None: ...

    def end(self, *, stopped: bool) -> list[Path]:
        """Returns the paths of the result."""
        return []
