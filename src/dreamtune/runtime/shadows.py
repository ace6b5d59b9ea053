"""Runs a network without its weights, to count the memory that it would take.

A meta tensor draws token ids and masks onto its own device, where the code that reads them fails. A shadow is a meta
tensor that claims to be on the CPU, so whatever does not depend on a weight is really computed.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
META = torch.device("meta")


class Shadow(Tensor):
    """A tensor with a shape and no values. Whatever is computed from one is a shadow too."""

    meta: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, meta: Tensor) -> "Shadow":
        shadow = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        shadow.meta = meta
        return shadow

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator is aten._local_scalar_dense.default:
            return True if args[0].dtype == torch.bool else 1
        if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            return args[0]
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = META
        if operator.is_view or operator is aten._unsafe_view.default:
            outputs = operator(args[0].meta, *args[1:], **kwargs)
        else:
            outputs = _new_outputs(operator, args, kwargs)
        return tree_map_only(Tensor, Shadow, outputs)


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=META)


_known_outputs: dict[Hashable, Any] = {}  # PyTorch works shapes out slowly, and layers repeat


def _new_outputs(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns the operator's outputs as meta tensors."""
    if operator is aten.index.Tensor:  # a mask's values decide the shape
        indices = tree_map_only(Shadow, _as_meta, args[1])
        return operator(_as_meta(args[0]), indices)
    key = operator, _signature(args), _signature(tuple(kwargs.items()))
    if key not in _known_outputs:
        args, kwargs = tree_map_only(Tensor, _as_meta, (args, kwargs))
        _known_outputs[key] = operator(*args, **kwargs)
    return tree_map_only(Tensor, _as_meta, _known_outputs[key])


def _as_meta(tensor: Tensor) -> Tensor:
    return _Layout.of(tensor).empty()


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Layout.of(value)
    if isinstance(value, list | tuple):
        return tuple([_signature(item) for item in value])
    return type(value), value  # 1 and 1.0 are equal, and may give outputs of different types


def shadow(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return Shadow(torch.empty(shape, dtype=dtype, device=META))


def give_shadows(network: nn.Module, dtype: torch.dtype) -> None:
    """Replaces each of the network's weights with a frozen shadow of this type, and its buffers likewise."""
    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            module._parameters[name] = nn.Parameter(shadow(weight.shape, dtype), requires_grad=False)
        for name, buffer in list(module.named_buffers(recurse=False)):
            is_loaded = buffer.is_floating_point() and name not in module._non_persistent_buffers_set
            module._buffers[name] = shadow(buffer.shape, dtype if is_loaded else buffer.dtype)


class Tally(TorchDispatchMode):
    """Within this, `live` follows the bytes of the tensors that are made, shadows or not, and `peak` their most."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = 0
        self.peak = 0
        self.scores = 0  # that attention has computed
        self.attended = 0  # the bytes that it has returned
        self._sizes: dict[weakref.ref[Any], int] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = operator(*args, **kwargs or {})
        if operator is aten._scaled_dot_product_flash_attention_for_cpu.default:
            query, key = args[:2]
            self.scores += query.shape[:-1].numel() * key.shape[-2]
            self.attended += stored_bytes(outputs)
        if not (operator.is_view or operator._schema.is_mutable or operator is aten._unsafe_view.default):
            for storage in _storages(outputs):
                self._sizes[weakref.ref(storage, self._freed)] = storage.nbytes()
                self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
        return outputs

    def _freed(self, storage: weakref.ref[Any]) -> None:
        self.live -= self._sizes.pop(storage)


def stored_bytes(values: Any) -> int:
    """Returns the memory that the tensors among these nested values keep alive."""
    return sum(storage.nbytes() for storage in _storages(values))


def _storages(values: Any) -> list[Any]:
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    storages = [(tensor.meta if isinstance(tensor, Shadow) else tensor).untyped_storage() for tensor in tensors]
    return list({id(storage): storage for storage in storages}.values())
