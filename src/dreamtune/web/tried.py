"""Images that were generated on the page. Each records its weights, and is labelled by those alone."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from PIL import Image

from dreamtune.errors import DreamtuneError
from dreamtune.evaluation.table import step_name
from dreamtune.files.paths import first_free
from dreamtune.run.folder import SAMPLES, RunFolder
from dreamtune.run.ledger import read_ledger
from dreamtune.run.weights import SHORT_DIGEST, checkpoint_weights, result_weights
from dreamtune.run.written import Written

TRIED = "tried"
MADE_WITH = re.compile(r"(?:, Training step: (\d+))?, Weights: ([0-9a-f]+)$")


@dataclass(frozen=True)
class TriedImages:
    """The images that one try made with one set of weights."""

    step: int  # 0 if they do not say
    label: str
    images: list[Path]


def new_try(run: RunFolder) -> Path:
    """A folder that no try has taken. Each set of weights gets a folder inside it."""
    return first_free(run.path / SAMPLES / TRIED / f"{number:04d}" for number in count(1))


def tries(run: RunFolder, limit: int) -> list[list[TriedImages]]:
    """The images of the latest `limit` tries, the newest try first, and within each the earliest step first."""
    folders = sorted(run.path.glob(f"{SAMPLES}/{TRIED}/[0-9]*"), reverse=True)[:limit]
    if not folders:
        return []
    labels = _Labels(run)
    found = []
    for folder in folders:
        sets = [sorted(inner.glob("*.png")) for inner in sorted(folder.glob("[0-9]*"))]
        if labelled := [labels.label(images) for images in sets if images]:
            found.append(sorted(labelled, key=lambda tried: tried.step))
    return found


class _Labels:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._written: Written = read_ledger(run)
        self._result_digest = ""
        with suppress(DreamtuneError):  # there is none
            self._result_digest = result_weights(run).short_digest

    def label(self, images: list[Path]) -> TriedImages:
        step, weights = _made_with(images[0])
        words = step_name(step, "unknown step").capitalize()
        if not weights:
            return TriedImages(step, words, images)
        if weights == self._result_digest:
            words += ", the result"
        elif not self._belong_to_run(step, weights):
            words += ", from weights that are no longer this run's"
        return TriedImages(step, words, images)

    def _belong_to_run(self, step: int, weights: str) -> bool:
        """Whether the weights with this short digest are a checkpoint's, or those of an earlier result of this run."""
        if any(entry.sha256[:SHORT_DIGEST] == weights for entry in self._written.entries.values() if entry.handed_over):
            return True
        return step in self._run.checkpoint_steps() and checkpoint_weights(self._run, step).short_digest == weights


def _made_with(file: Path) -> tuple[int, str]:
    """The step and the short digest that the image records; 0 and "" for what it does not."""
    with suppress(OSError), Image.open(file) as image:
        if match := MADE_WITH.search(str(image.info.get("parameters", ""))):
            return int(match[1] or 0), match[2]
    return 0, ""
