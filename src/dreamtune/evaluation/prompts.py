"""The prompts that a run is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dreamtune.data.edits import Edit
from dreamtune.data.sheets import spaced
from dreamtune.data.views import View
from dreamtune.data.wording import word_pattern

# The first asks for just what was trained. The others show whether the subject can still be put somewhere new.
SCENES = ("", "in deep snow", "on a busy street at night", "in a meadow of flowers")
MOST_PAIRS = 4  # of each concept that teaches an edit, for each prompt


@dataclass(frozen=True)
class ScoredPrompt:
    """A prompt, and the training images that its images should resemble."""

    prompt: str
    clip_text: str  # the prompt without the run's made-up words, which CLIP has never met
    views: tuple[View, ...]  # of an edit, only its target

    @property
    def edit(self) -> Edit | None:
        target = self.views[0]
        return Edit.of_pair(target) if target.example.references else None

    @property
    def title(self) -> str:
        """The prompt, and for an edit the name of its pair, as many pairs may have one prompt."""
        if not self.edit:
            return self.prompt
        target = Path(self.views[0].example.entry.name)
        return f"{self.prompt} ({target.parent.name}/{target.name})"


@dataclass(frozen=True)
class TrainedConcept:
    """The training images of one concept, and the words that call it up."""

    views: tuple[View, ...]
    words: list[str]  # its token and trigger
    prompt: str | None

    def named_in(self, text: str) -> bool:
        return any(word_pattern(name).search(text) for name in (*self.words, self.prompt) if name)

    @property
    def edits(self) -> bool:
        return bool(self.views[0].example.references)

    def captions(self) -> list[str]:
        return [caption for view in self.views for caption in view.example.entry.captions]


def scored_prompts(
    concepts: Sequence[TrainedConcept], prompts: Sequence[str], identifier: str | None
) -> list[ScoredPrompt]:
    """The user's prompts, or else each concept's default ones, with the images to compare each with.

    A user's prompt is compared with the concepts that it names, or with all of them if it names none.
    """
    made_up_words = [identifier] if identifier else [word for concept in concepts for word in concept.words]

    def scored(prompt: str, compared_with: Sequence[TrainedConcept]) -> ScoredPrompt:
        views = tuple(view for concept in compared_with for view in concept.views)
        return ScoredPrompt(prompt, _without(prompt, made_up_words), views)

    found = []
    for prompt in prompts:
        named = [concept for concept in concepts if concept.named_in(prompt)] or concepts
        if plain := [concept for concept in named if not concept.edits]:
            found.append(scored(prompt, plain))
        found += [pair for concept in named if concept.edits for pair in _pairs(concept, prompt)]
    if not prompts:
        for concept in concepts:
            if concept.edits:
                found += _pairs(concept, None)
            else:
                found += [scored(prompt, [concept]) for prompt in default_prompts(concept.captions())]
    return list(dict.fromkeys(found))


def _pairs(concept: TrainedConcept, prompt: str | None) -> list[ScoredPrompt]:
    """Some of an edit's pairs, each with its caption or this prompt. If some have it as caption, only those."""
    targets = [view for view in concept.views if prompt in view.example.entry.captions] or concept.views
    pairs = []
    for target in spaced(targets, MOST_PAIRS):
        text = target.example.entry.captions[0] if prompt is None else prompt
        pairs.append(ScoredPrompt(text, text, (target,)))
    return pairs


def default_prompts(captions: Sequence[str]) -> list[str]:
    """One prompt for each of `SCENES`. `captions` are as training saw them, so they hold its token and trigger."""
    distinct = spaced(list(dict.fromkeys(captions)), len(SCENES)) or [""]
    prompts = []
    for index, scene in enumerate(SCENES):
        parts = [distinct[index % len(distinct)].rstrip(".,")]
        # Captions that differ bring scenes of their own, so only half of them are given another.
        is_repeat = index >= len(distinct)
        if is_repeat or index % 2 == 1:
            parts.append(scene)
        prompts.append(", ".join(part for part in parts if part))
    return prompts


def _without(text: str, words: Sequence[str]) -> str:
    for word in words:
        text = word_pattern(word).sub("", text)
    return " ".join(text.split()).strip(", ")
