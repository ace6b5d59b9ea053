"""Frozen layers with an adapter on them. A pack supplies their `matrices` before each pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dreamtune.formats.lora.layers import SHORTEST_ROW
from dreamtune.runtime.cpu_layers import FEW_OUTPUTS, convolve_to_few
from dreamtune.runtime.modules import joined_rows


class Adapted(nn.Module):
    """One or several frozen layers side by side, each with its LoRA."""

    def __init__(self, bases: Sequence[Any], scale: float, *, spatial: bool) -> None:
        super().__init__()
        first = bases[0]
        self.weight = first.weight if len(bases) == 1 else nn.Parameter(joined_rows([b.weight for b in bases]), False)
        self.bias, self.scale = first.bias, scale
        self.convolution = first if spatial else None  # kept whole, for the kernel that was chosen for it
        self.matrices: tuple[Tensor, ...] = ()
        self.kept: Tensor | None = None  # dropout's factors, by image, token and rank

    def forward(self, inputs: Tensor) -> Any:
        """Works on rows of tokens or pixels, which in channels-last an image already is."""
        if self.convolution:
            base = self.convolution(inputs).permute(0, 2, 3, 1)
            return self._adapted(base.flatten(0, 2), inputs).view(base.shape).permute(0, 3, 1, 2)
        rows = inputs.flatten(0, -2)
        outputs = functional.linear(rows, self.weight.flatten(1), self.bias)
        return self._adapted(outputs, rows).unflatten(0, inputs.shape[:-1])

    def _adapted(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        down, up, *_ = self.matrices
        return self._plus(outputs, self._dropped(self._narrowed(inputs, down)), up)

    def _dropped(self, narrow: Tensor) -> Tensor:
        if self.kept is None:
            return narrow
        images, period, rank = self.kept.shape
        tokens = len(narrow) // images
        kept = self.kept if period == 1 else self.kept.repeat(1, -(-tokens // period), 1)[:, :tokens]
        return (narrow.view(images, tokens, rank) * kept).flatten(0, 1)

    def _narrowed(self, inputs: Tensor, down: Tensor, groups: int = 1) -> Tensor:
        """`down` acts on each group of inputs alike."""
        width, *kernel = self.weight.shape[1:]
        if not self.convolution:
            return (inputs.reshape(-1, width // groups) if groups > 1 else inputs) @ down.view(-1, width // groups).T
        filters = down.view(-1, width // groups, *kernel)
        stride, padding = self.convolution.stride, self.convolution.padding
        if (
            inputs.is_cpu
            and inputs.dtype == torch.bfloat16
            and (groups, stride) == (1, (1, 1))
            and len(filters) <= FEW_OUTPUTS
        ):
            narrow = convolve_to_few(inputs, filters)
        else:
            narrow = functional.conv2d(inputs, filters.repeat(groups, 1, 1, 1), None, stride, padding, groups=groups)
        return narrow.permute(0, 2, 3, 1).reshape(-1, len(filters))

    def _plus(self, outputs: Tensor, narrow: Tensor, up: Tensor) -> Tensor:
        # Changing a view in place would make the backward pass copy the whole of it.
        return (outputs.addmm if outputs._is_view() else outputs.addmm_)(narrow, up.T, alpha=self.scale)


class Decomposed(Adapted):
    """DoRA (Liu et al. 2024). As there, no gradient flows through the rows' lengths."""

    def __init__(self, bases: Sequence[Any], scale: float, *, spatial: bool) -> None:
        super().__init__(bases, scale, spatial=spatial)
        self._squares = self.weight.flatten(1).float().square().sum(dim=1)
        self._late_bias, self.bias, bases[0].bias = self.bias, None, None  # it must not be scaled

    def _adapted(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        outputs = super()._adapted(outputs, inputs)
        excess = (self.matrices[2] / self._lengths() - 1).to(outputs.dtype)  # half precision is too coarse near 1
        outputs = torch.addcmul(outputs, outputs, excess)
        return outputs if self._late_bias is None else outputs.add_(self._late_bias)

    @torch.no_grad()
    def _lengths(self) -> Tensor:
        """|W + sBA|^2 = |W|^2 + B . (2sWA' + s^2 BAA'), so the sum itself is never formed."""
        weight, (down, up, _) = self.weight.flatten(1), self.matrices
        down = down.view(-1, weight.shape[1])
        inner = torch.addmm(up @ (down @ down.T), weight, down.T, beta=self.scale**2, alpha=2 * self.scale)
        return (inner * up).sum(dim=1, dtype=torch.float32).add_(self._squares).clamp_(min=SHORTEST_ROW**2).sqrt_()


class Kronecker(Adapted):
    """LoKr (Yeh et al. 2024), as three small products. The Kronecker product is never formed."""

    def _adapted(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        outer, down, *up = self.matrices
        groups = outer.shape[1]
        narrow = self._dropped(self._narrowed(inputs, down, groups)).view(len(outputs), groups, -1)
        mixed = (narrow.mT @ outer.T).mT
        if not up:
            return outputs + mixed.flatten(1)
        return self._plus(outputs.view(-1, len(up[0])), mixed.flatten(0, 1), up[0]).view(outputs.shape)
