"""Estimates, within one exact pass, how much each format of each layer would harm the gradient.

An error in a layer's outputs counts by the gradient that comes back to them, and an error in its inputs' gradient by
those inputs. So either is a squared change of the loss, whatever the layer's scale. Only their proportions matter.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dreamtune.runtime.frozen.formats import EXACT, Exact, Format, Packed
from dreamtune.runtime.frozen.layer import FrozenLinear

TOKENS_AT_ONCE = 1024  # so that the fp32 copies stay small
# The later layers amplify an error in the outputs. Trials on a pretrained ViT and a language model gave 14 to 20.
FORWARD_WEIGHT = 16


class _Squares(NamedTuple):
    """What is kept of a matrix (tokens, channels) from one direction of the pass to the other."""

    by_token: Tensor
    by_channel: Tensor

    @classmethod
    def of(cls, chunks: Iterable[Tensor]) -> "_Squares":
        sums = [(squares.sum(dim=1), squares.sum(dim=0)) for squares in map(_squared, chunks)]
        by_token, by_channel = zip(*sums, strict=True)
        return cls(torch.cat(by_token), torch.stack(by_channel).sum(dim=0))

    def weigh(self, chunks: Iterable[Tensor]) -> Tensor:
        """Returns about the sum of this matrix's squares times those of another, as if its rows were all alike."""
        shares = self.by_channel / self.by_channel.sum().clamp(min=torch.finfo(torch.float32).tiny)
        return torch.cat([_squared(chunk) @ shares for chunk in chunks]) @ self.by_token


class Measuring(Exact):
    """Computes exactly, and tries the other formats on the side. It serves one layer.

    Its notes go by the number of tokens, and a later one replaces an earlier. So a recomputed block counts once, and
    so does a pass that is tried again.
    """

    def __init__(self, formats: Sequence[Format]) -> None:
        self._formats = formats
        self._forward: dict[int, tuple[_Squares, list[_Squares]]] = {}  # of the inputs, and of each format's errors
        self._harms: dict[int, Tensor] = {}

    def project(self, packed: Packed, tokens: Tensor) -> Tensor:
        outputs = super().project(packed, tokens)
        errors = [
            _Squares.of(_errors(partial(each.project, kept), tokens, outputs)) for each, kept in self._tried(packed)
        ]
        self._forward[len(tokens)] = _Squares.of(tokens.split(TOKENS_AT_ONCE)), errors
        return outputs

    def project_back(self, packed: Packed, grad: Tensor) -> Tensor:
        inputs_grad = super().project_back(packed, grad)
        inputs, errors = self._forward[len(grad)]
        harms = []
        for (each, kept), forward_errors in zip(self._tried(packed), errors, strict=True):
            forward = forward_errors.weigh(grad.split(TOKENS_AT_ONCE))
            backward = inputs.weigh(_errors(partial(each.project_back, kept), grad, inputs_grad))
            harms.append(FORWARD_WEIGHT * forward + backward)
        self._harms[len(grad)] = torch.stack(harms)
        return inputs_grad

    def harms(self) -> Tensor:
        """Returns each format's harm, of shape (formats,), on the host."""
        return sum((harms.cpu() for harms in self._harms.values()), torch.zeros(len(self._formats)))

    def _tried(self, exact: Packed) -> Iterator[tuple[Format, Packed]]:
        """Yields each format with the weight as it would keep it."""
        storage = EXACT.storage
        packed = exact
        for each in self._formats:
            if each.storage != storage:
                storage = each.storage
                packed = each.pack(*exact)
            yield each, packed


@contextmanager
def measuring(layers: Mapping[str, FrozenLinear], formats: Sequence[Format]) -> Iterator[list[Measuring]]:
    """Within this, the layers compute exactly and measure these formats. Yields their measurements, in order."""
    measurements = [Measuring(formats) for _ in layers]
    for layer, measurement in zip(layers.values(), measurements, strict=True):
        layer.format = measurement
        layer.forward = partial(_with_backward, layer.forward)  # type: ignore[method-assign]
    try:
        yield measurements
    finally:
        for layer in layers.values():
            layer.format = EXACT
            del layer.forward


def _with_backward(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Has the backward pass reach a layer even if nothing before it learns, as with one that reads the text or time."""
    return forward(inputs if inputs.requires_grad else inputs.detach().requires_grad_())


def _errors(product: Callable[[Tensor], Tensor], inputs: Tensor, exact: Tensor) -> Iterator[Tensor]:
    for chunk, exact_chunk in zip(inputs.split(TOKENS_AT_ONCE), exact.split(TOKENS_AT_ONCE), strict=True):
        yield product(chunk) - exact_chunk


def _squared(matrix: Tensor) -> Tensor:
    return matrix.float().square()
