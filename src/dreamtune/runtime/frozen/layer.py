"""The one frozen linear layer, for every format, device and adapter."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from dreamtune.runtime.frozen.formats import EXACT, Format, Packed
from dreamtune.runtime.frozen.ring import Ring

Result = TypeVar("Result")


class FrozenLinear(nn.Module):
    """Its weight is resident on the device, or streamed through a ring, or else read from its file for each product.

    Autograd never holds the weight. The backward pass asks for it again, so a streamed one may leave in between.
    """

    def __init__(
        self,
        linear: nn.Linear,
        read_exact: Callable[[], Tensor],
        format: Format,
        packed: Packed | None,
        like: Tensor,
        ring: Ring | None = None,
    ) -> None:
        """Takes the sizes and the bias of `linear`, and the type and the device of `like`.

        `read_exact` returns the unquantised weight. `packed` lies on the host if there is a `ring`. Without `packed`,
        nothing is kept and `format` may be changed at any time.
        """
        super().__init__()
        self.in_features = linear.in_features
        self.out_features = linear.out_features
        self.bias = linear.bias
        self.weight = like.new_empty(0)  # some networks read it, to learn which type their inputs must have
        self.read_exact = read_exact
        self.format = format
        self.packed = packed
        self._ring = ring
        self._key = object()  # in the ring, which must not refer back to this layer

    def forward(self, inputs: Tensor) -> Tensor:
        """(..., inputs) to (..., outputs)."""
        if inputs.ndim != 2:
            return self.forward(inputs.reshape(-1, self.in_features)).view(*inputs.shape[:-1], self.out_features)
        outputs = frozen_product(inputs, self)
        return outputs if self.bias is None else outputs.add_(self.bias)

    def with_weight(self, work: Callable[[Packed, Any], Result], argument: Any) -> Result:
        """Returns `work(packed, argument)`, with the weight on the device for that long."""
        if self._ring is None:
            return work(self.packed or self.format.pack(self.read_exact().to(self.weight.device)), argument)
        with self._ring.holding(self._key, lambda: self.packed or (self.read_exact(),)) as arrived:
            return work(arrived if self.packed else self.format.pack(*arrived), argument)

    def unpacked(self) -> Tensor:
        """Returns the weight (outputs, inputs) that the products stand for, on the device."""

        def unpack(packed: Packed, dtype: torch.dtype) -> Tensor:
            weight = self.format.unpack(packed, dtype)
            return weight.clone() if self._ring and self.format is EXACT else weight  # the ring will be written over

        return self.with_weight(unpack, self.weight.dtype)

    def exact(self) -> Tensor:
        """Returns the unquantised weight (outputs, inputs), on the device."""
        return self.unpacked() if self.format is EXACT else self.read_exact().to(self.weight.device)

    @torch.no_grad()
    def replace(self, read_exact: Callable[[], Tensor]) -> None:
        """Takes another weight of the same shape. It is packed in place, as captured graphs hold its address."""
        if self.packed:
            weight = read_exact()
            packed = (weight,) if self.format is EXACT else self.format.pack(weight.to(self.weight.device))
            for target, tensor in zip(self.packed, packed, strict=True):
                target.copy_(tensor)
        self.read_exact = read_exact
        self._key = object()


def frozen_product(tokens: Tensor, layer: FrozenLinear) -> Tensor:
    """(tokens, inputs) to (tokens, outputs). A TorchFunctionMode is shown it as one call, and may leave it out."""
    if not torch.compiler.is_compiling() and has_torch_function((tokens,)):
        return handle_torch_function(frozen_product, (tokens,), tokens, layer)
    return _Product.apply(tokens, layer)  # type: ignore[no-any-return, no-untyped-call]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tokens: Tensor, layer: FrozenLinear) -> Tensor:
        context.layer = layer
        return layer.with_weight(layer.format.project, tokens)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        layer = context.layer
        return layer.with_weight(layer.format.project_back, grad), None


class SideBySide(nn.Module):
    """Frozen layers of one input, as one wider layer. Each keeps its own format and place."""

    bias = None

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.in_features = layers[0].in_features
        self.out_features = sum(layer.out_features for layer in layers)
        self.weight = layers[0].weight.new_empty(0)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([layer(inputs) for layer in self.layers], dim=-1)
