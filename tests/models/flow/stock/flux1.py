import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from transformers import CLIPTextModel

from tests.models.flow.stock import Stock
from tests.models.flow.stock.parts import shifted_latents, shifted_vae, unsettled
from tests.models.flow.stock.t5_and_clip import T5_WIDTH, clip, clip_tokenizer, t5, t5_tokenizer


class Oracle(Stock):
    layers = (
        *("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"),
        *("net.0.proj", "net.2", "proj_mlp", "single_transformer_blocks.0.proj_out"),
    )

    @classmethod
    def build(cls, folder, *, schnell=False):
        transformer = FluxTransformer2DModel(
            in_channels=12,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=T5_WIDTH,
            pooled_projection_dim=8,
            axes_dims_rope=(4, 6, 6),
            guidance_embeds=not schnell,
        )
        FluxPipeline(
            FlowMatchEulerDiscreteScheduler(shift=1 if schnell else 3, use_dynamic_shifting=not schnell),
            unsettled(shifted_vae()),
            clip(CLIPTextModel, 8),
            clip_tokenizer(),
            t5(),
            t5_tokenizer(),
            unsettled(transformer),
        ).save_pretrained(folder)

    def text(self, prompt):
        text, pooled, _ = self.pipeline.encode_prompt(prompt)
        return {"text": text, "pooled": pooled}

    def latents(self, pixels):
        return shifted_latents(self.pipeline.vae, pixels)

    def velocity(self, noisy, time, prompt):
        pipeline = self.pipeline
        with torch.no_grad():
            text, pooled, text_ids = pipeline.encode_prompt(prompt)
        _, _, height, width = noisy.shape
        ids = pipeline._prepare_latent_image_ids(1, height // 2, width // 2, "cpu", torch.float32)
        packed = pipeline._pack_latents(noisy, *noisy.shape)
        tokens = self.transformer(packed, text, pooled, time, ids, text_ids, guidance=torch.ones(1)).sample
        return pipeline._unpack_latents(tokens, 8 * height, 8 * width, 8)

    def image(self, prompt, *, steps, guidance, size, seed, **more):
        return self.pipeline(
            prompt=prompt,
            negative_prompt="",
            num_inference_steps=steps,
            true_cfg_scale=guidance,
            width=size[0],
            height=size[1],
            generator=torch.Generator().manual_seed(seed),
            **more,
        ).images[0]
