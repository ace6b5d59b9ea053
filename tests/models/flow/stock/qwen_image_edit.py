import json
import math
from unittest.mock import patch

import torch
from diffusers import QwenImageEditPlusPipeline, QwenImagePipeline
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit_plus as edit_plus
from transformers import Qwen2VLImageProcessorPil, Qwen2VLProcessor

from tests.models.flow.stock import qwen_image
from tests.models.flow.stock.parts import VISION_TOKEN_IDS, qwen_tokenizer


class _StillsProcessor(Qwen2VLProcessor):
    """Does without the processor of videos, which needs torchvision."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]

    def __init__(self, image_processor, tokenizer):
        super().__init__(image_processor, tokenizer)


def _mark_image_tokens(encoder, args, inputs):
    """transformers 4 found them by itself, and the pipeline still counts on that."""
    return args, inputs | {"mm_token_type_ids": (inputs["input_ids"] == VISION_TOKEN_IDS["image_token_id"]).int()}


class Oracle(qwen_image.Oracle):
    @classmethod
    def build(cls, folder):
        """As 2511. 2509 lacks `zero_cond_t`."""
        QwenImageEditPlusPipeline(**qwen_image.components(zero_cond_t=True), processor=None).save_pretrained(folder)
        Qwen2VLImageProcessorPil().save_pretrained(folder / "processor")
        qwen_tokenizer().save_pretrained(folder / "processor")
        index = folder / "model_index.json"
        index.write_text(
            json.dumps(json.loads(index.read_text()) | {"processor": ["transformers", "Qwen2VLProcessor"]})
        )

    def __init__(self, folder):
        processor = _StillsProcessor(Qwen2VLImageProcessorPil.from_pretrained(folder / "processor"), qwen_tokenizer())
        self.pipeline = QwenImageEditPlusPipeline.from_pretrained(folder, processor=processor, dtype=torch.float32)
        self.pipeline.set_progress_bar_config(disable=True)
        self.pipeline.text_encoder.register_forward_pre_hook(_mark_image_tokens, with_kwargs=True)

    def text(self, prompt, references=()):
        seen = []
        for image in references:
            width, height = edit_plus.calculate_dimensions(edit_plus.CONDITION_IMAGE_SIZE, image.width / image.height)
            seen.append(self.pipeline.image_processor.resize(image, height, width))
        return {"text": self.pipeline.encode_prompt(prompt, seen or None)[0]}

    def velocity(self, noisy, time, prompt, references=()):
        with torch.no_grad():
            text = self.text(prompt, references)["text"]
            latents = [self.latents(self.pipeline.image_processor.preprocess(image)) for image in references]
        return self.predict([noisy, *latents], time, text)

    def image(self, prompt, *, references=(), **options):
        if references:
            with patch.object(edit_plus, "VAE_IMAGE_SIZE", math.prod(references[0].size)):
                return super().image(prompt, image=list(references), **options)
        # Its own pipeline needs a reference. Qwen-Image's is the same without one, but for the template.
        plain = QwenImagePipeline(
            **{name: part for name, part in self.pipeline.components.items() if name != "processor"}
        )
        plain.prompt_template_encode = self.pipeline.prompt_template_encode
        plain.prompt_template_encode_start_idx = self.pipeline.prompt_template_encode_start_idx
        plain.set_progress_bar_config(disable=True)
        with patch.object(self, "pipeline", plain):
            return super().image(prompt, **options)
