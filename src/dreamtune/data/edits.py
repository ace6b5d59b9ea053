"""What an image is generated from in an edit, besides its prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from dreamtune.data.dataset import refuse_broken
from dreamtune.data.examples import Entry, Example, inspect, same_shape
from dreamtune.data.images import Size, read_image
from dreamtune.data.views import Framing, View
from dreamtune.errors import DreamtuneError
from dreamtune.progress.reporter import Reporter
from dreamtune.settings import Concept


@dataclass(frozen=True)
class Edit:
    references: tuple[View, ...]  # all of one size
    size: Size  # of the image to generate

    @classmethod
    def of_pair(cls, target: View) -> Self:
        """Returns the edit whose right result is this view of a training image."""
        return cls(target.references, target.size)

    @classmethod
    def of(cls, references: Sequence[Example], size: Size, size_multiple: int, *, exact: bool) -> Self:
        """Returns the edit of whole images, which keep their shape and get about as many pixels as `size` has.

        The result has the size of the references, or with `exact` the given one.
        """
        width, height = references[0].size
        scale = math.sqrt(math.prod(size) / (width * height))
        scaled = (_nearest(width * scale, size_multiple), _nearest(height * scale, size_multiple))
        framing = Framing(scaled, Concept(crop="center"), latent_scale=1, size_multiple=size_multiple)
        views = tuple(framing.typical_view(reference) for reference in references)
        return cls(views, size if exact else scaled)


def read_references(files: Sequence[Path]) -> list[Example]:
    """Returns the images to edit. Refuses any that is broken, or not of the first one's shape."""
    entries = [Entry(str(file), partial(read_image, file)) for file in files]
    references, broken = inspect(entries, Reporter(), "Reading references")
    refuse_broken(broken)
    for other in references[1:]:
        if not same_shape(references[0].size, other.size):
            sizes = [f"{each.entry.name} is {each.size[0]}x{each.size[1]}" for each in (references[0], other)]
            raise DreamtuneError(f"The references must have one shape, but {' and '.join(sizes)}. Crop or pad one.")
    return references


def _nearest(side: float, multiple: int) -> int:
    return max(1, round(side / multiple)) * multiple
