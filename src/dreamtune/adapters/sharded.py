"""Full fine-tuning through FSDP2: each process holds a slice of every weight, and gathers a block to use it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from dreamtune.models.model import Model


def shard(model: Model, parts: Sequence[str], is_used: Callable[[str], bool]) -> dict[str, Any]:
    """Returns the sharded weights that learn. Slices are fp32, and are gathered in the precision of arithmetic."""
    # It warns against changing such an output in place, which no family does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    runtime = model.runtime
    mesh = DeviceMesh.from_group(runtime.world.group(runtime.device), runtime.device.type)
    policy = MixedPrecisionPolicy(runtime.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    weights: dict[str, Any] = {}
    for part in parts:
        network = model.load_exact(part)
        for name, weight in network.named_parameters(part):
            weight.requires_grad_(is_used(name))
        for block in model.blocks(part):
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        weights |= {name: weight for name, weight in network.named_parameters(part) if weight.requires_grad}
    return weights


def local_slice(weight: Any) -> nn.Parameter:
    """The local slice of a sharded weight, with its gradient, as a plain parameter for the optimizer."""
    weight.grad = torch.zeros_like(weight)  # FSDP adds to a gradient that is already there
    with torch.no_grad():
        plain = nn.Parameter(weight.to_local().detach())
        plain.grad = weight.grad.to_local()
    return plain
