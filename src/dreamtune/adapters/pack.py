"""All of a network's adapter weights in one fp32 buffer, so that a step casts once and adds up its gradient once.

With peft's layers, the casts and the small products around them are half of a step's operations.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dreamtune.adapters.modules import Adapted, Decomposed, Kronecker
from dreamtune.formats.lora.layers import KronLayer, Layer, tensors_of, with_tensors

Run = list[tuple[str, str]]  # tensors that lie end to end and are used as one: each a layer's path and a role

# Projections of one input, which become one wider product.
JOINS = {r"attn1$": ("to_qkv", ("to_q", "to_k", "to_v")), r"attn2$": ("to_kv", ("to_k", "to_v"))}


class Pack:
    """The buffer holds each LoRA module's `down`, the `up`s of each kind of module, LoKrs, and DoRAs' magnitudes."""

    def __init__(self, network: Any, layers: Mapping[str, Layer], *, trainable: bool, offload: bool = False) -> None:
        """Puts the layers into the network. `weights` and `layers` are views of the buffer.

        With `offload`, the buffer lies in system memory, and only its cast copy goes to the device.
        """
        layers = {path: _shaped(layer, network.get_submodule(path).weight.shape) for path, layer in layers.items()}
        members = {
            _adapt(network, target, paths, layers[paths[0]]): paths for target, paths in _groups(network, layers)
        }
        self._krons = {module: layers[paths[0]] for module, paths in members.items() if isinstance(module, Kronecker)}
        # A kind is a number of joined layers, their width and their rank.
        self._kinds: dict[tuple[int, int, int], list[Adapted]] = defaultdict(list)
        for module, (path, *joined) in members.items():
            if module not in self._krons:
                self._kinds[1 + len(joined), layers[path].shape[0], layers[path].rank].append(module)
        self._loras = [module for kind in self._kinds.values() for module in kind]
        self._doras = [module for module in self._loras if isinstance(module, Decomposed)]
        self.ranks = [[layers[path].rank for path in members[module]] for module in (*self._loras, *self._krons)]

        def run(role: str, *modules: Adapted) -> Run:
            return [(path, role) for module in modules for path in members[module]]

        runs = [run("down", module) for module in self._loras] + [run("up", *kind) for kind in self._kinds.values()]
        runs += [run(role, module) for module, layer in self._krons.items() for role in tensors_of(layer)]
        runs += [run("magnitude", module) for module in self._doras]
        self._like = next(iter(members)).weight
        self._diagonals = {count: torch.eye(count).to(self._like)[:, None, :, None] for count, *_ in self._kinds}
        self._fill(runs, layers, torch.device("cpu") if offload else self._like.device, trainable=trainable)

    def _fill(self, runs: Sequence[Run], layers: Mapping[str, Layer], device: torch.device, *, trainable: bool) -> None:
        values = {key: tensors_of(layers[key[0]])[key[1]] for run in runs for key in run}
        self._sizes = [sum(values[key].numel() for key in run) for run in runs]
        dtype = torch.float32 if trainable or self._doras else self._like.dtype
        self.buffer = torch.cat([value.flatten().float().cpu() for value in values.values()]).to(device, dtype)
        self.buffer.requires_grad_(trainable).grad = torch.zeros_like(self.buffer) if trainable else None
        self.weights: dict[str, nn.Parameter] = {}
        start = 0
        for (path, role), value in values.items():
            span, start = slice(start, start + value.numel()), start + value.numel()
            self.weights[f"{path}.{role}"] = weight = nn.Parameter(self.buffer.detach()[span].view(value.shape))
            weight.grad = None if self.buffer.grad is None else self.buffer.grad[span].view(value.shape)
        self.layers = {
            path: with_tensors(layer, {role: self.weights[f"{path}.{role}"].detach() for role in tensors_of(layer)})
            for path, layer in layers.items()
        }

    def cast(self, kept: Tensor | None = None) -> None:
        """To be called before each pass through the network, with dropout's factors if it has any."""
        # The last pass's views go first. They keep its autograd node alive, and with it the stream it ran on.
        for module in (*self._loras, *self._krons):
            module.matrices, module.kept = (), None
        pieces = iter(self.buffer.to(self._like).split(self._sizes))
        downs, ups = [next(pieces) for _ in self._loras], list[Tensor]()
        for count, width, rank in self._kinds:
            blocks = next(pieces).view(-1, count, width, 1, rank)
            # Along a diagonal, so that each of the joined layers sees only its own `down`.
            blocks = blocks * self._diagonals[count] if count > 1 else blocks
            ups += blocks.view(-1, count * width, count * rank).unbind()
        for module, down, up in zip(self._loras, downs, ups, strict=True):
            module.matrices = down, up
        for module, layer in self._krons.items():
            module.matrices = tuple(next(pieces).view(tensor.shape) for tensor in tensors_of(layer).values())
        if self._doras:
            sizes = self._sizes[-len(self._doras) :]
            magnitudes = self.buffer[-sum(sizes) :].to(self._like.device).split(sizes)
            for module, magnitude in zip(self._doras, magnitudes, strict=True):
                module.matrices += (magnitude,)
        if kept is not None:
            factors = kept.to(self._like.dtype).split([sum(ranks) for ranks in self.ranks], dim=-1)
            for module, own in zip((*self._loras, *self._krons), factors, strict=True):
                module.kept = own


def _shaped(layer: Layer, weight: torch.Size) -> Layer:
    """Files differ on whether a 1x1 convolution's matrices have a kernel."""
    outputs, inputs, *kernel = weight
    if isinstance(layer, KronLayer):
        whole = layer.down.reshape(layer.rank, inputs // layer.outer.shape[1], *kernel)
        return with_tensors(layer, {"down": whole if layer.up is None else whole.flatten(1)})
    up = layer.up.reshape(outputs, -1, *[1] * len(kernel))
    return with_tensors(layer, {"down": layer.down.reshape(-1, inputs, *kernel), "up": up})


def _groups(network: nn.Module, layers: Mapping[str, Layer]) -> Iterator[tuple[str, list[str]]]:
    """The path at which each adapted module goes, and the layers that it stands for."""
    left = dict(layers)
    for parent in [path for path, _ in network.named_modules()]:
        for pattern, (name, children) in JOINS.items():
            paths = [f"{parent}.{child}" for child in children]
            if re.search(pattern, parent) and all(
                path in left and _module(left[path]) is not Kronecker for path in paths
            ):
                kinds = {(_module(left[path]), left[path].shape, left[path].rank, left[path].alpha) for path in paths}
                if len(kinds) == 1 and network.get_submodule(paths[0]).bias is None:
                    yield f"{parent}.{name}", paths
                    left = {path: layer for path, layer in left.items() if path not in paths}
    yield from ((path, [path]) for path in left)


def _module(layer: Layer) -> type[Adapted]:
    return Kronecker if isinstance(layer, KronLayer) else Adapted if layer.magnitude is None else Decomposed


def _adapt(network: nn.Module, target: str, paths: list[str], layer: Layer) -> Adapted:
    bases, (parent, _, name) = [network.get_submodule(path) for path in paths], target.rpartition(".")
    spatial = isinstance(bases[0], nn.Conv2d) and name not in ("proj_in", "proj_out")  # those are given tokens
    module, owner = _module(layer)(bases, layer.scale, spatial=spatial), network.get_submodule(parent)
    for path in set(paths) - {target}:
        delattr(owner, path.rpartition(".")[2])
    setattr(owner, name, module)
    return module
