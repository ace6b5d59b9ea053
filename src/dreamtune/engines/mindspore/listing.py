"""Writes an exported graph out as Python source, which is what `jit` compiles."""

import math
import operator
from collections.abc import Sequence
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from dreamtune.engines.mindspore.rules import IMPLIED, RULES, Value
from dreamtune.errors import DreamtuneError

# Long tuples make compiling tens of times as slow, and fail at a few hundred items. So every tensor is an argument
# of its own, and a split into many pieces, such as that of the LoRA's buffer, is made in stages.
MOST_PIECES = 8
SPLITS = ("chunk", "split", "split_with_sizes", "unbind")
MODULE = """
import mindspore
from dreamtune.engines.mindspore.operators import *

def loss({arguments}):
    {body}

def gradient({arguments}):
    values, gradients = mindspore.value_and_grad(loss, ({positions},), has_aux=True)({arguments})
    return values[1], gradients
"""


class Listing:
    def __init__(self, program: torch.export.ExportedProgram, leaves: Sequence[Tensor]) -> None:
        """Whatever depends on neither the batch nor a leaf is computed here by PyTorch, and joins `frozen`."""
        self.frozen: dict[object, Tensor] = {}
        self._lines: list[str] = []
        self._fixed: dict[fx.Node, Any] = {}
        self._varying: dict[fx.Node, Any] = {}  # a Value, or a list of them
        self._leaves, self._columns = len(leaves), len(program.graph_signature.user_inputs)
        learning, columns = {_identity(leaf): index for index, leaf in enumerate(leaves)}, count()
        constants = program.graph_signature.inputs_to_lifted_tensor_constants
        for node in program.graph.nodes:
            if node.name in constants:
                tensor: Any = program.constants[constants[node.name]]
                if (index := learning.get(_identity(tensor))) is None:
                    self._fixed[node] = tensor.detach()
                else:
                    flat = Value(f"leaf{index}", (tensor.numel(),), torch.float32)
                    self._assign(node, flat.view(tuple(tensor.shape)).to(tensor.dtype))
            elif node.op == "placeholder":
                self._assign(node, f"batch{next(columns)}")
            elif node.op == "output":
                loss = self._argument(node.args[0][0])
                self._lines.append(f"return {loss} * scale, {loss}")
            elif node.target is not torch.ops.aten._assert_tensor_metadata.default:
                self._apply(node)

    def text(self) -> str:
        """A module whose `gradient` takes the leaves, `frozen`, the batch and the loss scale."""
        kinds = {"leaf": self._leaves, "frozen": len(self.frozen), "batch": self._columns}
        names = [f"{kind}{index}" for kind, number in kinds.items() for index in range(number)]
        # One to a line, as MindSpore logs errors about long ones.
        arguments, positions = ",\n".join([*names, "scale"]), ",\n".join(map(str, range(self._leaves)))
        return MODULE.format(arguments=arguments, positions=positions, body="\n    ".join(self._lines))

    def _apply(self, node: Any) -> None:
        if all(source in self._fixed for source in node.all_input_nodes):
            arguments, keywords = fx.map_arg((node.args, node.kwargs), self._fixed.__getitem__)
            self._fixed[node] = node.target(*arguments, **keywords)
        elif node.target is operator.getitem:
            self._assign(node, self._varying[node.args[0]][node.args[1]].view(tuple(node.meta["val"].shape)))
        else:
            name, given, result = node.target.overloadpacket.__name__, self._arguments(node), node.meta["val"]
            if name in SPLITS:
                sizes = [1 if name == "unbind" else piece.shape[given.dim] for piece in result]
                self._varying[node] = self._split(given.self, given.dim % len(given.self.shape), sizes)
            elif code := name in RULES and RULES[name](given, result):
                self._assign(node, code)
            else:
                raise DreamtuneError(f"--engine mindspore lacks {node.target} as this run uses it. Use --engine torch.")

    def _split(self, whole: Value, axis: int, sizes: list[int]) -> list[Value]:
        if len(sizes) == 1:
            return [whole]
        stride = math.ceil(len(sizes) / MOST_PIECES)
        groups = [sizes[start : start + stride] for start in range(0, len(sizes), stride)]
        name, pieces = self._write(f"split({whole}, {tuple(map(sum, groups))}, {axis})"), []
        for index, group in enumerate(groups):
            shape = (*whole.shape[:axis], sum(group), *whole.shape[axis + 1 :])
            pieces += self._split(Value(f"{name}[{index}]", shape, whole.dtype), axis, group)
        return pieces

    def _write(self, code: str | Value) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {code}")
        return name

    def _assign(self, node: fx.Node, code: str | Value) -> None:
        self._varying[node] = Value(self._write(code), tuple(node.meta["val"].shape), node.meta["val"].dtype)

    def _arguments(self, node: Any) -> SimpleNamespace:
        defaults = {argument.name: argument.default_value for argument in node.target._schema.arguments}
        given = IMPLIED | defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs
        values = {name: self._argument(value) for name, value in given.items()}
        if torch.Tag.pointwise in node.target.tags:  # MindSpore promotes types by other rules
            values |= {name: x.to(node.meta["val"].dtype) for name, x in values.items() if isinstance(x, Value)}
        return SimpleNamespace(**values)

    def _argument(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return tuple(map(self._argument, given))
        if not isinstance(given, fx.Node):
            return given
        if given in self._varying:
            return self._varying[given]
        tensor = self.frozen.setdefault(_identity(self._fixed[given]), self._fixed[given])
        return Value(f"frozen{list(self.frozen).index(_identity(tensor))}", tuple(tensor.shape), tensor.dtype)


def _identity(tensor: Tensor) -> object:
    """Export hands back other objects on the same memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
