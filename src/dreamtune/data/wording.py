"""What is done to a caption before the model reads it."""

import re

import numpy as np

from dreamtune.settings import Concept


def word_pattern(word: str) -> re.Pattern[str]:
    """Finds it in any case, as CLIP reads text, but not inside a longer word."""
    before, after = (r"(?<!\w)" * bool(re.match(r"\w", word)), r"(?!\w)" * bool(re.search(r"\w$", word)))
    return re.compile(before + re.escape(word) + after, re.IGNORECASE)


def completed(caption: str, concept: Concept) -> str:
    """With what is added to it every time."""
    caption = " ".join(filter(None, (concept.caption_prefix.strip(), caption, concept.caption_suffix.strip())))
    trigger = (concept.trigger or "").strip()
    return ", ".join(filter(None, (trigger, caption))) if trigger and not _holds(caption, trigger) else caption


def varied(caption: str, concept: Concept, rng: np.random.Generator, token: str | None = None) -> str:
    """As it is shown this time. A tag with the trigger or token is never dropped, and stays first if it is first."""
    if rng.random() < concept.caption_dropout:
        return ""
    if not concept.varies_tags or not (tags := [tag.strip() for tag in caption.split(",") if tag.strip()]):
        return caption
    kept = concept.keep_tags + _holds(tags[0], concept.trigger, token)
    free = [tag for tag in tags[kept:] if rng.random() >= concept.tag_dropout or _holds(tag, concept.trigger, token)]
    if concept.shuffle_tags:
        rng.shuffle(free)
    return ", ".join(tags[:kept] + free)


def _holds(text: str, *words: str | None) -> bool:
    return any(word_pattern(word.strip()).search(text) for word in words if word)
