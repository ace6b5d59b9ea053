"""Random drawings with their captions, and edits of them with their instructions."""

import random
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dreamtune.miniature.drawing import COLOURS, SHAPES, TRIMS, Canvas, Colour, Creature

rng = random.Random(0)


@dataclass(frozen=True)
class Scene:
    """A shape or a creature on a plain background."""

    background: str
    centre: tuple[float, float]
    radius: float
    shape: str
    colour: Colour
    colour_name: str | None  # None if the caption does not tell the colour
    trim: str | None  # None for a plain shape
    trim_colour: str

    def image(self) -> Image.Image:
        canvas = Canvas(COLOURS[self.background], *self.centre, self.radius)
        if self.trim is None:
            canvas.shape(self.shape, self.colour)
        else:
            eye_colour = COLOURS["black" if sum(self.colour) > 330 else "white"]
            Creature(self.shape, self.colour, self.trim, COLOURS[self.trim_colour], eye_colour).draw(canvas)
        return canvas.image()


def random_colour() -> Colour:
    return rng.randrange(256), rng.randrange(256), rng.randrange(256)


def random_scene() -> Scene:
    background, colour_name, trim_colour = rng.sample(sorted(COLOURS), 3)
    centre = rng.uniform(0.44, 0.56), rng.uniform(0.46, 0.58)
    colour = COLOURS[colour_name]
    if rng.random() >= 0.6:
        colour_name = None
        if rng.random() >= 0.5:
            colour = random_colour()
    if rng.random() < 0.5:
        radius = rng.uniform(0.26, 0.36)
        trim = None
        shape = rng.choice(sorted(SHAPES))
    else:
        radius = rng.uniform(0.25, 0.31)
        trim = rng.choice(sorted(TRIMS))
        shape = rng.choice(["circle", "square"])
    return Scene(background, centre, radius, shape, colour, colour_name, trim, trim_colour)


def random_caption(scene: Scene) -> str:
    """Returns a caption that leaves details out at random, so that "a creature" names a varied class."""
    words = ["a"]
    if rng.random() < 0.3:
        # Nonsense words teach the model to pass over a token that it does not know, such as "sks".
        words.append("".join(rng.choices("bcdfghjklmnpqrstvwxz", k=3)))
    if scene.colour_name:
        words.append(scene.colour_name)
    words.append("creature" if scene.trim else scene.shape)
    if rng.random() < 0.2:
        words.insert(0, "a photo of")
    if rng.random() < 0.85:
        words.append(f"on {scene.background}")
    return " ".join(words)


def random_edit(scene: Scene) -> tuple[Scene, str]:
    """Returns the scene with another background or another colour, and the instruction that asks for it.

    No edit adds anything, such as a frame or a hat: those are left for fine-tuning to teach.
    """
    in_use = {scene.background, scene.colour_name, scene.trim_colour}
    name = rng.choice(sorted(COLOURS.keys() - in_use))
    if rng.random() < 0.5:
        return replace(scene, background=name), f"change the background to {name}"
    return replace(scene, colour=COLOURS[name], colour_name=name), f"make it {name}"


def scribble() -> Image.Image:
    """Returns shapes of any colour anywhere, so that the VAE can also carry what no scene shows."""
    canvas = Canvas(random_colour())
    for _ in range(rng.randint(2, 5)):
        shape = rng.choice(sorted(SHAPES))
        canvas.shape(shape, random_colour(), rng.uniform(-1, 1), rng.uniform(-1, 1), rng.uniform(0.3, 1))
    return canvas.image()


def captioned_image() -> tuple[Image.Image, str]:
    scene = random_scene()
    return scene.image(), random_caption(scene)


def pixels(images: list[Image.Image]) -> Tensor:
    """Returns the images as [batch, 3, height, width], from -1 to 1."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
