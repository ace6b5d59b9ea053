"""All of a network's LoRA weights in one fp32 buffer, so that a step casts once and adds up its gradient once.

With peft's layers, the casts and the small products around them are half of a step's operations.
"""

import re
from collections import defaultdict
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

    def __init__(self, bases: Sequence[Any], scale: float, *, spatial: bool) -> None:
        super().__init__()
        first = bases[0]
        self.weight = first.weight if len(bases) == 1 else nn.Parameter(torch.cat([b.weight for b in bases]), False)
        self.bias, self.scale = first.bias, scale
        self.window = (first.stride, first.padding) if spatial else None
        self.matrices: tuple[Tensor, ...] = ()

    def forward(self, inputs: Tensor) -> Any:
        down, up = self.matrices
        if self.window:
            narrow = functional.conv2d(inputs, down.view(-1, *self.weight.shape[1:]), None, *self.window)
            change = functional.conv2d(narrow, up[:, :, None, None])
            return functional.conv2d(inputs, self.weight, self.bias, *self.window).add(change, alpha=self.scale)
        rows = inputs.flatten(0, -2)
        outputs = functional.linear(rows, self.weight.flatten(1), self.bias)
        narrow = rows @ down.view(-1, inputs.shape[-1]).T
        return outputs.addmm_(narrow, up.T, alpha=self.scale).unflatten(0, inputs.shape[:-1])


class Pack:
    """The buffer holds each module's `down`, and then the `up`s of each kind of module, one kind after another."""

    def __init__(self, network: Any, layers: Mapping[str, LoraLayer], *, trainable: bool) -> None:
        """Puts the layers into the network. `weights` and `layers` are views of the buffer."""
        shapes = {path: network.get_submodule(path).weight.shape for path in layers}
        # A kind is a number of joined layers, their width and their rank.
        self._kinds: dict[tuple[int, int, int], list[tuple[Adapted, list[str]]]] = defaultdict(list)
        for target, paths in _groups(network, layers):
            first = layers[paths[0]]
            self._kinds[len(paths), len(first.up), first.rank].append((_adapt(network, target, paths, first), paths))
        members = [member for kind in self._kinds.values() for member in kind]
        self._modules = [module for module, _ in members]
        runs = [[(path, "down") for path in paths] for _, paths in members]
        runs += [[(path, "up") for _, paths in kind for path in paths] for kind in self._kinds.values()]
        values = {(path, role): getattr(layers[path], role).flatten().float() for run in runs for path, role in run}
        self._sizes = [sum(len(values[key]) for key in run) for run in runs]
        like = self._modules[0].weight
        self._diagonals = {count: torch.eye(count).to(like)[:, None, :, None] for count, *_ in self._kinds}
        self.buffer = torch.cat(list(values.values())).to(like.device).requires_grad_(trainable)
        self.buffer.grad = torch.zeros_like(self.buffer) if trainable else None
        self.weights: dict[str, nn.Parameter] = {}
        start = 0
        for (path, role), piece in values.items():
            outputs, inputs, *kernel = shapes[path]
            shape = (-1, inputs, *kernel) if role == "down" else (outputs, -1, *[1] * len(kernel))
            span, start = slice(start, start + len(piece)), start + len(piece)
            self.weights[f"{path}.{role}"] = weight = nn.Parameter(self.buffer.detach()[span].view(shape))
            weight.grad = None if self.buffer.grad is None else self.buffer.grad[span].view(shape)
        self.layers = {
            path: LoraLayer(self.weights[f"{path}.down"].detach(), self.weights[f"{path}.up"].detach(), layer.alpha)
            for path, layer in layers.items()
        }

    def cast(self) -> None:
        """To be called before each pass through the network."""
        # The last pass's views go first. They keep its autograd node alive, and with it the stream it ran on.
        for module in self._modules:
            module.matrices = ()
        pieces = self.buffer.to(self._modules[0].weight.dtype).split(self._sizes)
        ups: list[Tensor] = []
        for (count, width, rank), piece in zip(self._kinds, pieces[len(self._modules) :], strict=True):
            blocks = piece.view(-1, count, width, 1, rank)
            # Along a diagonal, so that each of the joined layers sees only its own `down`.
            ups += (
                (blocks * self._diagonals[count] if count > 1 else blocks)
                .view(-1, count * width, count * rank)
                .unbind()
            )
        for module, down, up in zip(self._modules, pieces, ups, strict=False):
            module.matrices = down, up


def _groups(network: nn.Module, layers: Mapping[str, LoraLayer]) -> Iterator[tuple[str, list[str]]]:
    """The path at which each adapted module goes, and the layers that it stands for."""
    left = dict(layers)
    for parent in [path for path, _ in network.named_modules()]:
        for pattern, (name, children) in JOINS.items():
            paths = [f"{parent}.{child}" for child in children]
            if re.search(pattern, parent) and all(path in left for path in paths):
                kinds = {(left[path].down.shape, left[path].up.shape, left[path].alpha) for path in paths}
                if len(kinds) == 1 and network.get_submodule(paths[0]).bias is None:
                    yield f"{parent}.{name}", paths
                    left = {path: layer for path, layer in left.items() if path not in paths}
    yield from ((path, [path]) for path in left)


def _adapt(network: nn.Module, target: str, paths: list[str], layer: LoraLayer) -> Adapted:
    bases, (parent, _, name) = [network.get_submodule(path) for path in paths], target.rpartition(".")
    spatial = isinstance(bases[0], nn.Conv2d) and name not in ("proj_in", "proj_out")  # those are given tokens
    module, owner = Adapted(bases, layer.scale, spatial=spatial), network.get_submodule(parent)
    for path in set(paths) - {target}:
        delattr(owner, path.rpartition(".")[2])
    setattr(owner, name, module)
    return module
