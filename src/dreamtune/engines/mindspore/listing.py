"""Writes an exported graph out as Python source, which is what `jit` compiles."""

import math
import operator
from collections.abc import Sequence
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
    """The source of a loss and its gradient, written a line for each node of the exported graph."""

    def __init__(self, program: torch.export.ExportedProgram, leaves: Sequence[Tensor]) -> None:
        """Whatever depends on neither the batch nor a leaf is computed here by PyTorch, and joins `frozen`."""
        self.frozen: dict[object, Tensor] = {}  # the fixed tensors that the source refers to
        self._lines: list[str] = []
        self._fixed: dict[fx.Node, Any] = {}  # what PyTorch has computed
        self._varying: dict[fx.Node, Any] = {}  # a Value in the source, or a list of them
        self._leaf_count = len(leaves)
        self._leaf_indices = {_identity(leaf): index for index, leaf in enumerate(leaves)}
        self._batch_count = 0  # of the batch's tensors
        constants = program.graph_signature.inputs_to_lifted_tensor_constants
        for node in program.graph.nodes:
            if node.name in constants:
                self._add_constant(node, program.constants[constants[node.name]])
            elif node.op == "placeholder":
                self._assign(node, f"batch{self._batch_count}")
                self._batch_count += 1
            elif node.op == "output":
                loss = self._argument(node.args[0][0])
                self._lines.append(f"return {loss} * scale, {loss}")
            elif node.target is not torch.ops.aten._assert_tensor_metadata.default:
                self._add_call(node)

    def text(self) -> str:
        """Returns a module whose `gradient` takes the leaves, `frozen`, the batch and the loss scale."""
        names = [f"leaf{index}" for index in range(self._leaf_count)]
        names += [f"frozen{index}" for index in range(len(self.frozen))]
        names += [f"batch{index}" for index in range(self._batch_count)]
        # One to a line, as MindSpore logs errors about long ones.
        arguments = ",\n".join([*names, "scale"])
        positions = ",\n".join(str(index) for index in range(self._leaf_count))
        return MODULE.format(arguments=arguments, positions=positions, body="\n    ".join(self._lines))

    def _add_constant(self, node: fx.Node, tensor: Any) -> None:
        """Adds a tensor that the loss closes over: a leaf, which arrives flat and in fp32, or a frozen one."""
        index = self._leaf_indices.get(_identity(tensor))
        if index is None:
            self._fixed[node] = tensor.detach()
        else:
            flat = Value(f"leaf{index}", (tensor.numel(),), torch.float32)
            self._assign(node, flat.view(tuple(tensor.shape)).to(tensor.dtype))

    def _add_call(self, node: Any) -> None:
        if all(source in self._fixed for source in node.all_input_nodes):
            arguments, keywords = fx.map_arg((node.args, node.kwargs), self._fixed.__getitem__)
            self._fixed[node] = node.target(*arguments, **keywords)
        elif node.target is operator.getitem:
            split, index = node.args
            self._assign(node, self._varying[split][index].view(tuple(node.meta["val"].shape)))
        else:
            self._add_operator(node)

    def _add_operator(self, node: Any) -> None:
        name = node.target.overloadpacket.__name__
        args = self._arguments(node)
        result = node.meta["val"]
        if name in SPLITS:
            sizes = [1 if name == "unbind" else piece.shape[args.dim] for piece in result]
            self._varying[node] = self._split(args.self, args.dim % len(args.self.shape), sizes)
            return
        code = RULES[name](args, result) if name in RULES else None
        if code is None:
            raise DreamtuneError(f"--engine mindspore lacks {node.target} as this run uses it. Use --engine torch.")
        self._assign(node, code)

    def _split(self, whole: Value, axis: int, sizes: list[int]) -> list[Value]:
        """Returns pieces of these sizes, split off at most MOST_PIECES at a time."""
        if len(sizes) == 1:
            return [whole]
        group_length = math.ceil(len(sizes) / MOST_PIECES)
        groups = [sizes[start : start + group_length] for start in range(0, len(sizes), group_length)]
        name = self._write(f"split({whole}, {tuple(map(sum, groups))}, {axis})")
        pieces = []
        for index, group in enumerate(groups):
            shape = (*whole.shape[:axis], sum(group), *whole.shape[axis + 1 :])
            pieces += self._split(Value(f"{name}[{index}]", shape, whole.dtype), axis, group)
        return pieces

    def _write(self, code: str | Value) -> str:
        """Adds a line that gives the code's result a name, and returns the name."""
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {code}")
        return name

    def _assign(self, node: fx.Node, code: str | Value) -> None:
        result = node.meta["val"]
        self._varying[node] = Value(self._write(code), tuple(result.shape), result.dtype)

    def _arguments(self, node: Any) -> SimpleNamespace:
        """Returns all of an operator's arguments, under their names in ATen."""
        defaults = {argument.name: argument.default_value for argument in node.target._schema.arguments}
        positional = dict(zip(defaults, node.args, strict=False))
        by_name = IMPLIED | defaults | positional | node.kwargs
        values = {name: self._argument(value) for name, value in by_name.items()}
        if torch.Tag.pointwise in node.target.tags:  # MindSpore promotes types by other rules
            for name, value in values.items():
                if isinstance(value, Value):
                    values[name] = value.to(node.meta["val"].dtype)
        return SimpleNamespace(**values)

    def _argument(self, argument: Any) -> Any:
        """Returns the argument with a Value in place of each node."""
        if isinstance(argument, list | tuple):
            return tuple(map(self._argument, argument))
        if not isinstance(argument, fx.Node):
            return argument
        if argument in self._varying:
            return self._varying[argument]
        tensor = self._fixed[argument]
        key = _identity(tensor)
        self.frozen.setdefault(key, tensor)
        return Value(f"frozen{list(self.frozen).index(key)}", tuple(tensor.shape), tensor.dtype)


def _identity(tensor: Tensor) -> object:
    """Returns a key for the tensor's memory, as export hands back other objects on the same memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
