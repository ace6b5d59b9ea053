"""How each of PyTorch's operators is written as a call to `operators`."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

DTYPES = {torch.float32: "mindspore.float32", torch.float16: "mindspore.float16"}


@dataclass(frozen=True)
class Value:
    """A tensor in the source that is being written."""

    code: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __repr__(self) -> str:
        return self.code

    def to(self, dtype: torch.dtype) -> "Value":
        return self if dtype == self.dtype else Value(f"cast({self}, {DTYPES[dtype]})", self.shape, dtype)

    def view(self, shape: tuple[int, ...]) -> "Value":
        return self if shape == self.shape else Value(f"reshape({self}, {shape})", shape, self.dtype)


# Takes an operator's arguments, under their names in ATen, and an example of its result. Returns the code for it,
# or None if it has no translation with these arguments.
Rule = Callable[[SimpleNamespace, Any], str | Value | None]


def _call(function: str, *names: str, **required: object) -> Rule:
    """Returns a rule that passes the named arguments to `function`, provided that the others are as `required`."""

    def rule(args: SimpleNamespace, _: Any) -> str | None:
        if any(getattr(args, name) != value for name, value in required.items()):
            return None
        passed = ", ".join(repr(getattr(args, name)) for name in names)
        return f"{function}({passed})"

    return rule


def _swap(args: SimpleNamespace, result: Any) -> str:
    order = list(range(result.ndim))
    order[args.dim0] = args.dim1 % result.ndim
    order[args.dim1] = args.dim0 % result.ndim
    return f"transpose({args.self}, {tuple(order)})"


def _slice(args: SimpleNamespace, result: Any) -> str | None:
    if args.step != 1:
        return None
    start, _, _ = slice(args.start, args.end).indices(args.self.shape[args.dim])
    corner = [0] * result.ndim
    corner[args.dim] = start
    return f"cut({args.self}, {tuple(corner)}, {tuple(result.shape)})"


def _concatenate(args: SimpleNamespace, result: Any) -> str:
    return f"concatenate({tuple(piece.to(result.dtype) for piece in args.tensors)}, {args.dim})"


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("view", "reshape", "flatten", "unflatten", "unsqueeze", "contiguous", "to"),
        lambda args, result: args.self.view(tuple(result.shape)).to(result.dtype),
    ),
    **dict.fromkeys(("cat", "concat"), _concatenate),
    "slice": _slice,
    "transpose": _swap,
    "permute": _call("transpose", "self", "dims"),
    "numpy_T": lambda args, result: f"transpose({args.self}, {tuple(range(result.ndim))[::-1]})",
    "expand": lambda args, result: f"expand({args.self}, {tuple(result.shape)})",
    "upsample_nearest2d": lambda args, result: f"enlarge({args.input}, {tuple(result.shape[2:])})",
    "dropout": lambda args, _: None if args.train and args.p else args.input,
    "repeat": _call("tile", "self", "repeats"),
    "index_select": _call("gather", "self", "dim", "index"),
    "add": _call("add", "self", "other", "alpha"),
    "sub": _call("subtract", "self", "other", "alpha"),
    "mul": _call("multiply", "self", "other"),
    "div": _call("divide", "self", "other", rounding_mode=None),
    "square": _call("square", "self"),
    "sqrt": _call("root", "self"),
    "abs": _call("absolute", "self"),
    "sin": _call("sin", "self"),
    "cos": _call("cos", "self"),
    "silu": _call("silu", "self"),
    "gelu": _call("exact_gelu", "self", approximate="none"),
    "sum": _call("total", "self", "dim", "keepdim", dtype=None),
    "mean": _call("mean", "self", "dim", "keepdim", dtype=None),
    "matmul": _call("product", "self", "other"),
    # In place is safe: later nodes take its result, and a LoRA layer keeps no other view of that tensor.
    **dict.fromkeys(("addmm", "addmm_"), _call("add_product", "self", "mat1", "mat2", "alpha", beta=1)),
    "linear": _call("linear", "input", "weight", "bias"),
    "conv2d": _call("convolve", "input", "weight", "bias", "stride", "padding", dilation=(1, 1), groups=1),
    "group_norm": _call("group_norm", "input", "num_groups", "weight", "bias", "eps"),
    "layer_norm": _call("layer_norm", "input", "normalized_shape", "weight", "bias", "eps"),
    "scaled_dot_product_attention": _call(
        "attend", "query", "key", "value", attn_mask=None, dropout_p=0, is_causal=False, scale=None
    ),
}
# What the shorter forms of an operator leave out.
IMPLIED = {"dim": None, "keepdim": False, "rounding_mode": None}
