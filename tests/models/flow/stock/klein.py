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

    def text(self, prompt, references=()):
        return {"text": self.pipeline.encode_prompt(prompt)[0]}

    def latents(self, pixels):
        return self.pipeline._encode_vae_image(pixels, None)

    def velocity(self, noisy, time, prompt, references=()):
        pipeline = self.pipeline
        with torch.no_grad():
            text, text_ids = pipeline.encode_prompt(prompt)
        ids = pipeline._prepare_latent_ids(noisy)
        tokens, all_ids = pipeline._pack_latents(noisy), ids
        if references:
            pixels = [pipeline.image_processor.preprocess(image) for image in references]
            with torch.no_grad():
                clean, clean_ids = pipeline.prepare_image_latents(pixels, 1, None, "cpu", torch.float32)
            tokens, all_ids = torch.cat([tokens, clean], dim=1), torch.cat([ids, clean_ids], dim=1)
        tokens = pipeline.transformer(tokens, text, time, all_ids, text_ids).sample
        return pipeline._unpack_latents_with_ids(tokens[:, : ids.shape[1]], ids)

    def image(self, prompt, *, steps, guidance, size, seed, references=()):
        return self.pipeline(
            image=list(references) or None,
            prompt=prompt,
            num_inference_steps=steps,
            guidance_scale=guidance,
            width=size[0],
            height=size[1],
            generator=torch.Generator().manual_seed(seed),
        ).images[0]
