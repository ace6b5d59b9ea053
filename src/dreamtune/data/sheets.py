"""Rows of images under headings, in one image."""

from collections.abc import Sequence
from typing import TypeVar

from PIL import Image, ImageDraw, ImageFont, ImageOps

T = TypeVar("T")

GAP, HEADING = 8, 30


def spaced(items: Sequence[T], most: int) -> list[T]:
    """No more than `most` of them, evenly spread from the first to the last."""
    number = min(most, len(items))
    return [items[place * (len(items) - 1) // max(1, number - 1)] for place in range(number)]


def sheet(sections: Sequence[tuple[str, Sequence[Image.Image]]], cell: int, columns: int) -> Image.Image:
    pitch = cell + GAP
    heights = [HEADING + -(-len(pictures) // columns) * pitch for _, pictures in sections]
    page, top = Image.new("RGB", (GAP + columns * pitch, sum(heights)), (228, 228, 228)), 0
    for (heading, pictures), height in zip(sections, heights, strict=True):
        ImageDraw.Draw(page).text((GAP, top + GAP), heading, "black", ImageFont.load_default(16))
        for index, picture in enumerate(pictures):
            row, column = divmod(index, columns)
            fitted = ImageOps.contain(picture, (cell, cell), Image.Resampling.LANCZOS)
            x, y = GAP + column * pitch, top + HEADING + row * pitch
            page.paste(fitted, (x + (cell - fitted.width) // 2, y + (cell - fitted.height) // 2))
        top += height
    return page
