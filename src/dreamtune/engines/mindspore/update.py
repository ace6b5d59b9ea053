"""The second half of the step in MindSpore: loss scale, clipping and AdamW, as `training.step` does them.

A leaf is updated by a call of its own. That compiles once for each size, and never copies all the weights at once.
"""

from mindspore import float32, ops

from dreamtune.engines.mindspore.operators import cast, root, square
from dreamtune.engines.mindspore.tensors import Array, compiled


@compiled
def added(first: Array, second: Array) -> Array:
    return first + second


@compiled
def sums_of_squares(gradient: Array, owners: Array, weights: int) -> Array:
    """Returns one sum for each of a leaf's weights. If it has several, `owners` holds each value's weight's index."""
    if weights == 1:
        return ops.ReduceSum(keep_dims=True)(square(gradient))
    return ops.UnsortedSegmentSum()(square(gradient), owners, weights)


@compiled
def check_and_clip(
    loss: Array, scale: Array, updates: Array, peak_norms: Array, max_norm: float, *sums: Array
) -> Array:
    """Returns whether to update, the gradients' divisor, the step's metrics, and the new `updates` and `peak_norms`."""
    squares = ops.Concat()(sums)
    scaled_norms = root(squares)
    norm = root(ops.ReduceSum()(squares)) / scale
    finite = ops.LogicalAnd()(ops.IsFinite()(norm), ops.IsFinite()(loss))
    taken = cast(finite, float32)
    divisor = scale
    if max_norm > 0:
        divisor = scale * ops.Maximum()((norm + 1e-6) / max_norm, 1.0)
    peaks = ops.Select()(finite, ops.Maximum()(peak_norms, scaled_norms), peak_norms)
    metrics = ops.Stack()((loss, norm, 1.0 - taken))
    return finite, divisor, metrics, updates + taken, peaks


@compiled
def rescale(finite: Array, scale: Array, clean_steps: Array, steps_to_double: int) -> tuple[Array, Array]:
    """Returns the new loss scale and count of clean steps. Overflow halves the scale, and a clean run doubles it."""
    taken = cast(finite, float32)
    clean = (clean_steps + 1.0) * taken
    grow = cast(clean >= steps_to_double, float32)
    return scale * (1.0 + grow) / (2.0 - taken), clean * (1.0 - grow)


@compiled
def adamw(
    weight: Array,
    first: Array,
    second: Array,
    gradient: Array,
    finite: Array,
    divisor: Array,
    updates: Array,
    lr: Array,
    constants: tuple[float, float, float, float],
) -> tuple[Array, Array, Array]:
    """Returns the new weight and moments, or the old unless `finite`. `updates` counts this one."""
    beta1, beta2, epsilon, decay = constants
    clipped = gradient / divisor
    new_first = first * beta1 + clipped * (1 - beta1)
    new_second = second * beta2 + square(clipped) * (1 - beta2)
    denominator = root(new_second) / root(1.0 - ops.Pow()(beta2, updates)) + epsilon
    step_size = lr / (1.0 - ops.Pow()(beta1, updates))
    new_weight = weight * (1.0 - lr * decay) - new_first / denominator * step_size
    choose = ops.Select()
    return choose(finite, new_weight, weight), choose(finite, new_first, first), choose(finite, new_second, second)
