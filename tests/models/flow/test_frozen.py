"""Quantised and streamed weights in each family's own step."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cosine_similarity

from dreamtune.models.memory_plan import Storage
from dreamtune.runtime import cpu_blocks
from dreamtune.runtime.frozen.layer import FrozenLinear
from tests.helpers import losses
from tests.models.frozen import STREAMED, loss_and_gradient, stored_as


@pytest.mark.slow
def test_streaming_and_recomputing_change_no_result(trainer, options, tmp_path):
    plain = loss_and_gradient(trainer(**options))
    with stored_as(STREAMED):
        streamed = trainer(**options, output=tmp_path / "streamed", gradient_checkpointing=True)
    layers = [each for each in streamed.model.network("transformer").modules() if isinstance(each, FrozenLinear)]
    assert len(layers) > 10
    torch.testing.assert_close(loss_and_gradient(streamed), plain, rtol=1e-4, atol=1e-7)


@pytest.mark.slow
def test_int8_keeps_the_gradient_wherever_it_lies(trainer, options, tmp_path):
    _, exact = loss_and_gradient(trainer(**options))
    gradients = []
    for number, storage in enumerate([Storage(), STREAMED, replace(STREAMED, from_files=True)]):
        with stored_as(replace(storage, quantize="int8")):
            gradients.append(loss_and_gradient(trainer(**options, output=tmp_path / str(number)))[1])
    assert 0.98 < cosine_similarity(gradients[0], exact, dim=0) < 1 - 1e-6
    torch.testing.assert_close(gradients[1], gradients[0], rtol=1e-4, atol=1e-7)
    torch.testing.assert_close(gradients[2], gradients[0], rtol=1e-4, atol=1e-7)


@pytest.mark.slow
def test_a_compiler_takes_whole_blocks_for_several_shapes(train, options, compiled_graphs, listener, monkeypatch):
    monkeypatch.setattr(cpu_blocks, "FEWEST_KEYS", 1)
    options |= {"batch_size": 1, "precision": "bf16", "extra_resolution": [128], "steps": 4}
    with stored_as(Storage("int8")):
        plain = train(**options, compile=False, output="plain")
        compiled = train(**options, compile=True)
    assert "without compiling" not in listener.said
    assert compiled_graphs
    assert losses(compiled) == pytest.approx(losses(plain), rel=0.02)
