"""Whether the defaults learn: the miniature is taught five characters, each from five images and one prompt.

python -m benchmarks.learning [--sheet FILE.png]

Images are generated at the demo's guidance, which suits the miniature, and again at the default of `sample`.
It exits with status 1 if a character is in fewer than 12 of its 16 images, or if the judge accepts a wrong image.
"""

import sys
from collections.abc import Iterable
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image

import dreamtune
from benchmarks.command_line import argument_parser, print_header, print_row
from dreamtune.api.demo import GUIDANCE, POSES
from dreamtune.data.sheets import sheet
from dreamtune.miniature.drawing import CHARACTER, COLOURS, Canvas, Creature
from dreamtune.training.previews import Previews

PROMPT = "a sks creature"
COUNT = 16
ENOUGH = 12
# No body has a colour that the model has a word for, and no trim has that of a training background.
CHARACTERS = {
    "teal, red ears": CHARACTER,
    "brown, yellow horns": Creature("square", (130, 75, 30), "horns", COLOURS["yellow"], COLOURS["white"]),
    "lime, purple hat": Creature("circle", (160, 235, 40), "hat", COLOURS["purple"], COLOURS["black"]),
    "magenta, green feet": Creature("square", (225, 30, 170), "feet", COLOURS["green"], COLOURS["white"]),
    "navy, red wings": Creature("circle", (20, 30, 120), "wings", COLOURS["red"], COLOURS["white"]),
}
# The VAE tints and blurs small parts. With these limits its copies of the training images pass, and near misses fail.
TOLERANCE = 80  # a distance in RGB, less than that between any two colours used here
MIN_PART_SHARE = 0.6  # of each part's pixels must have that part's colour
MAX_BACKGROUND_SHARE = 0.05  # of the background may have the colour of the body or the trim
QUIET = dreamtune.Reporter()


def portrait(creature: Creature, background: tuple[int, int, int], pose: tuple[float, float, float]) -> Image.Image:
    canvas = Canvas(background, *pose)
    creature.draw(canvas)
    return canvas.image()


@cache
def stencils(body: str, trim: str) -> np.ndarray:
    """Masks of shape (poses, parts, pixels). The parts are background, body, trim and eyes, without their edges."""
    marks = [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)]
    marked = Creature(body, marks[1], trim, marks[2], marks[3])
    poses = product(np.linspace(0.42, 0.58, 11), np.linspace(0.44, 0.6, 11), np.linspace(0.24, 0.32, 5))
    pixels = np.stack([np.asarray(portrait(marked, marks[0], pose)).reshape(-1, 3) for pose in poses])
    return np.stack([(pixels == mark).all(axis=-1) for mark in marks], axis=1)


def shows(image: Image.Image, creature: Creature) -> bool:
    """Whether, in some pose, its body, trim and eyes all have their colours, and the background has neither.

    It goes by colour and place, so it does not tell a round body from a square one.
    """
    pixels = np.asarray(image, dtype=float).reshape(-1, 3)
    colours = (creature.colour, creature.trim_colour, creature.eye_colour)
    body, trim, eyes = (np.linalg.norm(pixels - colour, axis=-1) < TOLERANCE for colour in colours)
    masks = stencils(creature.body, creature.trim)
    # For each part, the pixels that count: stray colour in the background, and the right colour elsewhere.
    counted = np.stack([body | trim, body, trim, eyes])
    shares = (masks & counted).sum(axis=-1) / masks.sum(axis=-1)  # (poses, parts)
    background_is_clear = shares[:, 0] <= MAX_BACKGROUND_SHARE
    parts_are_coloured = shares[:, 1:].min(axis=1) >= MIN_PART_SHARE
    return bool((background_is_clear & parts_are_coloured).any())


def matches(images: Iterable[Image.Image], creature: Creature) -> int:
    return sum(shows(image, creature) for image in images)


def teach(creature: Creature, folder: Path) -> tuple[Path, float]:
    """The folder of a run that was given only data, prompt and model, and its previews' share of the process time."""
    photos = folder / "photos"
    photos.mkdir(parents=True)
    for background, pose in POSES.items():
        portrait(creature, COLOURS[background], pose).save(photos / f"{background}.png")
    generate_previews = Previews.generate
    seconds = []

    def timed(*arguments: Any) -> None:
        began = process_time()
        generate_previews(*arguments)
        seconds.append(process_time() - began)

    began = process_time()
    with patch.object(Previews, "generate", timed):
        run = dreamtune.train(photos, prompt=PROMPT, model="miniature", output=folder / "run", reporter=QUIET)
    return run, sum(seconds) / (process_time() - began)


def generate(source: str | Path, folder: Path, guidance: float | None = GUIDANCE) -> list[Image.Image]:
    """The images of the training prompt from the first seeds."""
    files = dreamtune.sample(source, prompt=PROMPT, count=COUNT, guidance=guidance, output=folder, reporter=QUIET)
    return [Image.open(file).convert("RGB") for file in files]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--sheet", type=Path, help="save all the images in this file")
    args = parser.parse_args()
    learnt = {}
    at_default_guidance = {}
    preview_shares = {}
    with TemporaryDirectory() as scratch:
        base = generate("miniature", Path(scratch, "base"))
        for name, creature in CHARACTERS.items():
            run, preview_shares[name] = teach(creature, Path(scratch, name))
            learnt[name] = generate(run, run / "generated")
            at_default_guidance[name] = generate(run, run / "generated", guidance=None)
    if args.sheet:
        rows = [("base model", base), *learnt.items()]
        rows += [(f"{name}, guidance 7.5", images) for name, images in at_default_guidance.items()]
        sheet(rows, 96, COUNT).save(args.sheet)
    print_header("Character", f"Of {COUNT}", "At guidance 7.5", "Base model", "The other LoRAs", "Time in previews")
    passed = True
    for name, creature in CHARACTERS.items():
        hits = matches(learnt[name], creature)
        base_hits = matches(base, creature)
        other_hits = sum(matches(images, creature) for other, images in learnt.items() if other != name)
        print_row(
            name,
            hits,
            matches(at_default_guidance[name], creature),
            base_hits,
            other_hits,
            f"{preview_shares[name]:.1%}",
        )
        if hits < ENOUGH or base_hits or other_hits:
            passed = False
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
