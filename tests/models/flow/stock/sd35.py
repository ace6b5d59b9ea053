import torch
from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel, StableDiffusion3Pipeline
from transformers import CLIPTextModelWithProjection

from tests.models.flow.stock import Stock
from tests.models.flow.stock.parts import shifted_latents, shifted_vae, unsettled
from tests.models.flow.stock.t5_and_clip import T5_WIDTH, clip, clip_tokenizer, t5, t5_tokenizer


class Oracle(Stock):
    layers = (
        *("to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj", "to_add_out", "net.0.proj", "net.2"),
        "transformer_blocks.0.attn.add_q_proj",  # the last block's has no effect
    )

    @classmethod
    def build(cls, folder, *, dual_attention_layers=(0,), qk_norm="rms_norm"):
        """The default is like Medium. Large has no dual attention, and SD 3 no norms of queries and keys either."""
        transformer = SD3Transformer2DModel(
            sample_size=8,
            in_channels=3,
            out_channels=3,
            num_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=T5_WIDTH,
            caption_projection_dim=32,
            pooled_projection_dim=20,
            pos_embed_max_size=16,
            dual_attention_layers=dual_attention_layers,
            qk_norm=qk_norm,
        )
        transformer.pos_embed.pos_embed.normal_()  # so that only the stored table gives the same result
        StableDiffusion3Pipeline(
            unsettled(transformer),
            FlowMatchEulerDiscreteScheduler(shift=3),
            unsettled(shifted_vae()),
            clip(CLIPTextModelWithProjection, 8),
            clip_tokenizer(),
            clip(CLIPTextModelWithProjection, 12),
            clip_tokenizer(pad_token="!"),
            t5(),
            t5_tokenizer(),
        ).save_pretrained(folder)

    def text(self, prompt):
        text, _, pooled, _ = self.pipeline.encode_prompt(prompt, None, None, do_classifier_free_guidance=False)
        return {"text": text, "pooled": pooled}

    def latents(self, pixels):
        return shifted_latents(self.pipeline.vae, pixels)

    def velocity(self, noisy, time, prompt):
        with torch.no_grad():
            encoded = self.text(prompt)
        return self.transformer(noisy, encoded["text"], encoded["pooled"], 1000 * time).sample

    def image(self, prompt, *, steps, guidance, size, seed):
        return self.pipeline(
            prompt=prompt,
            num_inference_steps=steps,
            guidance_scale=guidance,
            width=size[0],
            height=size[1],
            generator=torch.Generator().manual_seed(seed),
        ).images[0]
