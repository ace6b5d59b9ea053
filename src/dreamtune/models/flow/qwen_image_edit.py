"""Qwen-Image-Edit 2509 and 2511. Qwen-Image's class already gives references to the transformer."""

import math
from collections.abc import Sequence

from PIL import Image
from torch import Tensor

from dreamtune.data.images import Size
from dreamtune.models.flow.qwen_image import CLOSING, QwenImage

OPENING = (
    "<|im_start|>system\nDescribe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. Generate a new image "
    "that meets the user's requirements while maintaining consistency with the original input where appropriate."
    "<|im_end|>\n<|im_start|>user\n"
)
IMAGE_TOKEN = "<|image_pad|>"
ENCODER_PIXELS = 384 * 384  # of a reference, as the text encoder sees it


class QwenImageEdit(QwenImage):
    opening_tokens = 64

    def chat_ids(self, text: str, references: Sequence[Size]) -> list[int]:
        processor = self.image_processor
        chat = OPENING
        for number, size in enumerate(references, start=1):
            width, height = _encoder_size(size)
            tokens = processor.get_number_of_image_patches(height, width, {}) // processor.merge_size**2
            chat += f"Picture {number}: <|vision_start|>{IMAGE_TOKEN * tokens}<|vision_end|>"
        return self._ids(chat + text + CLOSING)

    def image_inputs(self, references: Sequence[Image.Image], ids: Tensor) -> dict[str, Tensor]:
        if not references:
            return {}
        resized = [image.resize(_encoder_size(image.size), Image.Resampling.LANCZOS) for image in references]
        # Unless it is told which tokens are an image's, transformers 5 puts them in a line, not on the grid that the
        # model was trained with. diffusers 0.44 does not tell it.
        is_image = ids == self.tokenizer.convert_tokens_to_ids(IMAGE_TOKEN)
        return {**self.image_processor(resized, return_tensors="pt"), "mm_token_type_ids": is_image.int()}


def _encoder_size(size: Size) -> Size:
    """Returns the size of about `ENCODER_PIXELS` with the same proportions, in multiples of 32."""
    ratio = size[0] / size[1]
    width = math.sqrt(ENCODER_PIXELS * ratio)
    return round(width / 32) * 32, round(width / ratio / 32) * 32
