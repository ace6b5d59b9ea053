"""A recomputed block gives the same gradients, with less arithmetic than plain checkpointing."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from dreamtune.runtime.attention import attend_in_chunks
from dreamtune.runtime.frozen.formats import EXACT
from dreamtune.runtime.frozen.layer import FrozenLinear
from dreamtune.runtime.recomputing import recomputed
from tests.work import Work

WIDTH = 8


def plain_linear():
    return nn.Linear(WIDTH, WIDTH).requires_grad_(False)


def frozen_linear():
    linear = plain_linear()
    return FrozenLinear(linear, lambda: linear.weight, EXACT, (linear.weight,), torch.empty(0))


class Block(nn.Module):
    """Two products with attention between them, and an `ending` of the second's outputs and the block's inputs."""

    def __init__(self, linear, ending, attend=scaled_dot_product_attention):
        super().__init__()
        self.first = linear()
        self.last = linear()
        self.ending = ending
        self.attend = attend

    def forward(self, tokens):
        heads = self.first(tokens)[:, None]
        return self.ending(self.last(self.attend(heads, heads, heads)[:, 0]), tokens)


def backward(call, tokens=5):
    """Returns the inputs' gradient, and the work of the backward pass."""
    inputs = torch.randn(2, tokens, WIDTH, generator=torch.Generator().manual_seed(0), requires_grad=True)
    loss = call(inputs).square().sum()
    with Work() as work:
        loss.backward()
    return inputs.grad, work


GATE = torch.linspace(1, 2, WIDTH)
ENDINGS = {
    "frozen gate": (lambda last, inputs: inputs + GATE * last, 1),
    "learning gate": (lambda last, inputs: inputs + inputs * last, 2),
    "norm": (lambda last, inputs: inputs + rms_norm(last, (WIDTH,)), 2),
    "read further on": (lambda last, inputs: (inputs + GATE * last).tanh(), 2),
    "read on one path of two": (lambda last, inputs: GATE * last + last.sin(), 2),
}


@pytest.mark.parametrize("linear", [plain_linear, frozen_linear])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_product_is_repeated_only_if_a_gradient_depends_on_it(linear, ending):
    function, repeated = ENDINGS[ending]
    block = Block(linear, function)
    expected, plain = backward(block)
    gradient, work = backward(lambda inputs: recomputed(block, inputs))
    assert torch.equal(gradient, expected)
    assert work.products - plain.products == repeated


@pytest.mark.parametrize("linear", [plain_linear, frozen_linear])
def test_a_use_that_autograd_cannot_see_spoils_the_gradient_loudly(linear):
    block = Block(linear, lambda last, inputs: last + last.detach() * inputs)
    gradient, _ = backward(lambda inputs: recomputed(block, inputs))
    assert gradient.isnan().all()


def chunked(query, key, value):
    return attend_in_chunks(query, key, value, keep=False)


@pytest.mark.parametrize("attend", [scaled_dot_product_attention, chunked])
@pytest.mark.parametrize("keep", [False, True])
def test_attention_whose_outputs_are_kept_runs_once(attend, keep):
    block = Block(plain_linear, torch.mul, attend)
    expected, _ = backward(block, tokens=512)
    gradient, work = backward(lambda inputs: recomputed(block, inputs, keep_attention_outputs=keep), tokens=512)
    assert torch.equal(gradient, expected)
    assert work.attentions == (0 if keep else 1)


def test_a_pass_that_is_dropped_leaves_nothing_in_memory():
    block = Block(plain_linear, torch.mul)
    inputs = torch.randn(2, 5, WIDTH, requires_grad=True).clone()
    memory = weakref.ref(inputs.untyped_storage())
    gc.disable()
    try:
        recomputed(block, inputs, keep_attention_outputs=True)
        del inputs
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize(("attend", "keep"), [(scaled_dot_product_attention, True), (chunked, True), (chunked, False)])
def test_the_compiler_repeats_no_more(attend, keep):
    block = Block(plain_linear, lambda last, inputs: inputs + GATE * last, attend)
    expected, plain = backward(block, tokens=512)
    run = torch.compile(recomputed, fullgraph=True, backend="aot_eager_decomp_partition")
    gradient, work = backward(lambda inputs: run(block, inputs, keep_attention_outputs=keep), tokens=512)
    torch.testing.assert_close(gradient, expected)
    assert (work.products - plain.products, work.attentions) == (1, 0 if keep else 1)
