"""What each operator would allocate on an NVIDIA card. Meta tensors, which have shapes and no values, stand for it."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.vram.allocator import rounded_up

aten = torch.ops.aten
_attention_on_host = torch.nn.functional.scaled_dot_product_attention

CARD = torch.device("meta")
LEAST_LEFT_UNCOMPUTED = 2**17  # values in a host tensor, from which it is taken for weights
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.addmm_.default, aten.bmm.default, aten.baddbmm.default}


class Result:
    """A tensor that an operator returns, without its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape = tensor.shape
        self._strides = tensor.stride()
        self._dtype = tensor.dtype

    def make(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self._shape, self._strides, dtype=self._dtype, device=device)


class Operators(TorchDispatchMode):
    """Tells the card of every tensor made on it. Small host tensors are really computed, as they steer the program."""

    results: ClassVar[dict[Any, Any]] = {}  # shared, as working out shapes is most of the time

    def __init__(self, card: Any) -> None:
        super().__init__()
        self._card = card

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = _kind(operator)
        if kind == "view":
            return operator(*args, **kwargs)
        if kind == "many in place":
            return None
        tensors: list[Tensor] = []
        signature = operator, _signature(args, tensors), _signature(tuple(kwargs.items()), tensors)
        from_card = any(tensor.is_meta for tensor in tensors)
        device = kwargs.get("device") or (CARD if from_card else torch.device("cpu"))
        if self._card.integers_stay_on_host and device == CARD and not from_card and _gives_integers(args, kwargs):
            device = torch.device("cpu")
            kwargs = kwargs | {"device": device}
        on_host = not from_card and device != CARD
        if on_host and all(tensor.numel() < LEAST_LEFT_UNCOMPUTED for tensor in tensors):
            outputs = operator(*args, **kwargs)
            if kind == "new":
                self._card.host.hold(outputs)
            return outputs
        if operator is aten._local_scalar_dense.default:
            return True if args[0].dtype == torch.bool else 1  # all is finite, and replays agree
        if operator in PRODUCTS:
            self._card.use_cublas()
        if kind == "in place":
            return args[0]
        if operator is aten.index.Tensor and any(
            _is_host_mask(index) for index in args[1]
        ):  # its values give the shape
            self.results[signature] = Result(operator(Result(args[0]).make(CARD), args[1]))
        if signature not in self.results:
            self.results[signature] = tree_map_only(Tensor, Result, _on_meta(operator, args, kwargs))
        outputs = _make_tensors(self.results[signature], device)
        if device != CARD:
            self._card.host.hold(outputs)
            return _readable(outputs)
        self._allocate(outputs, _scratch_sizes(operator, args))
        return outputs

    def _allocate(self, outputs: Any, scratch_sizes: list[int]) -> None:
        """Takes the outputs' memory on the card, while the kernel holds its scratch space."""
        scratch = [self._card.allocate(size) for size in scratch_sizes if size]
        try:
            for tensor in outputs if isinstance(outputs, list | tuple) else [outputs]:
                if isinstance(tensor, Tensor):
                    self._card.hold(tensor)
        finally:
            for block in scratch:
                self._card.free(block)


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *more: Any, **named: Any
) -> Tensor:
    """Attends with a card's fused kernel. On meta tensors PyTorch would form the whole matrix of scores."""
    if query.is_cpu:
        return _attention_on_host(query, key, value, attn_mask, *more, **named)
    return aten._scaled_dot_product_efficient_attention(query, key, value, attn_mask, query.requires_grad)[0]


@cache
def _kind(operator: Any) -> Literal["view", "in place", "many in place", "new"]:
    schema = operator._schema
    if operator.is_view or operator is aten._unsafe_view.default or operator.namespace not in ("aten", "bitsandbytes"):
        return "view"
    if schema.is_mutable:
        return "in place" if schema.returns else "many in place"
    return "new"


def _gives_integers(args: Any, kwargs: Any) -> bool:
    """Whether a copy to another device, or an operator that makes a tensor from numbers, gives integers or a mask."""
    if dtype := kwargs.get("dtype") or getattr(args[0], "dtype", None):
        return not dtype.is_floating_point
    return all(isinstance(argument, int) for argument in args)


def _is_host_mask(index: Tensor | None) -> bool:
    return index is not None and index.is_cpu and index.dtype == torch.bool


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    """Returns a key with all that a result's layout can depend on. Adds the tensors that it meets to the list."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_signature(item, tensors) for item in value])
    return float if isinstance(value, float) else value


def _on_meta(operator: Any, args: Any, kwargs: Any) -> Any:
    """Returns the operator's outputs as meta tensors, in the layout that a card would give them."""
    args = tree_map_only(Tensor, lambda tensor: Result(tensor).make(CARD), args)
    if "device" in kwargs:
        kwargs = kwargs | {"device": CARD}
    outputs = operator(*args, **kwargs)
    if _in_channels_last(operator, args):
        return tree_map_only(Tensor, _channels_last, outputs)
    return outputs


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _operands(operator: Any, args: Any) -> list[Tensor]:
    """Returns a convolution's tensors, which end with its images and filters. Empty for other operators."""
    if operator is aten.convolution.default:
        return list(args[:2])
    if operator is aten.convolution_backward.default:
        return list(args[:3])
    return []


def _in_channels_last(operator: Any, args: Any) -> bool:
    """Whether cuDNN would work in channels-last, as it does if either the images or the filters are."""
    suggested: Callable[[Tensor], Any] = torch._prims_common.suggest_memory_format
    return any(suggested(tensor) == torch.channels_last for tensor in _operands(operator, args)[-2:])


def _scratch_sizes(operator: Any, args: Any) -> list[int]:
    """Returns the bytes that a kernel takes for itself while it runs."""
    if operands := _operands(operator, args):
        layout = torch.channels_last if _in_channels_last(operator, args) else torch.contiguous_format
        return [tensor.nbytes for tensor in operands if not tensor.is_contiguous(memory_format=layout)]
    if operator is aten._scaled_dot_product_efficient_attention_backward.default:
        batch, heads, tokens, width = args[1].shape
        return [4 * batch * heads * tokens * rounded_up(width, 32)]  # the queries' gradient, added up in fp32
    if operator in (aten.native_layer_norm.default, aten.native_layer_norm_backward.default):
        return [args[0].nbytes] if not args[0].is_contiguous() else []
    return []


def _make_tensors(results: Any, device: torch.device) -> Any:
    if isinstance(results, list | tuple):
        return type(results)([_make_tensors(result, device) for result in results])
    return results.make(device) if isinstance(results, Result) else results


def _readable(outputs: Any) -> Any:
    """Gives values to what the host may look at: zeros for figures, and stripes for an image, which is never blank.

    A mask is true throughout, so no text is cut as padding.
    """
    for tensor in tree_leaves(outputs):
        if tensor.dtype == torch.uint8 and tensor.ndim == 3:
            tensor.zero_()[: len(tensor) // 2] = 255
        elif tensor.numel() < 2**15:
            tensor.fill_(tensor.dtype == torch.bool)
    return outputs
