import torch
from diffusers import FlowMatchEulerDiscreteScheduler, Krea2Pipeline, Krea2Transformer2DModel

from tests.models.flow.stock import Stock
from tests.models.flow.stock.parts import qwen3_vl, qwen_latents, qwen_tokenizer, qwen_vae, unmasked, unsettled


class Oracle(Stock):
    layers = ("to_q", "to_k", "to_v", "to_gate", "to_out.0", "ff.gate", "ff.up", "ff.down")

    @classmethod
    def build(cls, folder):
        transformer = Krea2Transformer2DModel(
            in_channels=16,
            num_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            num_key_value_heads=1,
            intermediate_size=48,
            text_hidden_dim=8,
            num_text_layers=3,
            text_num_attention_heads=2,
            text_num_key_value_heads=2,
            text_intermediate_size=16,
            num_layerwise_text_blocks=1,
            num_refiner_text_blocks=1,
            axes_dims_rope=(4, 6, 6),
        )
        Krea2Pipeline(
            FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, max_image_seq_len=6400),
            unsettled(qwen_vae()),
            unsettled(qwen3_vl(layers=6)),
            qwen_tokenizer(),
            unsettled(transformer),
            text_encoder_select_layers=(1, 3, 5),
        ).save_pretrained(folder)

    def text(self, prompt):
        text, mask = self.pipeline.encode_prompt(prompt)
        return {"text": text[:, mask[0]]}

    def comparable(self, encoded):
        return unmasked(encoded)

    def latents(self, pixels):
        return qwen_latents(self.pipeline.vae, pixels)

    def velocity(self, noisy, time, prompt):
        pipeline = self.pipeline
        with torch.no_grad():
            text, mask = pipeline.encode_prompt(prompt)
        _, _, height, width = noisy.shape
        ids = pipeline.prepare_position_ids(text.shape[1], height // 2, width // 2, noisy.device)
        packed = pipeline._pack_latents(noisy.contiguous(), *noisy.shape)
        tokens = pipeline.transformer(packed, text, time, ids, mask).sample
        return pipeline._unpack_latents(tokens, 8 * height, 8 * width)[:, :, 0]

    def image(self, prompt, *, steps, guidance, size, seed):
        return self.pipeline(
            prompt=prompt,
            num_inference_steps=steps,
            guidance_scale=guidance - 1,
            width=size[0],
            height=size[1],
            generator=torch.Generator().manual_seed(seed),
        ).images[0]
