"""Changes how a network lies in memory and which code runs it, but not what it computes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

ALIGNMENT = 512  # bytes; what the allocator would give each weight
SEGMENT_GRAIN = 2 * 2**20  # bytes; the allocator takes memory from the driver in multiples of this


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Gives the module another forward pass, by swapping its class for a subclass.

    A bound method would make a cycle, which keeps a dropped network's weights in memory.
    """
    module.__class__ = _with_forward(type(module), forward)  # type: ignore[arg-type]


@cache
def _with_forward(cls: type, forward: Callable[..., Any]) -> type:
    return type(cls.__name__, (cls,), {"forward": forward, "replaces": cls})


@contextmanager
def original_forwards(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within this, `replace_forward` is undone for these modules."""
    replaced = {module: type(module) for module in modules if "replaces" in vars(type(module))}
    for module, cls in replaced.items():
        module.__class__ = vars(cls)["replaces"]
    try:
        yield
    finally:
        for module, cls in replaced.items():
            module.__class__ = cls


def move_as_one_block(network: nn.Module, device: torch.device, layout: torch.memory_format) -> None:
    """Moves a network to the device, with its weights end to end in one allocation. They must all be of one type.

    Allocated one by one, the weights of a large network would leave about 0.3 GiB of gaps in VRAM.
    """
    weights = dict(network.named_parameters())
    (dtype,) = {weight.dtype for weight in weights.values()}
    load_as_one_block(network, weights, dtype, device, layout)


def load_as_one_block(
    network: nn.Module,
    values: Mapping[str, Tensor],
    dtype: torch.dtype,
    device: torch.device,
    layout: torch.memory_format,
) -> None:
    """Does what `move_as_one_block` does, with the values of the weights and of any buffers looked up one at a time."""
    weights = dict(network.named_parameters())
    aligned_values = ALIGNMENT // dtype.itemsize
    starts = {}
    end = 0
    for name, weight in weights.items():
        starts[name] = end
        end += math.ceil(weight.numel() / aligned_values) * aligned_values
    block = new_block(end, dtype, device)
    moved = {}
    for name, weight in weights.items():
        view = _shaped_like(weight, block.narrow(0, starts[name], weight.numel()), layout)
        # `data` gives it a version counter of its own, so that changing one weight does not mark them all.
        moved[weight] = nn.Parameter(view.data.copy_(values[name].detach()), weight.requires_grad)
    # A tied weight has several names.
    state = {name: moved[weight] for name, weight in network.named_parameters(remove_duplicate=False)}
    buffers = {name: values[name] for name, _ in network.named_buffers() if name in values}
    for name, tensor in (state | buffers).items():
        owner, _, attribute = name.rpartition(".")
        setattr(network.get_submodule(owner), attribute, tensor)
    network.to(device)  # its buffers


def new_block(values: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns room for at least so many values that fills its segment of the allocator's.

    Another tensor could settle in the rest of the segment, and keep it all from going back to the driver.
    """
    grain_values = SEGMENT_GRAIN // dtype.itemsize
    return torch.empty(math.ceil(values / grain_values) * grain_values, dtype=dtype, device=device)


def _shaped_like(weight: Tensor, flat: Tensor, layout: torch.memory_format) -> Tensor:
    """Returns a view of `flat` with the weight's shape, and in this layout if the weight is a convolution's."""
    if weight.ndim == 4 and layout == torch.channels_last:
        outputs, inputs, height, width = weight.shape
        return flat.view(outputs, height, width, inputs).permute(0, 3, 1, 2)
    return flat.view(weight.shape)


def joined_rows(matrices: Sequence[Tensor]) -> Tensor:
    """Returns what `torch.cat` would, without a copy if the matrices lie end to end in one block."""
    first = matrices[0]
    for earlier, later in pairwise(matrices):
        same_block = later.untyped_storage() is first.untyped_storage()
        if not same_block or later.storage_offset() != earlier.storage_offset() + earlier.numel():
            return torch.cat(list(matrices))
    rows = sum(len(matrix) for matrix in matrices)
    return first.as_strided((rows, first.shape[1]), first.stride())
