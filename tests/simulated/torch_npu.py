"""Stands in for torch_npu: a device whose tensors wrap the CPU's, and which refuses what an Ascend card does.

SIMULATED_CARD=910 is the first card: it has no bf16, and saturates instead of overflowing.
"""

import os
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

FIRST_CARD = os.environ.get("SIMULATED_CARD") == "910"
CROSSING = (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)
status = SimpleNamespace(overflow=False, operators=0)
npu_fusion_attention = None  # transformers imports it


class Backend(_DummyBackendModule):
    utils = SimpleNamespace(
        is_support_inf_nan=lambda: not FIRST_CARD,
        get_npu_overflow_flag=lambda: status.overflow,
        clear_npu_overflow_flag=lambda: setattr(status, "overflow", False),
    )
    set_device = empty_cache = set_per_process_memory_fraction = staticmethod(lambda *_: None)
    is_bf16_supported = staticmethod(lambda including_emulation=False: not FIRST_CARD)
    get_device_properties = staticmethod(lambda _: SimpleNamespace(name="Simulated", total_memory=2**35))
    get_per_process_memory_fraction = staticmethod(lambda _: 1.0)
    mem_get_info = staticmethod(lambda _: (2**35, 2**35))
    memory_reserved = staticmethod(lambda _: 0)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])


class Wrapped(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device="npu:0", **layout)
        wrapper.inner = inner
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, *args, **kwargs or {})

    def tolist(self):
        return self.inner.tolist()


def run(operator, *args, **kwargs):
    status.operators += 1
    tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    if operator not in CROSSING and any(x.is_cpu and x.ndim for x in tensors):
        raise RuntimeError(f"{operator} mixes the CPU and the NPU")
    random = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in str(operator)
    if random or "fused_adam" in str(operator) or kwargs.get("memory_format") == torch.channels_last:
        raise RuntimeError(f"{operator} with {kwargs} is not for the NPU")
    leaves = kwargs.get("device") == torch.device("cpu")
    kwargs |= {"device": "cpu"} if kwargs.get("device") else {}
    originals = {id(x.inner) if isinstance(x, Wrapped) else id(x): x for x in tensors}
    args, kwargs = tree_map_only(Wrapped, lambda x: x.inner, (args, kwargs))

    def wrap(tensor):
        if FIRST_CARD and tensor.dtype == torch.bfloat16:
            raise RuntimeError("this NPU has no bf16")
        computed = (
            not operator.is_view and "empty" not in str(operator) and operator._opname not in ("new_full", "triu")
        )
        if FIRST_CARD and computed and tensor.dtype == torch.float16 and not tensor.isfinite().all():
            status.overflow = True
            tensor.nan_to_num_()
        if id(tensor) in originals and not operator.is_view:
            return originals[id(tensor)]
        return tensor if leaves else Wrapped(tensor)

    return tree_map_only(torch.Tensor, wrap, operator(*args, **kwargs))


_setup_privateuseone_for_python_backend("npu", Backend())
factories = torch.library.Library("_", "IMPL")
factories.fallback(run, "PrivateUse1")
