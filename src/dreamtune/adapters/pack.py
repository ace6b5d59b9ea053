"""All of a network's LoRA weights in one fp32 buffer, so that a step casts once and adds up its gradient once.

With peft's layers these are about twenty operations for each layer, and most of a step's launches.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dreamtune.formats.lora import LoraLayer

# Projections of one input, which become one wider product.
JOINS = {r"attn1$": ("to_qkv", ("to_q", "to_k", "to_v")), r"attn2$": ("to_kv", ("to_k", "to_v"))}


class Adapted(nn.Module):
    """One or several frozen layers side by side, each with its LoRA. `Pack.cast` supplies `matrices`."""

    diagonal: Tensor

    def __init__(self, bases: Sequence[Any], scale: float, *, spatial: bool) -> None:
        super().__init__()
        first = bases[0]
        self.weight = first.weight if len(bases) == 1 else nn.Parameter(torch.cat([b.weight for b in bases]), False)
        self.bias, self.count, self.scale = first.bias, len(bases), scale
        self.window = (first.stride, first.padding) if spatial else None
        self.register_buffer("diagonal", torch.eye(self.count).to(self.weight)[:, None, :, None], persistent=False)
        self.matrices: tuple[Tensor, ...] = ()

    def forward(self, inputs: Tensor) -> Any:
        down, up = self.matrices
        if self.window:
            narrow = functional.conv2d(inputs, down.view(-1, *self.weight.shape[1:]), None, *self.window)
            change = functional.conv2d(narrow, up.view(len(self.weight), -1, 1, 1))
            return functional.conv2d(inputs, self.weight, self.bias, *self.window).add(change, alpha=self.scale)
        rows, down = inputs.flatten(0, -2), down.view(-1, inputs.shape[-1])
        up = up.view(len(self.weight), -1)
        if self.count > 1:  # each layer's `up` must see only its own `down`
            up = (up.view(self.count, -1, 1, up.shape[1]) * self.diagonal).view(len(self.weight), -1)
        outputs = functional.linear(rows, self.weight.flatten(1), self.bias)
        return outputs.addmm_(rows @ down.T, up.T, alpha=self.scale).unflatten(0, inputs.shape[:-1])


class Pack:
    def __init__(self, network: Any, layers: Mapping[str, LoraLayer], *, trainable: bool) -> None:
        """Puts the layers into the network. `layers` then holds views of the buffer."""
        self._modules: list[Adapted] = []
        self._sizes: list[int] = []
        order: list[tuple[str, str]] = []
        shapes = {path: network.get_submodule(path).weight.shape for path in layers}
        for target, paths in _groups(network, layers):
            bases = [network.get_submodule(path) for path in paths]
            spatial = isinstance(bases[0], nn.Conv2d) and not re.search(r"proj_(in|out)$", target)
            self._modules.append(Adapted(bases, layers[paths[0]].scale, spatial=spatial))
            for path in set(paths) - {target}:
                delattr(*_owner(network, path))
            setattr(*_owner(network, target), self._modules[-1])
            for role in ("down", "up"):
                order += [(path, role) for path in paths]
                self._sizes.append(sum(getattr(layers[path], role).numel() for path in paths))
        pieces = [getattr(layers[path], role).flatten().float() for path, role in order]
        self._dtype, device = self._modules[0].weight.dtype, self._modules[0].weight.device
        self._buffer = torch.cat(pieces).to(device).requires_grad_(trainable)
        self._buffer.grad = torch.zeros_like(self._buffer) if trainable else None
        self.weights: dict[str, nn.Parameter] = {}
        start = 0
        for (path, role), piece in zip(order, pieces, strict=True):
            outputs, inputs, *kernel = shapes[path]
            shape = (-1, inputs, *kernel) if role == "down" else (outputs, -1, *[1] * len(kernel))
            span, start = slice(start, start + len(piece)), start + len(piece)
            self.weights[f"{path}.{role}"] = weight = nn.Parameter(self._buffer.detach()[span].view(shape))
            weight.grad = None if self._buffer.grad is None else self._buffer.grad[span].view(shape)
        self.layers = {
            path: LoraLayer(self.weights[f"{path}.down"].detach(), self.weights[f"{path}.up"].detach(), layer.alpha)
            for path, layer in layers.items()
        }

    def cast(self) -> None:
        """To be called before each pass through the network."""
        # The last pass's views go first. They keep its autograd node alive, and with it the stream it ran on.
        for module in self._modules:
            module.matrices = ()
        pieces = self._buffer.to(self._dtype).split(self._sizes)
        for module, down, up in zip(self._modules, pieces[::2], pieces[1::2], strict=True):
            module.matrices = down, up


def _groups(network: nn.Module, layers: Mapping[str, LoraLayer]) -> Iterator[tuple[str, list[str]]]:
    """The path at which each adapted module goes, and the layers that it stands for."""
    left = dict(layers)
    for parent in [path for path, _ in network.named_modules()]:
        for pattern, (name, children) in JOINS.items():
            paths = [f"{parent}.{child}" for child in children]
            if re.search(pattern, parent) and all(path in left for path in paths):
                shapes = {(left[path].down.shape, left[path].up.shape, left[path].alpha) for path in paths}
                if len(shapes) == 1 and network.get_submodule(paths[0]).bias is None:
                    yield f"{parent}.{name}", paths
                    left = {path: layer for path, layer in left.items() if path not in paths}
    yield from ((path, [path]) for path in left)


def _owner(network: nn.Module, path: str) -> tuple[nn.Module, str]:
    parent, _, name = path.rpartition(".")
    return network.get_submodule(parent), name
