"""What a run is asked to draw."""

import re
from collections.abc import Sequence
from itertools import cycle

from dreamtune.sheets import spaced

# The first asks for just what was trained. The others show whether the subject can still be put somewhere new.
SCENES = ("", "in deep snow", "on a busy street at night", "in a meadow of flowers")


def default_prompts(captions: Sequence[str], words: Sequence[str]) -> list[str]:
    """`words` are those that call up the subject, which captions on disk may leave out."""
    distinct = spaced(list(dict.fromkeys(captions)), len(SCENES)) or [""]
    # Captions that differ bring scenes of their own, so only half of them are given another.
    scenes = [scene if place % 2 or place >= len(distinct) else "" for place, scene in enumerate(SCENES)]
    return [
        ", ".join(filter(None, [*(word for word in words if not mentions(caption, word)), caption.rstrip(".,"), scene]))
        for caption, scene in zip(cycle(distinct), scenes)
    ]


def mentions(text: str, phrase: str) -> bool:
    return bool(re.search(_whole(phrase), text))


def without(text: str, words: Sequence[str]) -> str:
    """CLIP has never met the run's made-up word, so the DreamBooth paper's score is taken without it."""
    for word in words:
        text = re.sub(_whole(word), "", text)
    return " ".join(text.split()).strip(", ")


def _whole(phrase: str) -> str:
    return rf"(?i)(?<!\w){re.escape(phrase)}(?!\w)"
