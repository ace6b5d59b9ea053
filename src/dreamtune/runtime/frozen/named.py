"""A network's tensors by the names that its files have, whether or not its linear layers are frozen ones."""

from functools import partial

import torch
from torch import Tensor, nn

from dreamtune.runtime.frozen.layer import FrozenLinear
from dreamtune.tensors.named import Tensors


class NamedWeights:
    """Make it before an adapter is attached, as that renames the weights."""

    def __init__(self, network: nn.Module) -> None:
        self._plain: dict[str, Tensor] = network.state_dict()
        modules = network.named_modules()
        self._frozen = {f"{path}.weight": layer for path, layer in modules if isinstance(layer, FrozenLinear)}
        self.names = [*self._plain, *self._frozen]

    def read(self, name: str) -> Tensor:
        """Returns the tensor as it was before any quantising."""
        return self._frozen[name].exact() if name in self._frozen else self._plain[name]

    @torch.no_grad()
    def write(self, name: str, source: Tensors) -> None:
        """Puts the source's tensor of this name in place. No tensor moves, so captured graphs stay valid."""
        if layer := self._frozen.get(name):
            layer.replace(partial(_read_as, source, name, layer.weight.dtype))
        else:
            self._plain[name].copy_(source[name])


def _read_as(source: Tensors, name: str, dtype: torch.dtype) -> Tensor:
    return source[name].to(dtype)
