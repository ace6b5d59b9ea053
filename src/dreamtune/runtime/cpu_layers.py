"""Sends each layer to the CPU kernel that runs it fastest. The arithmetic is the same."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dreamtune.runtime.modules import replace_forward

# A convolution first copies its weights into a layout of its own. From this size, that outweighs the arithmetic.
LARGE_BYTES, FEW_PIXELS = 2**25, 1024
FEW_OUTPUTS = 8


def choose_kernels(network: Any) -> None:
    # fp32 products go through Intel's MKL, which runs at half the speed of the convolution kernel on AMD's processors.
    slow_products = torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    for layer in network.modules():
        window = (layer.kernel_size, layer.stride, layer.padding) if isinstance(layer, nn.Conv2d) else None
        if window == ((3, 3), (1, 1), (1, 1)) and layer.weight.nbytes >= LARGE_BYTES:
            replace_forward(layer, convolve_by_product)
        elif isinstance(layer, nn.Linear) and slow_products and layer.weight.dtype == torch.float32:
            replace_forward(layer, multiply_by_convolution)


def convolve_by_product(layer: nn.Conv2d, images: Tensor) -> Tensor:
    rows, _, height, width = images.shape
    if rows * height * width > FEW_PIXELS:
        return nn.Conv2d.forward(layer, images)
    padded = functional.pad(images.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    patches = torch.cat([padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)], dim=-1)
    # Channels-last weights already lie in the order of the patches.
    return functional.linear(patches, layer.weight.permute(0, 2, 3, 1).flatten(1), layer.bias).permute(0, 3, 1, 2)


def multiply_by_convolution(layer: nn.Linear, tokens: Tensor) -> Tensor:
    if tokens.ndim != 3 or not LARGE_BYTES // 64 <= layer.weight.nbytes < LARGE_BYTES:
        return nn.Linear.forward(layer, tokens)
    outputs = functional.conv2d(tokens[:, None].permute(0, 3, 1, 2), layer.weight[:, :, None, None], layer.bias)
    return outputs.permute(0, 2, 3, 1)[:, 0]


def convolve_to_few(images: Tensor, filters: Tensor) -> Tensor:
    """For a stride of 1 and a few outputs, where the convolution kernel pads them to a whole vector at every tap."""
    outputs, inputs, side, _ = filters.shape
    taps = functional.linear(images.permute(0, 2, 3, 1), filters.permute(0, 2, 3, 1).reshape(-1, inputs))
    if side == 1:
        return taps.permute(0, 3, 1, 2)
    shifts = torch.eye(side**2, dtype=taps.dtype).view(1, -1, side, side).repeat(outputs, 1, 1, 1)
    return functional.conv2d(taps.permute(0, 3, 1, 2), shifts, padding=side // 2, groups=outputs)
