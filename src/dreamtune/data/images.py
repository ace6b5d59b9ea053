"""Turns the bytes of an image into what a viewer would show: upright, opaque, 8-bit sRGB."""

from contextlib import suppress
from io import BytesIO
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps

from dreamtune.errors import DreamtuneError

Size = tuple[int, int]  # width, height

EXTENSIONS = {
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".heic",
    ".heif",
    ".hif",
    ".tif",
    ".tiff",
    ".bmp",
}
# Judged by content, as downloads are often misnamed. Pillow's other formats include some that start a program.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
MOST_PIXELS, MOST_BYTES, MOST_ASPECT = 300_000_000, 10**9, 100

pillow_heif.register_heif_opener()
if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit is below what a 200-megapixel phone takes
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)


def read_image(path: Path) -> bytes:
    if not path.is_file():
        raise DreamtuneError("not a file, or a link that leads nowhere")
    if path.stat().st_size > MOST_BYTES:
        raise DreamtuneError(f"larger than the limit of {MOST_BYTES // 10**6:,} MB")
    return path.read_bytes()


def decode(content: bytes, short_side: int) -> tuple[Image.Image, Size]:
    """The image and its full size. A large JPEG comes reduced, but with at least `short_side` pixels each way."""
    image = Image.open(BytesIO(content), formats=FORMATS)
    width, height = image.size
    if width * height > MOST_PIXELS:
        raise DreamtuneError(f"{width}x{height} is more than the limit of {MOST_PIXELS // 10**6} megapixels")
    if not width * height or max(width, height) > MOST_ASPECT * min(width, height):
        raise DreamtuneError(f"{width}x{height} is thinner than the limit of 1:{MOST_ASPECT}")
    image.draft(None, (short_side, short_side))
    stored = image.size
    ImageOps.exif_transpose(image, in_place=True)
    return image, (width, height) if image.size == stored else (height, width)


def is_blank(image: Image.Image) -> bool:
    ranges = np.array(image.getextrema()).reshape(-1, 2)
    return bool(np.ptp(ranges, axis=1).max() <= (0 if image.mode in ("P", "F") else 2))


def to_srgb(image: Image.Image, background: str) -> Image.Image:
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
    return Image.composite(image, Image.new("RGB", image.size, background), alpha) if alpha else image


def mask_levels(mask: Image.Image) -> Image.Image:
    return to_srgb(mask, "black").convert("L")
