import torch
from diffusers import FlowMatchEulerDiscreteScheduler, Flux2KleinPipeline, Flux2Transformer2DModel

from tests.models.flow.stock import Stock
from tests.models.flow.stock.parts import flux2_vae, qwen3, qwen_tokenizer, unsettled


class Oracle(Stock):
    layers = (
        *("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"),
        *("linear_in", "linear_out", "to_qkv_mlp_proj", "single_transformer_blocks.0.attn.to_out"),
    )

    @classmethod
    def build(cls, folder):
        transformer = Flux2Transformer2DModel(
            in_channels=8,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=24,
            axes_dims_rope=(4, 4, 4, 4),
            guidance_embeds=False,
        )
        Flux2KleinPipeline(
            FlowMatchEulerDiscreteScheduler(shift=3, use_dynamic_shifting=True),
            unsettled(flux2_vae()),
            unsettled(qwen3(layers=29)),
            qwen_tokenizer(),
            unsettled(transformer),
        ).save_pretrained(folder)

    def text(self, prompt):
        return {"text": self.pipeline.encode_prompt(prompt)[0]}

    def latents(self, pixels):
        return self.pipeline._encode_vae_image(pixels, None)

    def velocity(self, noisy, time, prompt):
        pipeline = self.pipeline
        with torch.no_grad():
            text, text_ids = pipeline.encode_prompt(prompt)
        ids = pipeline._prepare_latent_ids(noisy)
        tokens = pipeline.transformer(pipeline._pack_latents(noisy), text, time, ids, text_ids).sample
        return pipeline._unpack_latents_with_ids(tokens, ids)

    def image(self, prompt, *, steps, guidance, size, seed):
        return self.pipeline(
            prompt=prompt,
            num_inference_steps=steps,
            guidance_scale=guidance,
            width=size[0],
            height=size[1],
            generator=torch.Generator().manual_seed(seed),
        ).images[0]
