"""A trial of frozen layers that are streamed or quantised, against plain ones in fp32.

They are as wide as a real model's. The miniature's uploads would be over before a missing wait could show.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from dreamtune.runtime.device import Runtime
from dreamtune.runtime.frozen.formats import EXACT, FORMATS
from dreamtune.runtime.frozen.layer import FrozenLinear
from dreamtune.runtime.frozen.ring import Ring, room_for
from dreamtune.runtime.graphs import CudaRecorder, Recorded
from dreamtune.runtime.recomputing import recomputed
from dreamtune.settings import HardwareSettings
from dreamtune.tensors.named import Tensors

STREAMED = "streamed"  # the other kinds of trial are named as their formats
BLOCKS = 6
LAYERS_IN_RING = 3  # not whole blocks, so that the layers' places keep changing
CARD_WIDTH = 3072
CPU_WIDTH = 128
# With many tokens, uploads run ahead of the products, and with few they fall behind. int8 has to pad so few.
TOKENS = (1000, 8)

Layer = Callable[[Tensor], Tensor]


@torch.inference_mode(False)
def largest_error(kind: str, device: str, precision: Any) -> float:
    """Returns by what share the outputs or the gradient differ from the plain ones, in the pass where that is most."""
    runtime = Runtime.choose(HardwareSettings(device=device, precision=precision))
    width = CARD_WIDTH if runtime.can.own_memory else CPU_WIDTH
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(width, width, generator=generator) / math.sqrt(width) for _ in range(2 * BLOCKS)]
    plain = [partial(linear, weight=weight.to(runtime.device)) for weight in weights]
    frozen = _frozen(kind, [weight.to(runtime.dtype) for weight in weights], runtime)
    errors = []
    for tokens in TOKENS:
        example, inputs = torch.randn(2, tokens, width, generator=generator).to(runtime.device)
        expected = _pass(plain, inputs)
        results = [_pass(frozen, inputs.to(runtime.dtype))]
        if runtime.has_graphs and kind != STREAMED:
            results.append(_replayed(frozen, example.to(runtime.dtype), inputs.to(runtime.dtype), runtime))
        errors += [(result - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2)) for result in results]
    return torch.cat(errors).max().item()  # NaN if any is


def _frozen(kind: str, weights: Sequence[Tensor], runtime: Runtime) -> list[FrozenLinear]:
    ring = Ring(LAYERS_IN_RING * room_for((weights[0],)), runtime) if kind == STREAMED else None
    like = torch.empty(0, dtype=runtime.dtype, device=runtime.device)
    format = EXACT if ring else FORMATS[kind]
    layers = []
    for weight in weights:
        packed = format.pack(weight if ring else weight.to(runtime.device))
        shaped = nn.Linear(len(weight), len(weight), bias=False, device="meta")
        layers.append(FrozenLinear(shaped, weight.detach, format, packed, like, ring))
    return layers


class _Block(nn.Module):
    def forward(self, first: Layer, second: Layer, hidden: Tensor) -> Tensor:
        return hidden + second(gelu(first(hidden)))


def _pass(layers: Sequence[Layer], inputs: Tensor) -> Tensor:
    """Returns what recomputed blocks add to the inputs, and to a gradient on its way back, as (2, tokens, width)."""
    start = inputs.detach().requires_grad_()
    hidden = start
    for first, second in zip(layers[::2], layers[1::2], strict=True):
        hidden = recomputed(_Block(), first, second, hidden)
    (gradient,) = torch.autograd.grad(hidden, start, inputs)
    return torch.stack([hidden.detach(), gradient]).float() - inputs


def _replayed(layers: Sequence[Layer], example: Tensor, inputs: Tensor, runtime: Runtime) -> Tensor:
    """Returns what `_pass` does, from a graph that was captured with other inputs."""
    result = inputs.new_zeros(2, *inputs.shape, dtype=torch.float32)

    def run(batch: Tensors) -> None:
        result.copy_(_pass(layers, batch["inputs"]))

    recorder = CudaRecorder(runtime)
    with recorder.session():
        run({"inputs": example})  # the warm-up
        recorded = Recorded(run, {"inputs": example}, recorder, runtime)
        recorded({"inputs": inputs})
    return result
