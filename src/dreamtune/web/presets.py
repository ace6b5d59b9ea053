"""The plain choices on the form, as the options that they stand for."""

from dataclasses import dataclass
from typing import Any

from dreamtune.models.sources.locate import SHORT_NAMES
from dreamtune.settings.method import PresetName


@dataclass(frozen=True)
class Subject:
    """The page's words for a preset. How it trains is in settings/presets.py."""

    preset: PresetName
    title: str
    about: str
    noun: str
    prompt: str
    class_prompt: str = ""

    def options(self, word: str, noun: str) -> dict[str, Any]:
        noun = noun.strip() or self.noun
        words = {"it": f"{word.strip()} {noun}".strip(), "a_noun": f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"}
        return {
            "preset": self.preset,
            "prompt": self.prompt.format(**words),
            "class_prompt": self.class_prompt.format(**words) or None,
        }


@dataclass(frozen=True)
class Base:
    title: str
    about: str
    resolution: int = 512  # only for showing the photos; training asks the model


TRIGGER = "sks"
SUBJECTS: dict[str, Subject] = {
    subject.preset: subject
    for subject in (
        Subject("object", "An object or a pet", "3 to 10 photos, from different sides", "object", "a photo of {it}"),
        # Faces are where a model most needs class images, or everyone comes to look alike.
        Subject(
            "person",
            "A person",
            "10 to 20 photos, in varied light and clothes",
            "person",
            "a photo of {it}",
            "a photo of {a_noun}",
        ),
        Subject("character", "A character", "10 to 50 drawings, in varied poses", "character", "a picture of {it}"),
        Subject("style", "A style", "10 or more pictures of different things", "style", "a picture in {it}"),
    )
}
OTHER = "other"
BASES = {
    "sd15": Base("SD 1.5", "Quick, and the most widely used"),
    "sd21": Base("SD 2.1", "Pictures of 768 pixels", 768),
    "sdxl": Base("SDXL", "The finest pictures, and the slowest", 1024),
    "miniature": Base("Miniature", "A toy to try things out, with no download", 64),
    OTHER: Base("Another", "Your own file or folder, or a Hub model"),
}


def short_name(model: str) -> str:
    return next((short for short, full in SHORT_NAMES.items() if model == full), model)
