import math

import torch
from diffusers import (
    AutoencoderKLQwenImage21,
    FlowMatchEulerDiscreteScheduler,
    QwenImage21Pipeline,
    QwenImage21Transformer2DModel,
)
from transformers import Qwen3VLForConditionalGeneration

from tests.models.flow.stock import Stock
from tests.models.flow.stock.parts import qwen3_vl, qwen3_vl_processor, unmasked, unsettled


class Oracle(Stock):
    layers = ("to_q", "to_k", "to_v", "to_out.0", "img_mlp.proj", "img_mlp.gate_layer", "img_mlp.out")

    @classmethod
    def build(cls, folder):
        statistics = {"latents_mean": torch.randn(4).tolist(), "latents_std": (torch.rand(4) + 2).tolist()}
        vae = AutoencoderKLQwenImage21(4, 4, z_dim=4, dim_mult=[1, 2, 2, 2, 2], num_res_blocks=1, **statistics)
        transformer = QwenImage21Transformer2DModel(
            in_channels=4,
            out_channels=4,
            num_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            context_in_dim=8,
            axes_dims_rope=(4, 6, 6),
        )
        transformer.modulation[1].weight.data *= 10  # opens the gates
        pipeline = QwenImage21Pipeline(
            FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_shift=0.9, shift_terminal=0.02),
            unsettled(vae),
            unsettled(qwen3_vl(3, Qwen3VLForConditionalGeneration)),
            qwen3_vl_processor(),
            unsettled(transformer),
        )
        pipeline.register_to_config(processor=("transformers", "Qwen3VLProcessor"))
        pipeline.save_pretrained(folder)

    def __init__(self, folder):
        self.pipeline = QwenImage21Pipeline.from_pretrained(folder, processor=qwen3_vl_processor())
        self.pipeline.set_progress_bar_config(disable=True)

    def text(self, prompt, references=()):
        text, _, is_slot = self.pipeline.encode_prompt(prompt, list(references) or None)
        return {"text": text[~is_slot][None]}  # the transformer writes over the slots

    def comparable(self, encoded):
        return unmasked(encoded)

    def latents(self, pixels):
        opaque = torch.cat([pixels, torch.ones_like(pixels[:, :1])], dim=1)
        return self.pipeline._encode_vae_image(opaque[:, :, None], None)[:, :, 0]

    def velocity(self, noisy, time, prompt, references=()):
        pipeline = self.pipeline
        with torch.no_grad():
            text, _, is_slot = pipeline.encode_prompt(prompt, list(references) or None)
            images = [*(self.latents(pipeline.image_processor.preprocess(image)) for image in references), noisy]
        tokens = torch.cat([image.flatten(2).mT for image in images], dim=1)
        count = math.prod(noisy.shape[2:])
        is_slot = torch.cat([is_slot, is_slot.new_ones(1, count // 4)], dim=1)
        shapes = [[(1, *image.shape[2:]) for image in images]]
        return self.transformer(tokens, text, time, shapes, is_slot).sample[:, -count:].mT.reshape(noisy.shape)

    def image(self, prompt, *, steps, guidance, size, seed, references=()):
        rgba = self.pipeline(
            prompt=prompt,
            image=list(references) or None,
            output_resolution=math.sqrt(math.prod(references[0].size if references else size)),
            negative_prompt="" if guidance > 1 else None,
            true_cfg_scale=guidance,
            num_inference_steps=steps,
            width=size[0],
            height=size[1],
            generator=torch.Generator().manual_seed(seed),
            output_type="np",
        ).images
        colour, alpha = rgba[..., :3], rgba[..., 3:]
        return self.pipeline.numpy_to_pil(alpha * colour + (1 - alpha))[0]  # as it looks on white
