"""Decoding in strips spares memory, and gives the pixels of the whole decode."""

import torch

from dreamtune.models.registry import open_model
from dreamtune.models.sources.locate import locate
from dreamtune.runtime.device import Runtime


def test_a_tall_image_is_decoded_in_several_strips_to_the_same_pixels():
    model = open_model(locate("miniature"), Runtime(torch.device("cpu"), "fp32"))
    heights = []
    model.network("vae").decoder.conv_out.register_forward_hook(lambda _, __, output: heights.append(output.shape[2]))
    # Its top differs from its bottom, so a strip that was normalised by its own statistics would show.
    latents = torch.randn(2, 4, 25, 3, generator=torch.Generator().manual_seed(0)) + torch.linspace(-2, 2, 25)[:, None]

    whole = model.decode(latents)
    assert heights == [200]
    heights.clear()
    in_strips = model.decode(latents, in_strips=True)
    assert len(heights) == 7
    assert max(heights) < 50
    assert (in_strips - whole).abs().max() < 1e-4
