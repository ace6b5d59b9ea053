"""What each of diffusers' flow transformers is given in the stock loop: random inputs, shaped as its pipeline's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.timed_models import CAPTION_TOKENS
from benchmarks.workload import Workload
from dreamtune.models.flow.tokens import positions
from dreamtune.runtime.device import DTYPES

QWEN_TOKENS = CAPTION_TOKENS + 5  # with the closing of the chat
CHAT_TOKENS = CAPTION_TOKENS + 8  # with its opening too
REFERENCE_TOKENS = 14 * 14 + 6  # what a square reference adds to Qwen-Image-Edit's text

Predict = Callable[[Tensor, Tensor], Tensor]  # from noisy latents and times (batch,), the velocity
Task = tuple[Tensor, Predict]  # the clean latents, in the transformer's layout, and how it is called


class Inputs:
    """Has a method for each family, by its name."""

    def __init__(self, transformer: Any, workload: Workload) -> None:
        self._transformer = transformer
        self._config = transformer.config
        self._batch = workload.batch_size
        self._device = torch.device(workload.device)
        self._dtype = DTYPES[workload.precision]
        self._side = workload.resolution // 16  # in tokens
        self._tokens = self._side**2

    def klein(self, text_tokens: int = 512) -> Task:
        return self._random(self._tokens, 128), self._caller(
            encoder_hidden_states=self._random(text_tokens, self._config.joint_attention_dim),
            img_ids=self._positions(1, self._side, self._side, 1),
            txt_ids=self._positions(1, 1, 1, text_tokens),
        )

    def flux3(self) -> Task:
        return self.klein(text_tokens=80)

    def flux1(self) -> Task:
        return self._random(self._tokens, 64), self._caller(
            encoder_hidden_states=self._random(512, self._config.joint_attention_dim),
            pooled_projections=self._random(self._config.pooled_projection_dim),
            guidance=torch.ones(self._batch, device=self._device),
            img_ids=self._positions(1, self._side, self._side),
            txt_ids=torch.zeros(512, 3, device=self._device),
        )

    def krea2(self) -> Task:
        """Its pipeline pads every text to 512 tokens, and masks the padding."""
        text_positions = torch.zeros(512, 3, device=self._device)
        return self._random(self._tokens, 64), self._caller(
            encoder_hidden_states=self._random(512, self._config.num_text_layers, self._config.text_hidden_dim),
            encoder_attention_mask=(torch.arange(512, device=self._device) < QWEN_TOKENS).repeat(self._batch, 1),
            position_ids=torch.cat([text_positions, self._positions(1, self._side, self._side)]),
        )

    def qwen_image(self, text_tokens: int = QWEN_TOKENS, images: int = 1) -> Task:
        return self._random(self._tokens, 64), self._caller(
            encoder_hidden_states=self._random(text_tokens, self._config.joint_attention_dim),
            img_shapes=[[(1, self._side, self._side)] * images] * self._batch,
        )

    def qwen_image_edit(self) -> Task:
        latents, predict = self.qwen_image(QWEN_TOKENS + REFERENCE_TOKENS, images=2)
        reference = torch.randn_like(latents)
        return latents, lambda noisy, times: predict(torch.cat([noisy, reference], dim=1), times)[:, : self._tokens]

    def qwen_image_21(self) -> Task:
        slots = torch.arange(CHAT_TOKENS + self._tokens // 4, device=self._device)  # an image's hold four tokens each
        predict = self._caller(
            encoder_hidden_states=self._random(CHAT_TOKENS, self._config.context_in_dim),
            img_shapes=[[(1, self._side, self._side)]] * self._batch,
            img_mask=(slots >= CHAT_TOKENS).repeat(self._batch, 1),
        )
        return self._random(self._tokens, 64), lambda noisy, times: predict(noisy, times)[:, -self._tokens :]

    def sd35(self) -> Task:
        predict = self._caller(
            encoder_hidden_states=self._random(77 + 256, self._config.joint_attention_dim),
            pooled_projections=self._random(self._config.pooled_projection_dim),
        )
        return self._random(16, 2 * self._side, 2 * self._side), lambda noisy, times: predict(noisy, 1000 * times)

    def anima(self) -> Task:
        """The padding mask goes in as another mask, as the same channel of zeros, to do without torchvision."""
        self._transformer.register_to_config(concat_padding_mask=False)
        latents = self._random(16, 1, 2 * self._side, 2 * self._side)
        text = self._random(512, self._config.text_embed_dim)
        return latents, self._caller(encoder_hidden_states=text, condition_mask=torch.zeros_like(latents[:, :1]))

    def z_image(self) -> Task:
        texts = list(self._random(CHAT_TOKENS, self._config.cap_feat_dim))

        def predict(noisy: Tensor, times: Tensor) -> Tensor:
            return -torch.stack(self._transformer(list(noisy), 1 - times, texts, return_dict=False)[0])

        return self._random(16, 1, 2 * self._side, 2 * self._side), predict

    def _caller(self, **inputs: object) -> Predict:
        def predict(noisy: Tensor, times: Tensor) -> Tensor:
            return self._transformer(hidden_states=noisy, timestep=times, return_dict=False, **inputs)[0]

        return predict

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(self._batch, *shape, device=self._device, dtype=self._dtype)

    def _positions(self, *sizes: int) -> Tensor:
        return positions(self._device, *map(range, sizes))
