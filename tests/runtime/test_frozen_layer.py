"""The frozen layer in each format, held to products in fp64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dreamtune.runtime.frozen import formats
from dreamtune.runtime.frozen.formats import FORMATS
from dreamtune.runtime.frozen.layer import FrozenLinear
from tests.capture import NoHostOperations
from tests.helpers import relative_error

# What each loses of normal values: 3.5 deviations in 127 levels leave 0.8%, and NF4's 16 levels 9%.
ERRORS = {"exact": 1e-6, "int8 weights": 0.012, "int8": 0.018, "nf4": 0.12}
ROUNDING = {torch.float32: 0, torch.float16: 0.002, torch.bfloat16: 0.008}


@pytest.fixture(autouse=True)
def int8_products(monkeypatch):
    """A processor without them gives the same sums, slowly."""
    monkeypatch.setattr(formats, "multiplies_int8", lambda _: True)


def frozen(weight, name, bias=None):
    linear = nn.Linear(weight.shape[1], len(weight), bias=False)
    linear.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
    return FrozenLinear(linear, lambda: weight, FORMATS[name], FORMATS[name].pack(weight), weight)


def errors(layer, weight, inputs, upstream):
    """Returns how far its outputs and its inputs' gradient are from the true ones."""
    inputs = inputs.clone().requires_grad_()
    outputs = layer(inputs)
    (grad,) = torch.autograd.grad(outputs, inputs, upstream)
    assert outputs.dtype == grad.dtype == inputs.dtype
    true_outputs = inputs.double() @ weight.double().T
    if layer.bias is not None:
        true_outputs += layer.bias
    true_grad = upstream.double() @ weight.double()
    return relative_error(outputs.double(), true_outputs), relative_error(grad.double(), true_grad)


@given(
    name=st.sampled_from(list(ERRORS)),
    dtype=st.sampled_from(list(ROUNDING)),
    tokens=st.integers(2, 40),
    outputs=st.integers(4, 20),
    inputs=st.integers(4, 20),
    seed=st.integers(0, 99),
)
def test_both_products_lose_no_more_than_the_format_must(name, dtype, tokens, outputs, inputs, seed):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    weight = random(8 * outputs, 8 * inputs)
    layer = frozen(weight, name, bias=random(8 * outputs))
    given_inputs = random(2, tokens, 8 * inputs)
    assert max(errors(layer, weight, given_inputs, random(2, tokens, 8 * outputs))) < ERRORS[name] + ROUNDING[dtype]
    assert relative_error(layer.unpacked().double(), weight.double()) < ERRORS[name] + ROUNDING[dtype]


def test_int8_bears_a_huge_channel_and_tokens_of_every_size():
    torch.manual_seed(0)
    weight = torch.randn(64, 256)
    weight[:, 7] = 0  # the channel adds nothing, so all that it can do is harm
    inputs = torch.randn(8, 256)
    inputs[:, 7] = 100
    layer = frozen(weight, "int8")
    step = 100 / 127
    unrotated_error = relative_error((inputs / step).round() * step @ weight.T, inputs @ weight.T)
    assert relative_error(layer(inputs), inputs @ weight.T) < unrotated_error / 3

    sizes = 10.0 ** torch.arange(-20, 20, 5)[:, None]
    torch.testing.assert_close(layer(inputs * sizes) / sizes, layer(inputs), rtol=0, atol=0.2)


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("name", ERRORS)
def test_zeros_stay_zeros_and_an_overflow_stays_visible(name, dtype):
    weight = torch.ones(8, 64, dtype=dtype)
    weight[0] = 0
    inputs = torch.ones(4, 64, dtype=dtype)
    inputs[0] = 0
    inputs[1, 0] = torch.inf  # loss scaling depends on seeing this
    inputs[2, 0] = torch.nan
    outputs = frozen(weight, name)(inputs)
    assert not outputs[0].any()
    assert not outputs[1:3, 1:].isfinite().any()
    assert outputs[3].tolist() == pytest.approx([0] + [64] * 7, rel=0.02)


def test_a_tokens_result_does_not_depend_on_its_batch():
    torch.manual_seed(0)
    layer = frozen(torch.randn(64, 64), "int8")
    inputs = torch.randn(50, 64)
    torch.testing.assert_close(layer(inputs[:3]), layer(inputs)[:3])


def test_nf4_is_bitsandbytes_own():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weight = torch.randn(24, 128, generator=torch.Generator().manual_seed(0))
    assert torch.equal(frozen(weight, "nf4").unpacked(), dequantize_4bit(*quantize_4bit(weight, quant_type="nf4")))


@pytest.mark.parametrize("name", ERRORS)
def test_a_graph_can_capture_both_products(name):
    layer = frozen(torch.randn(16, 64), name)
    inputs = torch.randn(3, 64, requires_grad=True)
    with NoHostOperations() as guard:
        layer(inputs).sum().backward()
    assert guard.operators
