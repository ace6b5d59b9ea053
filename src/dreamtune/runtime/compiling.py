"""torch.compile on a network's repeated blocks, which fuses the work between their products. Nothing requires it."""

import logging
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from dreamtune.errors import first_line
from dreamtune.files import digest

Run = Callable[..., Any]

BACKEND = "inductor"
MOST_VERSIONS = 32  # of one kind of block: recomputed or not, first or later, and for one size or for any


def has_compiler(device: torch.device) -> bool:
    """Returns whether what torch.compile needs for this device seems to be installed."""
    if device.type == "cpu":
        return bool(shutil.which(os.environ.get("CXX", "cl" if os.name == "nt" else "g++")))
    return device.type in ("cuda", "xpu") and find_spec("triton") is not None


class BlockCompiler:
    """Blocks of one class and width share their compiled code. Once compiling has failed, all run as they are."""

    def __init__(self, blocks: Sequence[nn.Module], run: Run, on_failure: Callable[[str], None]) -> None:
        """`run` calls a block, which is its first argument."""
        logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)  # advice for programmers
        self.active = True
        self._run = run
        self._compiled: WeakKeyDictionary[nn.Module, Run] = WeakKeyDictionary()
        for block in blocks:
            widths = [layer.in_features for layer in block.modules() if hasattr(layer, "in_features")]
            self._compiled[block] = _compiled(run, digest(type(block), widths), getattr(block, "attend", None))
        self._on_failure = on_failure

    def __call__(self, block: nn.Module, *inputs: Any, **options: Any) -> Any:
        from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

        if self.active and torch.is_grad_enabled() and block in self._compiled:
            try:
                with _configured():
                    return self._compiled[block](block, *inputs, **options)
            except (TorchDynamoException, FailOnRecompileLimitHit) as error:
                self.give_up(first_line(getattr(error, "inner_exception", error)))
        return self._run(block, *inputs, **options)

    def give_up(self, reason: str) -> None:
        self.active = False
        self._on_failure(reason)


@cache
def _compiled(run: Run, kind: str, attend: Callable[..., Any] | None) -> Run:
    """Returns a compiled copy of `run` for one kind of block.

    PyTorch leaves open each size that it has seen vary in one piece of code. Kernels for any width are far slower.
    """
    copy = FunctionType(run.__code__.replace(co_name=f"{run.__name__}_{kind[:8]}"), run.__globals__)
    return torch.compile(copy, fullgraph=True, backend=_backend(attend))


def _backend(attend: Callable[..., Any] | None) -> Any:
    """Returns Inductor, which is given `attend`, if there is one, in the place of PyTorch's attention."""
    if attend is None:
        return BACKEND

    def with_attention(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
        for module in graph.modules():
            if isinstance(module, torch.fx.GraphModule):
                for node in module.graph.nodes:
                    if node.target is scaled_dot_product_attention:
                        node.target = attend
                module.recompile()
        return torch._dynamo.lookup_backend(BACKEND)(graph, example_inputs)

    return with_attention


@contextmanager
def _configured() -> Iterator[None]:
    with (
        torch._dynamo.config.patch(recompile_limit=MOST_VERSIONS),
        # Or the backward pass would be compiled when it first runs, where a failure could not be caught.
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        warnings.catch_warnings(action="ignore"),
    ):
        yield
