"""The CPU's attention in the place of PyTorch's, held to that in fp64."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from dreamtune.runtime import attention, cpu_blocks
from dreamtune.runtime.cpu_blocks import attend_again_later, attend_and_keep, replace_attention
from tests.helpers import relative_error

KEYS = 90


class Block(nn.Module):
    def forward(self, query, key, value, **options):
        return scaled_dot_product_attention(query=query, key=key, value=value, **options)


@pytest.fixture(params=[attend_again_later, attend_and_keep])
def block(request, monkeypatch):
    monkeypatch.setattr(cpu_blocks, "FEWEST_KEYS", KEYS)
    monkeypatch.setattr(attention, "SCORES_AT_ONCE", 64 * KEYS)
    block = Block()
    replace_attention([block], request.param)
    return block


def worst_error(block, inputs, dtype, **options):
    """Returns that of the outputs and the three gradients."""
    inputs = [tensor.to(dtype) for tensor in inputs]
    results = []
    for attend, kind in ((block, dtype), (Block(), torch.float64)):
        *leaves, upstream = (tensor.to(kind, copy=True).requires_grad_() for tensor in inputs)
        outputs = attend(*leaves, **options)
        results.append([outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    return max(relative_error(ours.double(), true) for ours, true in zip(*results, strict=True))


def random_inputs():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, length, 3, 16, generator=generator).transpose(1, 2) for length in (150, KEYS, KEYS, 150)]


@pytest.mark.parametrize(
    ("options", "in_chunks"),
    [
        ({}, True),
        ({"attn_mask": (torch.arange(KEYS) % torch.tensor([[3], [999]]) != 1)[:, None, None]}, True),
        ({"attn_mask": (torch.arange(KEYS) < 20)[None, None, None]}, True),
        ({"attn_mask": torch.ones(1, 1, 150, KEYS, dtype=torch.bool).tril()}, False),
        ({"is_causal": True}, False),
        ({"scale": 0.1}, False),
    ],
)
def test_every_call_gives_what_pytorch_does(block, options, in_chunks):
    with torch.profiler.profile() as profile:
        assert worst_error(block, random_inputs(), torch.float32, **options) < 1e-5
    assert any(event.name == "dreamtune::attend" for event in profile.events()) == in_chunks


def test_scores_in_the_hundreds_lose_no_precision_in_bf16(block):
    query, key, value, _ = random_inputs()
    query[..., 0] = 32
    key[..., 0] = 32  # adds 256 to every score, where bf16 has steps of 2
    query, key, value = (tensor.bfloat16() for tensor in (query, key, value))
    true = scaled_dot_product_attention(query.double(), key.double(), value.double())
    assert relative_error(block(query, key, value).double(), true) < 0.01
    assert worst_error(block, random_inputs(), torch.bfloat16) < 0.012
