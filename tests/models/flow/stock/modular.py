"""What the oracles share whose families have only a modular pipeline."""

import torch
from diffusers import ClassifierFreeGuidance, ModularPipeline

from tests.models.flow.stock import Stock


def save_modular(blocks, folder, **parts):
    pipeline = blocks.init_pipeline()
    pipeline.update_components(**parts)
    pipeline.save_pretrained(str(folder))


class ModularStock(Stock):
    def __init__(self, folder):
        blocks = ModularPipeline.from_pretrained(str(folder)).blocks
        if "prompt_upsampler" in blocks.sub_blocks:  # a language model that would rewrite the prompt
            blocks.sub_blocks.pop("prompt_upsampler")
        self.pipeline = blocks.init_pipeline(str(folder))
        self.pipeline.load_components(dtype=torch.float32)
        self.pipeline.set_progress_bar_config(disable=True)

    def run(self, prompt, *, steps=1, guidance=1, size=(64, 64), seed=0, references=()):
        """The state in which the pipeline ends, with all that its steps have computed."""
        self.pipeline.update_components(guider=ClassifierFreeGuidance(guidance))
        width, height = size
        inputs = {"image": list(references)} if references else {}
        generator = torch.Generator().manual_seed(seed)
        return self.pipeline(
            prompt=prompt, num_inference_steps=steps, width=width, height=height, generator=generator, **inputs
        )

    def text(self, prompt, references=()):
        return {"text": self.run(prompt, references=references).get("prompt_embeds")}

    def image(self, prompt, **options):
        return self.run(prompt, **options).get("images")[0]
