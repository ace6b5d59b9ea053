"""The functions that a translated graph calls, in MindSpore's classic operators.

`jit` compiles these from their source. Shapes are constants there, so a branch on one costs nothing.
"""

from collections.abc import Sequence

from mindspore import float32, ops
from mindspore.ops.auto_generate import GroupNorm, SiLU, SplitWithSize

from dreamtune.engines.mindspore.tensors import Array

Sizes = Sequence[int]

cast = ops.Cast()
reshape = ops.Reshape()
transpose = ops.Transpose()
split = SplitWithSize()
cut = ops.Slice()
tile = ops.Tile()
multiply = ops.Mul()
divide = ops.RealDiv()
square = ops.Square()
root = ops.Sqrt()
product = ops.MatMul()
absolute = ops.Abs()
sin = ops.Sin()
cos = ops.Cos()
silu = SiLU()


def add(first: Array, second: Array, alpha: float) -> Array:
    return ops.Add()(first, second if alpha == 1 else second * alpha)


def subtract(first: Array, second: Array, alpha: float) -> Array:
    return add(first, second, -alpha)


def exact_gelu(inputs: Array) -> Array:
    """Computes GELU by the error function. MindSpore's own is the approximation by tanh."""
    wide = cast(inputs, float32)
    return cast(wide * 0.5 * (ops.Erf()(wide * 0.5**0.5) + 1.0), inputs.dtype)


def total(inputs: Array, axes: Sizes | None, keep: bool) -> Array:
    return ops.ReduceSum(keep)(inputs, () if axes is None else axes)


def mean(inputs: Array, axes: Sizes | None, keep: bool) -> Array:
    return ops.ReduceMean(keep)(inputs, () if axes is None else axes)


def concatenate(pieces: Sequence[Array], axis: int) -> Array:
    return ops.Concat(axis)(pieces)


def gather(table: Array, axis: int, indices: Array) -> Array:
    return ops.Gather()(table, indices, axis)


def expand(inputs: Array, shape: Sizes) -> Array:
    return ops.BroadcastTo(shape)(inputs)


def enlarge(images: Array, size: Sizes) -> Array:
    return ops.ResizeNearestNeighbor(size)(images)


def linear(inputs: Array, weight: Array, bias: Array) -> Array:
    outputs = ops.MatMul(transpose_b=True)(reshape(inputs, (-1, inputs.shape[-1])), weight)
    if bias is not None:
        outputs = ops.BiasAdd()(outputs, bias)
    return reshape(outputs, (*inputs.shape[:-1], -1))


def add_product(base: Array, left: Array, right: Array, alpha: float) -> Array:
    return add(base, product(left, right), alpha)


def convolve(images: Array, weight: Array, bias: Array, stride: Sizes, padding: Sizes) -> Array:
    sides = (padding[0], padding[0], padding[1], padding[1])
    outputs = ops.Conv2D(weight.shape[0], weight.shape[2:], 1, "pad", sides, stride)(images, weight)
    return outputs if bias is None else ops.BiasAdd()(outputs, bias)


def group_norm(images: Array, groups: int, weight: Array, bias: Array, epsilon: float) -> Array:
    """Normalises in fp32, as PyTorch does: a sum of squares soon passes fp16's largest number."""
    wide = GroupNorm()(cast(images, float32), groups, cast(weight, float32), cast(bias, float32), epsilon)
    return cast(wide[0], images.dtype)


def layer_norm(tokens: Array, shape: Sizes, weight: Array, bias: Array, epsilon: float) -> Array:
    axis = len(tokens.shape) - len(shape)
    wide = ops.LayerNorm(axis, axis, epsilon)(cast(tokens, float32), cast(weight, float32), cast(bias, float32))
    return cast(wide[0], tokens.dtype)


def attend(query: Array, key: Array, value: Array) -> Array:
    """Attends over (batch, heads, tokens, width). The scores are fp32, since some models' overflow fp16."""
    scores = ops.BatchMatMul(transpose_b=True)(cast(query, float32) * query.shape[-1] ** -0.5, cast(key, float32))
    return ops.BatchMatMul()(cast(ops.Softmax()(scores), value.dtype), value)
