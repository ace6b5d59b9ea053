"""Each flow family as diffusers has it: a tiny random pipeline, and how to ask that for what the tests compare.

A family's module is named as its row, and holds a subclass `Oracle`. None of it uses dreamtune's code.
Only the oracle of a family that edits is given `references`: RGB images of one size, to be used at that size.
"""

from importlib import import_module

import pytest
import torch

from dreamtune.models.flow.rows import FLOW_FAMILIES

# The README's test command runs the table on the first family, and the slow tests on the others.
FAMILIES = [
    pytest.param(family.name, marks=[pytest.mark.slow] if number else []) for number, family in enumerate(FLOW_FAMILIES)
]
EDITING_FAMILIES = [param for param, family in zip(FAMILIES, FLOW_FAMILIES, strict=True) if family.edits]


def stock_class(family):
    return import_module(f"{__name__}.{family}").Oracle


class Stock:
    layers: tuple[str, ...]  # for peft: every attention and feed-forward layer of the blocks
    editing_layers: tuple[str, ...] = ()  # the same in an edit, if references have blocks of their own

    @classmethod
    def build(cls, folder):
        """Saves the pipeline. Its latent statistics must be far from 0 and 1."""
        raise NotImplementedError

    def __init__(self, folder):
        from diffusers import DiffusionPipeline

        self.pipeline = DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
        self.pipeline.set_progress_bar_config(disable=True)

    @property
    def transformer(self):
        return self.pipeline.transformer

    def text(self, prompt, references=()):
        """The pipeline's conditioning of one prompt, under the names that dreamtune has for it."""
        raise NotImplementedError

    def comparable(self, encoded):
        """dreamtune's conditioning of one prompt, without any padding that the pipeline does not have."""
        return encoded

    def latents(self, pixels):
        """The normalised mean of the posterior, as (batch, channels, height, width)."""
        raise NotImplementedError

    def velocity(self, noisy, time, prompt, references=()):
        """The transformer's noise minus latents for one image (1, channels, height, width), at a time (1,)."""
        raise NotImplementedError

    def image(self, prompt, *, steps, guidance, size, seed, references=()):
        """The pipeline's image. `guidance` is classifier-free against the empty prompt, and 1 means none."""
        raise NotImplementedError

    def load_lora(self, file):
        self.pipeline.load_lora_weights(file)
