"""Text padding that is dropped from a batch changes no prediction."""

import pytest
import torch

from dreamtune.models.flow.anima import Anima
from dreamtune.runtime.device import Runtime
from tests.helpers import relative_error
from tests.models.frozen import loss_and_gradient


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("family", ["krea2", "qwen_image", "anima"])
def test_the_gradient_is_that_of_the_padded_batch(trainer, options, monkeypatch, batch_size):
    monkeypatch.setattr("dreamtune.models.flow.anima.FEWEST_ZEROS_TO_JOIN", 3)
    options |= {"batch_size": batch_size}
    cut = trainer(**options)
    with monkeypatch.context() as patch:
        patch.setattr(Runtime, "has_graphs", True)
        padded = trainer(**options, output="padded", eager=True)
    short, long = (each.batcher.batches(0)[0] for each in (cut, padded))
    assert short["text"].shape[1] < long["text"].shape[1]
    assert batch_size > 1 or "text_mask" not in short
    assert relative_error(loss_and_gradient(cut)[1], loss_and_gradient(padded)[1]) < 1e-5


@pytest.mark.parametrize("tokens", [1, 64, 333, 384])
def test_animas_two_zeros_weigh_as_much_as_all_even_in_bf16(tokens):
    text = torch.zeros(2, 512, 4, dtype=torch.bfloat16)
    text[1, :tokens] = 1
    bias = Anima.without_padding(None, {"text": text})["text_bias"]
    assert bias.double().exp().sum(dim=1).tolist() == pytest.approx([512, 512], rel=1e-3)
