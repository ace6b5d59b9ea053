"""How an image is sized, mirrored and cropped before it is encoded."""

import math
from dataclasses import dataclass
from functools import cached_property

from PIL import Image, ImageOps

from dreamtune.data.examples import Example
from dreamtune.data.images import Size, decode, mask_levels, to_srgb
from dreamtune.settings import Concept

RANDOM_CROPS = 9  # evenly spaced along the long side; a finite set is what lets them be cached
VERSION = 1  # part of every cache key: raise it when the same view would give other pixels


@dataclass(frozen=True, slots=True)
class View:
    """The image is scaled to cover `size`, mirrored if `flip`, then cut at `left` and `top`."""

    example: Example
    size: Size
    left: int
    top: int
    flip: bool
    interpolation: str
    background: str

    def recipe(self) -> tuple[object, ...]:
        return (
            VERSION,
            self.example.digest,
            self.size,
            self.left,
            self.top,
            self.flip,
            self.interpolation,
            self.background,
        )

    def render(self) -> Image.Image:
        return self._framed(to_srgb(self._decoded(self.example.read()), self.background), self.interpolation)

    def mask(self, stride: int) -> Image.Image:
        """How much of each latent lies inside the mask file, or else is opaque."""
        image = self._decoded((file := self.example.read_mask()) or self.example.read())
        levels = mask_levels(image) if file else image.convert("RGBA").getchannel("A")
        return self._framed(levels, "box").convert("F").reduce(stride)

    def _decoded(self, content: bytes) -> Image.Image:
        """Twice the final size leaves the filter enough to work with."""
        return decode(content, 2 * min(covering(self.example.size, self.size)))[0]

    def _framed(self, image: Image.Image, interpolation: str) -> Image.Image:
        scaled = covering(self.example.size, self.size)
        if interpolation == "area":  # averaging areas can only shrink
            interpolation = "box" if scaled[0] < image.width else "lanczos"
        image = image.resize(scaled, Image.Resampling[interpolation.upper()])
        image = ImageOps.mirror(image) if self.flip else image
        return image.crop((self.left, self.top, self.left + self.size[0], self.top + self.size[1]))


def on_grid(width: int, height: int | None, stride: int) -> Size:
    """The nearest size that a model can take, downwards. Without a height it is a square."""
    return width // stride * stride, (height or width) // stride * stride


def covering(image: Size, frame: Size) -> Size:
    scale = max(frame[0] / image[0], frame[1] / image[1])
    return round(image[0] * scale), round(image[1] * scale)


@dataclass(frozen=True)
class Framing:
    size: Size
    stride: int  # pixels to a latent
    concept: Concept

    @cached_property
    def step(self) -> int:
        """64 from 512 px up."""
        wanted = self.concept.bucket_step or min(64, min(self.size) // 8)
        return max(self.stride, wanted // self.stride * self.stride)

    @cached_property
    def buckets(self) -> list[Size]:
        """For each width the greatest height within the pixel budget, both ways up. By default from 1:4 to 4:1."""
        area, step, shapes = math.prod(self.size), self.step, [self.size]
        least = math.ceil((self.concept.bucket_min or math.sqrt(area) / 2) / step) * step
        most = int(self.concept.bucket_max or 2 * math.sqrt(area)) // step * step
        for width in range(least, most + 1, step):
            if (height := min(most, area // width // step * step)) >= least:
                shapes += [(width, height), (height, width)]
        return shapes

    def bucket(self, image: Size) -> Size:
        if "bucket" not in self.concept.crop:
            return self.size
        if self.concept.keep_small and math.prod(image) < math.prod(self.size):
            width, height = (max(self.step, side // self.step * self.step) for side in image)
            return width, height
        return min(self.buckets, key=lambda shape: abs(math.log(shape[0] * image[1] / (shape[1] * image[0]))))

    def views(self, example: Example) -> list[View]:
        """Every way in which training may see this image, all equally likely."""
        size, concept = self.bucket(example.size), self.concept
        width, height = covering(example.size, size)
        places = [i / (RANDOM_CROPS - 1) for i in range(RANDOM_CROPS)] if "random" in concept.crop else [0.5]
        offsets = [(round(place * (width - size[0])), round(place * (height - size[1]))) for place in places]
        flips = (False, True) if concept.flip else (False,)
        return [
            View(example, size, *offset, flip, concept.interpolation, concept.background)
            for offset in offsets
            for flip in flips
        ]

    def typical_view(self, example: Example) -> View:
        """Unmirrored, and from the middle."""
        views = [view for view in self.views(example) if not view.flip]
        return views[len(views) // 2]
