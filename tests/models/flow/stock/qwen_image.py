import torch
from diffusers import FlowMatchEulerDiscreteScheduler, QwenImagePipeline, QwenImageTransformer2DModel

from tests.models.flow.stock import Stock
from tests.models.flow.stock.parts import qwen25_vl, qwen_latents, qwen_tokenizer, qwen_vae, unmasked, unsettled


def components(**transformer_options):
    transformer = QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        axes_dims_rope=(4, 6, 6),
        **transformer_options,
    )
    shifts = {"base_shift": 0.5, "max_shift": 0.9, "max_image_seq_len": 8192, "shift_terminal": 0.02}
    return {
        "scheduler": FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **shifts),
        "vae": unsettled(qwen_vae()),
        "text_encoder": unsettled(qwen25_vl()),
        "tokenizer": qwen_tokenizer(),
        "transformer": unsettled(transformer),
    }


class Oracle(Stock):
    layers = (
        *("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj"),
        *("img_mlp.net.0.proj", "img_mlp.net.2"),
        *("0.attn.to_add_out", "0.txt_mlp.net.0.proj", "0.txt_mlp.net.2"),  # the last block's reach no output
    )

    @classmethod
    def build(cls, folder):
        QwenImagePipeline(**components()).save_pretrained(folder)

    def text(self, prompt):
        return {"text": self.pipeline.encode_prompt(prompt)[0]}

    def comparable(self, encoded):
        return unmasked(encoded)

    def latents(self, pixels):
        return qwen_latents(self.pipeline.vae, pixels)

    def velocity(self, noisy, time, prompt):
        with torch.no_grad():
            text = self.text(prompt)["text"]
        return self.predict([noisy], time, text)

    def predict(self, images, time, text):
        """`images` are the noisy latents, and then any references."""
        pipeline = self.pipeline
        packed = [pipeline._pack_latents(image.contiguous(), *image.shape) for image in images]
        shapes = [(1, image.shape[2] // 2, image.shape[3] // 2) for image in images]
        tokens = pipeline.transformer(torch.cat(packed, dim=1), text, timestep=time, img_shapes=[shapes]).sample
        _, _, height, width = images[0].shape
        return pipeline._unpack_latents(tokens[:, : packed[0].shape[1]], 8 * height, 8 * width, 8)[:, :, 0]

    def image(self, prompt, *, steps, guidance, size, seed, **more):
        return self.pipeline(
            prompt=prompt,
            negative_prompt="" if guidance > 1 else None,
            num_inference_steps=steps,
            true_cfg_scale=guidance,
            width=size[0],
            height=size[1],
            generator=torch.Generator().manual_seed(seed),
            **more,
        ).images[0]
