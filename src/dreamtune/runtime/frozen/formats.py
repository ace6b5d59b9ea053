"""The forms in which a frozen weight is kept, each with its two products. None needs a compiler or reads the host."""

from abc import ABC, abstractmethod
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from dreamtune.hub.silence import import_quietly
from dreamtune.runtime.abilities import multiplies_int8
from dreamtune.tensors.quantised import hadamard

Packed = tuple[Tensor, ...]  # all that a format keeps of one weight

SIDE_MULTIPLE = 8  # of a weight that is quantised, as CUDA's int8 product asks
FEWEST_TOKENS = 32  # CUDA's int8 product refuses 16 or fewer
ROTATION_WIDTHS = (64, 16, 4)
WEIGHT_LEVELS = 127
TOKEN_LEVELS = 126  # a quotient that is rounded to bf16 on its way must still fit
NF4_BLOCK = 64


class Format(ABC):
    name: str  # as checkpoints and messages have it
    storage: str  # formats with the same one pack alike

    @abstractmethod
    def pack(self, weight: Tensor) -> Packed:
        """Returns what is kept of a weight (outputs, inputs), on its device. Each tensor is contiguous."""

    @abstractmethod
    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        """Returns the weight (outputs, inputs) that the products stand for."""

    def project(self, packed: Packed, tokens: Tensor) -> Tensor:
        """Returns tokens (tokens, inputs) times the weight's transpose, of shape (tokens, outputs)."""
        return tokens @ self.unpack(packed, tokens.dtype).T

    def project_back(self, packed: Packed, grad: Tensor) -> Tensor:
        """Returns the outputs' gradient (tokens, outputs) times the weight, of shape (tokens, inputs)."""
        return grad @ self.unpack(packed, grad.dtype)


class Exact(Format):
    name = "exact"
    storage = "exact"

    def pack(self, weight: Tensor) -> Packed:
        return (weight,)

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        return packed[0].to(dtype)


class Int8Weights(Format):
    """Keeps int8 codes with a scale for each row, and multiplies in the network's own precision.

    Each group of inputs is rotated first, which spreads a few large values over all of it (ConvRot, QuaRot).
    """

    name = "int8 weights"
    storage = "int8"

    def pack(self, weight: Tensor) -> Packed:
        width = next(width for width in ROTATION_WIDTHS if weight.shape[1] % width == 0)
        rotation = hadamard(width).to(weight.device)
        rotated = _rotated(weight.float(), rotation)
        scales = _scales(rotated, WEIGHT_LEVELS).to(_scale_dtype(weight.dtype))
        codes = rotated.div_(scales).round_().clamp_(-WEIGHT_LEVELS, WEIGHT_LEVELS).to(torch.int8)
        return codes, scales.flatten(), rotation.to(weight.dtype)

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        codes, scales, rotation = packed
        return _rotated(codes.to(dtype).mul_(scales[:, None]), rotation.to(dtype))

    def project(self, packed: Packed, tokens: Tensor) -> Tensor:
        codes, scales, rotation = packed
        return _rotated(tokens, rotation) @ codes.to(tokens.dtype).mul_(scales[:, None]).T

    def project_back(self, packed: Packed, grad: Tensor) -> Tensor:
        codes, scales, rotation = packed
        return _rotated(grad @ codes.to(grad.dtype).mul_(scales[:, None]), rotation)


class Int8(Int8Weights):
    """Also rounds each token and its gradient to int8, so that both products run in int8 where the device can."""

    name = "int8"

    def project(self, packed: Packed, tokens: Tensor) -> Tensor:
        if not _multiplies_int8(tokens.device):
            return super().project(packed, tokens)
        codes, scales, rotation = packed
        rotated = _rotated(tokens, rotation).to(scales.dtype)
        return _int8_product(rotated, codes.T).mul_(scales).to(tokens.dtype)

    def project_back(self, packed: Packed, grad: Tensor) -> Tensor:
        if not _multiplies_int8(grad.device):
            return super().project_back(packed, grad)
        codes, scales, rotation = packed
        if not grad.is_cpu:  # cuBLAS has tensor-core kernels for int8 in this layout alone
            codes = codes.T.contiguous().T
        # The rows' scales lie along the sum, so they must go into the gradient before it is rounded.
        return _rotated(_int8_product(grad * scales, codes).to(grad.dtype), rotation)


class NF4(Format):
    """bitsandbytes' 4-bit normal floats (Dettmers et al. 2023), with an fp32 scale for each block."""

    name = "nf4"
    storage = "nf4"

    def pack(self, weight: Tensor) -> Packed:
        import_quietly("bitsandbytes")
        codes, scales = torch.ops.bitsandbytes.quantize_4bit(weight.contiguous(), NF4_BLOCK, "nf4", torch.uint8)
        return codes.view(len(weight), -1), scales

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        codes, scales = packed
        blocks = [len(scales), NF4_BLOCK]  # its CPU kernel assumes that no block spans two rows
        weight: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
            codes.view(-1, 1), scales, NF4_BLOCK, "nf4", blocks, dtype
        )
        return weight.view(len(codes), -1)


EXACT = Exact()
FORMATS = {each.name: each for each in (NF4(), Int8(), Int8Weights(), EXACT)}  # ever truer


def can_quantise(shape: torch.Size) -> bool:
    return all(side % SIDE_MULTIPLE == 0 for side in shape)


@cache
def outline(format: Format, shape: torch.Size, dtype: torch.dtype) -> Packed:
    """Returns what the format keeps of such a weight, as tensors that have shapes and no values."""
    return format.pack(torch.empty(shape, dtype=dtype, device="meta"))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _multiplies_int8(device: torch.device) -> bool:
    return multiplies_int8(device)


def _rotated(matrix: Tensor, rotation: Tensor) -> Tensor:
    """Returns a new matrix in which each group of columns is rotated. The rotation is its own inverse."""
    rotated = matrix.reshape(-1, len(rotation)) @ rotation
    return torch.ops.aten._unsafe_view(rotated, matrix.shape)  # type: ignore[no-any-return]  # a view could not be changed


def _scale_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the type in which values are scaled. The sums of int8 products overflow fp16."""
    return torch.float32 if dtype == torch.float16 else dtype


def _scales(matrix: Tensor, levels: int) -> Tensor:
    """Returns the step (rows, 1) at which each row's largest value takes the highest level."""
    largest = torch.maximum(matrix.amax(dim=1, keepdim=True), -matrix.amin(dim=1, keepdim=True))  # `abs` would copy
    return (largest / levels).clamp_(min=torch.finfo(torch.float32).tiny)


def _int8_product(tokens: Tensor, codes: Tensor) -> Tensor:
    """Returns tokens (tokens, inner) times int8 codes (inner, columns), in the tokens' type. It overwrites them."""
    scales = _scales(tokens, TOKEN_LEVELS)
    rounded = tokens.div_(scales).round_().to(torch.int8).contiguous()
    if len(tokens) < FEWEST_TOKENS:
        sums = torch._int_mm(pad(rounded, (0, 0, 0, FEWEST_TOKENS - len(tokens))), codes)[: len(tokens)]
    else:
        sums = torch._int_mm(rounded, codes)
    return sums.to(tokens.dtype).mul_(scales)
