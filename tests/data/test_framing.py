"""A model whose sizes are multiples of more than one latent, as a transformer's patches make them."""

import numpy as np
from PIL import Image

from dreamtune.data.dataset import read_dataset
from dreamtune.data.views import Framing
from dreamtune.progress.reporter import Reporter
from dreamtune.settings import Concept


def patched(concept):
    return Framing((64, 64), concept, latent_scale=8, size_multiple=16)


def test_buckets_follow_the_size_multiple():
    # The widths from 32 to 128, each with the greatest height within 64 x 64 pixels.
    sides = [(32, 128), (48, 80), (64, 64), (80, 48), (96, 32), (112, 32), (128, 32)]
    assert set(patched(Concept()).buckets) == {*sides, *((height, width) for width, height in sides)}
    assert patched(Concept(keep_small=True)).bucket((63, 40)) == (48, 32)


def test_a_mask_has_a_value_for_each_latent(tmp_path):
    pixels = np.zeros((64, 64, 4), np.uint8)
    pixels[:, :20] = 255  # opaque for two and a half latents
    Image.fromarray(pixels).save(tmp_path / "a.png")
    concept = Concept(data=str(tmp_path), prompt="x", mask="alpha")
    (example,) = read_dataset(concept, 0, Reporter()).examples
    mask = patched(concept).typical_view(example).mask()
    assert np.asarray(mask).tolist() == [[255, 255, 127.5, 0, 0, 0, 0, 0]] * 8
