"""What a run is asked to draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from dreamtune.data.sheets import spaced
from dreamtune.data.views import View
from dreamtune.data.wording import word_pattern

# The first asks for just what was trained. The others show whether the subject can still be put somewhere new.
SCENES = ("", "in deep snow", "on a busy street at night", "in a meadow of flowers")


@dataclass(frozen=True)
class ScoredPrompt:
    """A prompt, and the training images that its images should resemble."""

    prompt: str
    meaning: str  # the prompt as CLIP reads it
    views: tuple[View, ...]


@dataclass(frozen=True)
class TrainedConcept:
    """One concept of a run."""

    views: tuple[View, ...]
    words: list[str]  # its token and trigger
    prompt: str | None

    def named_in(self, text: str) -> bool:
        return any(word_pattern(name).search(text) for name in (*self.words, self.prompt) if name)

    def captions(self) -> list[str]:
        return [caption for view in self.views for caption in view.example.entry.captions]


def scored_prompts(
    subjects: Sequence[TrainedConcept], prompts: Sequence[str], identifier: str | None
) -> list[ScoredPrompt]:
    """A given prompt is held to the subjects that it names, or to all of them if it names none."""
    if prompts:
        asked = [(text, [x for x in subjects if x.named_in(text)] or list(subjects)) for text in prompts]
    else:
        asked = [(text, [x]) for x in subjects for text in default_prompts(x.captions())]
    hidden = [identifier] if identifier else [word for subject in subjects for word in subject.words]
    trials = (ScoredPrompt(text, _without(text, hidden), sum((x.views for x in shown), ())) for text, shown in asked)
    return list(dict.fromkeys(trials))


def default_prompts(captions: Sequence[str]) -> list[str]:
    """`captions` are as training saw them, so they hold its token and trigger."""
    distinct = spaced(list(dict.fromkeys(captions)), len(SCENES)) or [""]
    # Captions that differ bring scenes of their own, so only half of them are given another.
    scenes = [scene if place % 2 or place >= len(distinct) else "" for place, scene in enumerate(SCENES)]
    return [", ".join(filter(None, (text.rstrip(".,"), scene))) for text, scene in zip(cycle(distinct), scenes)]


def _without(text: str, words: Sequence[str]) -> str:
    """CLIP has never met the run's made-up word, so it reads the prompt without it."""
    for word in words:
        text = word_pattern(word).sub("", text)
    return " ".join(text.split()).strip(", ")
