import torch
from diffusers import FlowMatchEulerDiscreteScheduler, ZImagePipeline, ZImageTransformer2DModel

from tests.models.flow.stock import Stock
from tests.models.flow.stock.parts import qwen3, qwen_tokenizer, shifted_latents, shifted_vae, unsettled

BLOCK_LAYERS = ("attention.to_q", "attention.to_k", "attention.to_v", "attention.to_out.0")
BLOCK_LAYERS += ("feed_forward.w1", "feed_forward.w2", "feed_forward.w3")


class Oracle(Stock):
    layers = tuple(f"layers.{block}.{layer}" for block in range(2) for layer in BLOCK_LAYERS)

    @classmethod
    def build(cls, folder):
        transformer = ZImageTransformer2DModel(
            in_channels=3,
            dim=32,
            n_layers=2,
            n_refiner_layers=1,
            n_heads=2,
            n_kv_heads=2,
            cap_feat_dim=8,
            axes_dims=[4, 6, 6],
        )
        ZImagePipeline(
            FlowMatchEulerDiscreteScheduler(shift=6),
            unsettled(shifted_vae()),
            unsettled(qwen3(layers=3)).model,
            qwen_tokenizer(),
            unsettled(transformer),
        ).save_pretrained(folder)

    def text(self, prompt):
        return {"text": self.pipeline.encode_prompt(prompt, do_classifier_free_guidance=False)[0][0][None]}

    def comparable(self, encoded):
        return {"text": encoded["text"][encoded["text_mask"]][None]}

    def latents(self, pixels):
        return shifted_latents(self.pipeline.vae, pixels)

    def velocity(self, noisy, time, prompt):
        with torch.no_grad():
            text = self.text(prompt)["text"]
        (frames,) = self.transformer([noisy[0, :, None]], 1 - time, [text[0]]).sample
        return -frames[None, :, 0]

    def image(self, prompt, *, steps, guidance, size, seed):
        return self.pipeline(
            prompt=prompt,
            num_inference_steps=steps,
            guidance_scale=guidance - 1,
            width=size[0],
            height=size[1],
            generator=torch.Generator().manual_seed(seed),
        ).images[0]
