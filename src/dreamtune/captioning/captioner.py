"""Describes images with a transformers model: a plain captioner such as BLIP, or one that chats."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from dreamtune.errors import DreamtuneError
from dreamtune.hub.pretrained import load_image_processor, load_tokenizer, load_weights
from dreamtune.hub.silence import quiet
from dreamtune.runtime.device import Runtime
from dreamtune.settings.caption import CaptionSettings

INSTRUCTION = "Describe this image in one short sentence."


class Captioner:
    def __init__(self, folder: Path, settings: CaptionSettings, runtime: Runtime) -> None:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self._settings = settings
        self._tokenizer = load_tokenizer(folder)
        self._image_processor = load_image_processor(folder)
        processor = AutoProcessor.from_pretrained(folder, padding_side="left", trust_remote_code=False)
        self._chat = processor if getattr(processor, "chat_template", None) else None
        if settings.instruction and not self._chat:
            raise DreamtuneError("it is no chat model, so it takes no --instruction.")
        self._network = load_weights(AutoModelForImageTextToText, folder, runtime.dtype).to(runtime.device)

    def describe(self, images: Sequence[Image.Image]) -> list[str]:
        """Returns a caption for each image."""
        network = self._network
        with quiet():
            inputs = self._inputs(images).to(network.device, network.dtype)
            tokens = network.generate(**inputs, max_new_tokens=self._settings.max_tokens, do_sample=False)
        if self._chat and not network.config.is_encoder_decoder:  # such a model repeats the question first
            tokens = tokens[:, inputs["input_ids"].shape[1] :]
        return list(self._tokenizer.batch_decode(tokens, skip_special_tokens=True))

    def _inputs(self, images: Sequence[Image.Image]) -> Any:
        if not self._chat:
            return self._image_processor(images=list(images), return_tensors="pt")
        question = [{"type": "image"}, {"type": "text", "text": self._settings.instruction or INSTRUCTION}]
        text = self._chat.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        one_each = [[image] for image in images]
        return self._chat(images=one_each, text=[text] * len(images), padding=True, return_tensors="pt")
