import string
from types import SimpleNamespace
from unittest.mock import patch

import torch
from diffusers import AnimaAutoBlocks, AnimaTextConditioner, CosmosTransformer3DModel, FlowMatchEulerDiscreteScheduler
from diffusers.models.transformers import transformer_cosmos
from transformers import T5Tokenizer

from tests.models.flow.stock.modular import ModularStock, save_modular
from tests.models.flow.stock.parts import qwen3, qwen_latents, qwen_tokenizer, qwen_vae, unsettled


def with_torchvision():
    """Stands in for the one function of it that Cosmos calls. dreamtune must do without, so this does not last."""

    def resize(mask, size, interpolation):
        return torch.nn.functional.interpolate(mask, size, mode=interpolation)

    modes = SimpleNamespace(NEAREST="nearest")
    transforms = SimpleNamespace(functional=SimpleNamespace(resize=resize), InterpolationMode=modes)
    return patch.object(transformer_cosmos, "transforms", transforms, create=True)


class Oracle(ModularStock):
    layers = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")

    @classmethod
    def build(cls, folder):
        pieces = ["<pad>", "</s>", "<unk>", "▁", "▁a", "▁dog", *string.ascii_lowercase]
        conditioner = AnimaTextConditioner(8, 16, 16, num_layers=1, num_attention_heads=2, target_vocab_size=32)
        transformer = CosmosTransformer3DModel(
            in_channels=4,
            out_channels=4,
            num_attention_heads=2,
            attention_head_dim=16,
            num_layers=2,
            text_embed_dim=16,
            adaln_lora_dim=4,
            rope_scale=(1, 4, 4),
            extra_pos_embed_type=None,
        )
        for block in transformer.transformer_blocks:
            block.attn2.to_v.weight.data *= 20  # or the text would be lost among its padding
        save_modular(
            AnimaAutoBlocks(),
            folder,
            transformer=unsettled(transformer),
            vae=unsettled(qwen_vae()),
            text_encoder=unsettled(qwen3(layers=2).model),
            text_conditioner=unsettled(conditioner),
            tokenizer=qwen_tokenizer(),
            t5_tokenizer=T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0),
            scheduler=FlowMatchEulerDiscreteScheduler(shift=3),
        )

    def run(self, prompt, **options):
        with with_torchvision():
            return super().run(prompt, **options)

    def latents(self, pixels):
        return qwen_latents(self.pipeline.vae, pixels)

    def velocity(self, noisy, time, prompt):
        state = self.run(prompt, size=(8 * noisy.shape[3], 8 * noisy.shape[2]))
        text, padding_mask = state.get("prompt_embeds"), state.get("padding_mask")
        with with_torchvision():
            return self.transformer(noisy[:, :, None], time, text, padding_mask=padding_mask).sample[:, :, 0]
