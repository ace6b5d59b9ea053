"""How an image is sized, mirrored and cropped before it is encoded."""

import math
from dataclasses import dataclass
from functools import cached_property

from PIL import Image, ImageOps

from dreamtune.data.examples import Example
from dreamtune.data.images import Size, decode, to_srgb
from dreamtune.settings import Crop

RANDOM_CROPS = 9  # evenly spaced along the long side; a finite set is what lets them be cached
VERSION = 1  # part of every cache key: raise it when the same view would give other pixels


@dataclass(frozen=True)
class View:
    """The image is scaled to cover `size`, mirrored if `flip`, then cut at `left` and `top`."""

    example: Example
    size: Size
    left: int
    top: int
    flip: bool

    def recipe(self) -> tuple[object, ...]:
        return VERSION, self.example.digest, self.size, self.left, self.top, self.flip

    def render(self) -> Image.Image:
        scaled = covering(self.example.size, self.size)
        # Twice the final size leaves the filter enough to work with.
        image = to_srgb(decode(self.example.read(), 2 * min(scaled))[0]).resize(scaled, Image.Resampling.LANCZOS)
        image = ImageOps.mirror(image) if self.flip else image
        return image.crop((self.left, self.top, self.left + self.size[0], self.top + self.size[1]))


def covering(image: Size, frame: Size) -> Size:
    scale = max(frame[0] / image[0], frame[1] / image[1])
    return round(image[0] * scale), round(image[1] * scale)


@dataclass(frozen=True)
class Framing:
    resolution: int
    stride: int  # pixels to a latent
    crop: Crop = "bucket"
    flip: bool = False

    @cached_property
    def buckets(self) -> list[Size]:
        """Shapes from 1:4 to 4:1 with no more pixels than the square. Sides are multiples of 64 from 512 px up."""
        side = self.resolution
        shapes = [(side, side)]
        if self.crop == "bucket":
            step = max(self.stride, min(64, side // 8) // self.stride * self.stride)
            for short in range(math.ceil(side / 2 / step) * step, side, step):
                long = side * side // short // step * step
                shapes += [(short, long), (long, short)] if long > short else []
        return shapes

    def bucket(self, image: Size) -> Size:
        return min(self.buckets, key=lambda shape: abs(math.log(shape[0] * image[1] / (shape[1] * image[0]))))

    def views(self, example: Example) -> list[View]:
        """Every way in which training may see this image, all equally likely."""
        size = self.bucket(example.size)
        width, height = covering(example.size, size)
        places = [i / (RANDOM_CROPS - 1) for i in range(RANDOM_CROPS)] if self.crop == "random" else [0.5]
        return [
            View(example, size, round(place * (width - size[0])), round(place * (height - size[1])), flip)
            for place in places
            for flip in ((False, True) if self.flip else (False,))
        ]
