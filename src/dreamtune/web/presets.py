"""The plain choices on the form, as the options that they stand for."""

from dataclasses import dataclass, field
from typing import Any

from dreamtune.api.demo import RECIPE
from dreamtune.families.locate import SHORT_NAMES


@dataclass(frozen=True)
class Subject:
    title: str
    about: str
    noun: str
    prompt: str
    previews: tuple[str, ...]
    class_prompt: str = ""

    def options(self, word: str, noun: str) -> dict[str, Any]:
        noun = noun.strip() or self.noun
        words = {"it": f"{word.strip()} {noun}".strip(), "a_noun": f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"}
        return {
            "prompt": self.prompt.format(**words),
            "class_prompt": self.class_prompt.format(**words) or None,
            "sample_prompt": [text.format(**words) for text in self.previews],
            "sample_first": True,
        }


@dataclass(frozen=True)
class Base:
    title: str
    about: str
    resolution: int = 512  # only for showing the photos; training asks the model
    options: dict[str, Any] = field(default_factory=dict)


TRIGGER = "sks"
SUBJECTS = {
    "object": Subject(
        "An object or a pet",
        "3 to 10 photos, from different sides",
        "object",
        "a photo of {it}",
        ("a photo of {it}", "a photo of {it} on a beach", "a watercolour painting of {it}"),
    ),
    # Faces are where a model most needs class images, or everyone comes to look alike.
    "person": Subject(
        "A person",
        "10 to 20 photos, in varied light and clothes",
        "person",
        "a photo of {it}",
        ("a portrait photo of {it}", "a photo of {it} in a snowy forest", "an oil painting of {it}"),
        "a photo of {a_noun}",
    ),
    "style": Subject(
        "A style",
        "10 or more pictures of different things",
        "style",
        "a picture in {it}",
        ("a lighthouse in {it}", "a portrait of an old man in {it}", "a busy street in {it}"),
    ),
}
OTHER = "other"
BASES = {
    "sd15": Base("SD 1.5", "Quick, and the most widely used"),
    "sd21": Base("SD 2.1", "Pictures of 768 pixels", 768),
    "sdxl": Base("SDXL", "The finest pictures, and the slowest", 1024),
    "miniature": Base(
        "Miniature",
        "A toy to try things out, with no download",
        64,
        {name: value for name, value in RECIPE.items() if name != "model"},
    ),
    OTHER: Base("Another", "Your own file or folder, or a Hub model"),
}


def short_name(model: str) -> str:
    return next((short for short, full in SHORT_NAMES.items() if model == full), model)
