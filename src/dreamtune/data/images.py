"""Turns the bytes of a picture into what a viewer would show: upright, opaque, 8-bit sRGB."""

from contextlib import suppress
from io import BytesIO

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps

Size = tuple[int, int]  # width, height

EXTENSIONS = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".tif", ".tiff", ".bmp"}
BACKGROUND = "white"

pillow_heif.register_heif_opener()


def decode(content: bytes, short_side: int) -> tuple[Image.Image, Size]:
    """The picture and its full size. A large JPEG comes reduced, but with at least `short_side` pixels each way."""
    image = Image.open(BytesIO(content))
    width, height = image.size
    image.draft(None, (short_side, short_side))
    stored = image.size
    ImageOps.exif_transpose(image, in_place=True)
    return image, (width, height) if image.size == stored else (height, width)


def to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips deep grey to white instead of scaling it.
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray((np.asarray(image).clip(0, white) * (255 / white)).round().astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("L" if image.mode in ("1", "L", "LA") else "RGBA" if alpha else "RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers pass over a damaged profile too
            image = (
                ImageCms.profileToProfile(image, BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
                or image
            )
    image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, BACKGROUND), alpha) if alpha else image
