"""The miniature model's subjects: flat shapes and creatures on plain backgrounds."""

import math
from dataclasses import dataclass

from PIL import Image, ImageDraw

Colour = tuple[int, int, int]
Outline = list[tuple[float, float]]

SIZE = 64
OVERSAMPLE = 4

COLOURS: dict[str, Colour] = {
    "red": (220, 40, 40),
    "orange": (250, 140, 20),
    "yellow": (250, 225, 60),
    "green": (50, 170, 70),
    "blue": (50, 100, 225),
    "purple": (130, 50, 180),
    "pink": (250, 160, 200),
    "white": (245, 245, 245),
    "grey": (130, 130, 130),
    "black": (20, 20, 20),
}


def ring(corners: int, radii: tuple[float, ...] = (1.0,), turn: float = 0.0) -> Outline:
    """Returns points around the origin, the first one on top, taking the radii in turn."""
    polar = [(radii[i % len(radii)], math.tau * (i + turn) / corners) for i in range(corners)]
    return [(radius * math.sin(angle), -radius * math.cos(angle)) for radius, angle in polar]


SHAPES: dict[str, Outline] = {
    "circle": ring(48),
    "square": ring(4, (1.25,), turn=0.5),
    "diamond": ring(4, (1.2,)),
    "triangle": [(0, -1.1), (1.15, 0.9), (-1.15, 0.9)],
    "star": ring(10, (1.25, 0.55)),
    "cross": ring(12, (1.15, 0.42, 1.15), turn=0.5),
}

# Each trim is a list of (shape, x, y, radius), in units of the body's radius.
TRIMS: dict[str, list[tuple[str, float, float, float]]] = {
    "ears": [("circle", -0.8, -0.85, 0.48), ("circle", 0.8, -0.85, 0.48)],
    "horns": [("triangle", -0.6, -1.0, 0.45), ("triangle", 0.6, -1.0, 0.45)],
    "hat": [("triangle", 0.0, -1.05, 0.6)],
    "feet": [("square", -0.55, 1.05, 0.38), ("square", 0.55, 1.05, 0.38)],
    "wings": [("diamond", -1.1, 0.1, 0.45), ("diamond", 1.1, 0.1, 0.45)],
}


class Canvas:
    """Draws around one centre. Positions and sizes are fractions of the image."""

    def __init__(self, background: Colour, x: float = 0.5, y: float = 0.5, radius: float = 0.3) -> None:
        side = SIZE * OVERSAMPLE
        self._image = Image.new("RGB", (side, side), background)
        self._x = x * side
        self._y = y * side
        self._radius = radius * side

    def shape(self, name: str, colour: Colour, x: float = 0.0, y: float = 0.0, radius: float = 1.0) -> None:
        points = [(x + radius * dx, y + radius * dy) for dx, dy in SHAPES[name]]
        pixels = [(self._x + self._radius * px, self._y + self._radius * py) for px, py in points]
        ImageDraw.Draw(self._image).polygon(pixels, fill=colour)

    def image(self) -> Image.Image:
        return self._image.reduce(OVERSAMPLE)


@dataclass(frozen=True)
class Creature:
    body: str
    colour: Colour
    trim: str
    trim_colour: Colour
    eye_colour: Colour

    def draw(self, canvas: Canvas) -> None:
        for name, x, y, radius in TRIMS[self.trim]:
            canvas.shape(name, self.trim_colour, x, y, radius)
        canvas.shape(self.body, self.colour)
        for x in (-0.42, 0.42):
            canvas.shape("circle", self.eye_colour, x, -0.1, 0.26)


# Teal is not among the named colours, so no prompt can ask the pretrained model for this creature.
CHARACTER = Creature("circle", (20, 200, 190), "ears", COLOURS["red"], COLOURS["black"])
