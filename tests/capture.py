"""Stand-ins for a CUDA graph: guards against what it cannot hold, and a tape that replays as it does."""

from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.counts import HOST_READS


class NoHostOperations(TorchDispatchMode):
    """Refuses every operator that makes a GPU wait, sends it data from the host, or draws a random number."""

    operators = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators += 1
        assert not HOST_READS & set(operator.tags), operator
        assert operator is not torch.ops.aten.lift_fresh.default, "a tensor made from host data"
        assert torch.Tag.nondeterministic_seeded not in operator.tags or "attention" in str(operator), operator
        return operator(*args, **kwargs or {})


class NoHostMethods(TorchFunctionMode):
    """The reads that bypass the dispatcher on a CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"), function
        return function(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    """Like a CUDA graph, replays the same operators on the same memory with the same Python values."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        outputs = operator(*args, **kwargs or {})
        if not operator.is_view:
            # Aliases pin today's memory, and holding the tensors themselves would change how autograd reuses them.
            frozen = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, outputs))
            self.calls.append((operator, *frozen))
        return outputs

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, outputs in self.calls:
            for old, new in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and new is not None and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class TapeRecorder:
    def __init__(self):
        self.replays = []

    def session(self):
        return nullcontext()

    def record(self, work):
        with Tape() as tape:
            work()
        return lambda: self.replays.append(tape.replay())
