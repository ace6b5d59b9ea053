from diffusers import Flux3AutoBlocks, Flux3Transformer2DModel
from diffusers.modular_pipelines.flux3.encoders import Flux3VaeEncoderStep
from transformers import Qwen3VLForConditionalGeneration

from tests.models.flow.stock.modular import ModularStock, save_modular
from tests.models.flow.stock.parts import flux2_vae, qwen3_vl, qwen3_vl_processor, unsettled

BLOCKS = ("txt_mode_blocks.0", "mode_blocks.image.0", "single_transformer_blocks.0", "single_transformer_blocks.1")
LAYERS = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "ff.linear_in", "ff.linear_out")


class Oracle(ModularStock):
    layers = tuple(f"{block}.{layer}" for block in BLOCKS for layer in LAYERS)
    editing_layers = LAYERS

    @classmethod
    def build(cls, folder):
        transformer = Flux3Transformer2DModel(
            in_channels=8,
            cond_in_channels=8,
            num_layers=1,
            num_single_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=64,
            axes_dims_rope=(4, 4, 4, 4),
        )
        save_modular(
            Flux3AutoBlocks(),
            folder,
            transformer=unsettled(transformer),
            vae=unsettled(flux2_vae()),
            text_encoder=unsettled(qwen3_vl(33, Qwen3VLForConditionalGeneration)),
            tokenizer=qwen3_vl_processor().tokenizer,
        )

    def __init__(self, folder):
        super().__init__(folder)
        self.pipeline.update_components(tokenizer=qwen3_vl_processor())

    def latents(self, pixels):
        step = Flux3VaeEncoderStep().init_pipeline()
        step.update_components(vae=self.pipeline.vae)
        return step(condition_images=[pixels], output="image_cond_latents")[0]

    def velocity(self, noisy, time, prompt, references=()):
        state = self.run(prompt, size=(16 * noisy.shape[3], 16 * noisy.shape[2]), references=references)
        inputs = map(state.get, ["img_ids", "txt_ids", "image_cond_hidden_states", "image_cond_ids"])
        tokens = self.transformer(noisy.flatten(2).mT, state.get("prompt_embeds"), time, *inputs).sample
        return tokens.mT.reshape(noisy.shape)
