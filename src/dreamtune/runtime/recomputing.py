"""Gradient checkpointing that repeats only what the backward pass needs. It changes no result.

A linear layer's product is left out of the repetition if no gradient depends on its value, as with a block's last
projections. That is read off the block's autograd graph, in every pass. Attention's outputs may be kept besides.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from dreamtune.runtime.frozen.layer import FrozenLinear, frozen_product

aten = torch.ops.aten

PRODUCTS = (functional.linear, frozen_product)
MATRIX_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)  # one of which `linear` comes down to
ATTENTION_OPERATORS = {
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_cudnn_attention",
    "aten::_scaled_dot_product_fused_attention_overrideable",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "dreamtune::attend",
}
# Autograd's nodes whose backward pass reads neither their inputs nor their result. One that is missing only costs time.
READ_NOTHING = {
    "AddBackward0",
    "CatBackward0",
    "CloneBackward0",
    "SliceBackward0",
    "SplitWithSizesBackward0",
    "ToCopyBackward0",
    "UnsafeViewBackward0",
    "ViewBackward0",
}


def recomputed(block: nn.Module, *inputs: Any, keep_attention_outputs: bool = False) -> Any:
    """Calls the block with gradient checkpointing."""
    if not torch.is_grad_enabled():
        return block(*inputs)
    if torch.compiler.is_compiling():  # the compiler drops unread products by itself
        if keep_attention_outputs:
            return _checkpoint(block, inputs, context_fn=_attention_contexts)
        return _checkpoint(block, inputs)
    notes = _Notes()
    first_pass = _FirstPass(notes, keep_attention_outputs)
    outputs = _checkpoint(block, inputs, context_fn=lambda: (first_pass, _Repetition(notes)))
    notes.unread_products = _unread(first_pass.products, outputs)
    first_pass.products.clear()  # the graph refers to it, so this would be a cycle
    return outputs


def _checkpoint(block: nn.Module, inputs: tuple[Any, ...], **options: Any) -> Any:
    """No generator state is saved, so that a graph can capture it."""
    return checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=False, **options)


def _attention_contexts() -> Any:
    """Returns a context that keeps what attention's kernels return, and one in which they return it again."""

    def policy(context: Any, operator: Any, /, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        return CheckpointPolicy.MUST_SAVE if _is_attention(operator) else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _is_attention(function: Any) -> bool:
    """Returns whether this is a function that attends."""
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name in ATTENTION_OPERATORS
    return function is functional.scaled_dot_product_attention


@dataclass
class _Notes:
    """What one call of a block leaves for its repetition. Products and attentions are numbered as they ran."""

    unread_products: set[int] = field(default_factory=set)
    kept_attentions: list[Any] = field(default_factory=list)  # the second of each one's `_attention_contexts`


class _FirstPass(TorchFunctionMode):
    """A dispatch mode takes far longer for each operation, so here and below one is entered only around a few."""

    def __init__(self, notes: _Notes, keep_attention_outputs: bool) -> None:
        self.products: list[Node | None] = []
        self._notes = notes
        self._keep_attention_outputs = keep_attention_outputs

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._keep_attention_outputs and _is_attention(function):
            keeping, replaying = _attention_contexts()
            self._notes.kept_attentions.append(replaying)
            with keeping:
                return function(*args, **kwargs or {})
        outputs = function(*args, **kwargs or {})
        if function in PRODUCTS:
            self.products.append(outputs.grad_fn)
        return outputs


class _Repetition(TorchFunctionMode):
    """NaN stands in for an unread product, so that a gradient which did depend on it could not pass for right."""

    def __init__(self, notes: _Notes) -> None:
        self._notes = notes

    def __enter__(self) -> Any:
        self._products = 0
        self._kept_attentions = iter(self._notes.kept_attentions)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._notes.kept_attentions and _is_attention(function):
            with next(self._kept_attentions):
                return function(*args, **kwargs or {})
        if function in PRODUCTS:
            is_unread = self._products in self._notes.unread_products
            self._products += 1
            if is_unread and function is frozen_product:
                return _instead_of_frozen_product(*args)
            if is_unread:
                with _WithoutMatrixProducts():  # type: ignore[no-untyped-call]
                    return function(*args, **kwargs or {})
        return function(*args, **kwargs or {})


def _instead_of_frozen_product(tokens: Tensor, layer: FrozenLinear) -> Tensor:
    """Returns NaN (tokens, outputs) that needs a gradient and may be changed in place. No weight is fetched."""
    nan = tokens.new_full((), math.nan, requires_grad=True)
    return nan.expand(len(tokens), layer.out_features).clone(memory_format=torch.contiguous_format)


class _WithoutMatrixProducts(TorchDispatchMode):
    """It lies beneath autograd, which therefore saves the same tensors as in the first pass."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator not in MATRIX_PRODUCTS:
            return operator(*args, **kwargs or {})
        left, right = args[-2:]
        return left.new_full((*left.shape[:-1], right.shape[-1]), math.nan)


def _unread(products: list[Node | None], outputs: Any) -> set[int]:
    """Returns the numbers of the products whose values reach these outputs without entering any gradient."""
    first = next((node for node in products if node), None)
    if first is None:
        return set()
    ends = [output.grad_fn for output in tree_leaves(outputs) if isinstance(output, Tensor) and output.grad_fn]
    nodes = _upstream(ends, first)
    read = _upstream([each for node in nodes for each in _read_inputs(node)], first)
    return {number for number, node in enumerate(products) if node in nodes and node not in read}


def _upstream(ends: Iterable[Node | None], first: Node) -> set[Node]:
    """Returns these nodes and all that they are computed from, back to `first`, the oldest that matters."""
    oldest = first._sequence_nr()
    found = set()
    waiting = list(ends)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node._sequence_nr() >= oldest:
            found.add(node)
            waiting.extend(_inputs(node))
    return found


def _inputs(node: Node) -> list[Node | None]:
    """Returns the node that made each input, or None for one that needs no gradient."""
    return [source for source, _ in node.next_functions]


def _read_inputs(node: Node) -> list[Node | None]:
    """Returns those of a node's inputs on whose values its backward pass may depend."""
    name = node.name()
    inputs = _inputs(node)
    if name in READ_NOTHING:
        return []
    if name == "MulBackward0" and None in inputs:  # a gate that does not learn, which alone is read
        return []
    if name == "AddmmBackward0":  # the first is only added, as a frozen product is to its LoRA's
        return inputs[1:]
    return inputs
