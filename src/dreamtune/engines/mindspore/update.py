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
    """One for each of a leaf's weights. If there are several, `owners` says which of them each number belongs to."""
    if weights == 1:
        return ops.ReduceSum(keep_dims=True)(square(gradient))
    return ops.UnsortedSegmentSum()(square(gradient), owners, weights)


@compiled
def judge(loss: Array, scale: Array, updates: Array, peak_norms: Array, max_norm: float, *sums: Array) -> Array:
    """Whether to update, what to divide the gradients by, the metrics, and the new count and peaks."""
    squares = ops.Concat()(sums)
    norms, norm = root(squares), root(ops.ReduceSum()(squares)) / scale
    finite = ops.LogicalAnd()(ops.IsFinite()(norm), ops.IsFinite()(loss))
    taken = cast(finite, float32)
    divisor = scale * ops.Maximum()((norm + 1e-6) / max_norm, 1.0) if max_norm > 0 else scale
    peaks = ops.Select()(finite, ops.Maximum()(peak_norms, norms), peak_norms)
    return finite, divisor, ops.Stack()((loss, norm, 1.0 - taken)), updates + taken, peaks


@compiled
def rescale(finite: Array, scale: Array, clean_steps: Array, steps_to_double: int) -> tuple[Array, Array]:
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
    rate: Array,
    constants: tuple[float, float, float, float],
) -> tuple[Array, Array, Array]:
    """The new weight and moments. `updates` includes this one."""
    beta1, beta2, epsilon, decay = constants
    clipped = gradient / divisor
    new_first = first * beta1 + clipped * (1 - beta1)
    new_second = second * beta2 + square(clipped) * (1 - beta2)
    spread = root(new_second) / root(1.0 - ops.Pow()(beta2, updates)) + epsilon
    new_weight = weight * (1.0 - rate * decay) - new_first / spread * (rate / (1.0 - ops.Pow()(beta1, updates)))
    choose = ops.Select()
    return choose(finite, new_weight, weight), choose(finite, new_first, first), choose(finite, new_second, second)
