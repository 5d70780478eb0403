"""Layer, RMS, group and batch normalization."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, finfo, kind
from polytape._base.dtypes import widened as wide_dtype
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._ops.arguments import (
    as_float,
    as_integer,
    as_integers,
    check_axes,
    check_type,
    unwrap_scalar,
)
from polytape._ops.elementwise.arithmetic import hypot, maximum
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.elementwise.transcendental import sqrt
from polytape._ops.nn.batch_norm_ops import batch_normalize, channel_moments, scale_and_shift
from polytape._ops.reduce.averages import (
    averaged,
    averaged_over_replicas,
    headroom,
    lowest,
    plain_mean,
    shrunk,
)
from polytape._ops.reduce.squares import Scaled, Square, in_range, inverse_rms_reference
from polytape._ops.shape.manipulation import stack
from polytape._ops.shape.views import along_axis
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.context import no_grad
from polytape._tensor.dispatch import as_tensors, promoted
from polytape._tensor.replicas import Replicas, current_replicas
from polytape._tensor.tensor import ArrayLike, Tensor


def _infer(x: Spec, *, axes: tuple[int, ...], eps: float) -> Spec:
    check_axes(axes, x.shape)
    check_type(eps, float)
    return Spec(x.shape, op.check_kinds("f", x))


def _reference(x: np.ndarray, *, axes: Shape, eps: float, centre: bool) -> np.ndarray:
    if not x.size:
        return x
    scale = headroom(x.dtype, math.prod(x.shape[axis] for axis in axes))
    wide = x.astype(np.float64) * scale
    wide = wide - wide.mean(axes, keepdims=True) if centre else wide
    return wide * inverse_rms_reference(wide, axes, eps * scale**2)


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for shape, axes in (((6, 50), (1,)), ((2, 1024), (1,)), ((3, 4, 5), (0, 2)), ((0, 4), (1,))):
        x, attrs = op.random_array(rng, shape, dtype), {"axes": axes, "eps": 1e-5}
        yield op.Sample("x".join(map(str, shape)), (x,), attrs, shape[-1], smooth=True)
    rows = np.array([[10000, 10001, 10002, 10003], [7] * 4, [np.nan, 0, 1, 2]], dtype)
    yield op.Sample("special", (rows,), {"axes": (1,), "eps": 1e-5}, terms=4)
    sizes = float(finfo(dtype).max) ** np.array([[-0.8], [-0.5], [0], [0.5], [0.8], [1]])
    rows = (rng.uniform(-0.5, 1, (6, 50)) * sizes).astype(dtype)
    yield op.Sample("large", (rows,), {"axes": (1,), "eps": 1e-5}, terms=50)
    yield op.Sample("small", (rows,), {"axes": (1,), "eps": 0.0}, terms=50)


def _standardized(x: Tensor, axes: Shape, eps: float, *, centre: bool) -> tuple[Tensor, Tensor]:
    """Return the normalized values and the factor that normalized them, in the widened dtype."""
    y, scale = shrunk(x, math.prod(x.shape[axis] for axis in axes) if centre else 1)
    # Use two passes, because E[x^2] - E[x]^2 suffers from catastrophic cancellation.
    y = y - plain_mean(y, axes, keepdims=True) if centre else y
    squares = in_range(
        lambda square: plain_mean(square(y), axes, keepdims=True), x.dtype, eps * lowest(scale) ** 2
    )
    inverse = squares.inverse_root(eps * scale**2)
    return y * inverse, inverse * scale


def _vjp(grad: Tensor, x: Tensor, axes: Shape, eps: float, *, centre: bool) -> Tensor:
    """The two means are independent of each other, so they can share one pass."""
    y, inverse = _standardized(x, axes, eps, centre=centre)
    count = math.prod(x.shape[axis] for axis in axes)
    slope = averaged(lambda g: plain_mean(g * y, axes, keepdims=True), grad, count)
    level = averaged(partial(plain_mean, axes=axes, keepdims=True), grad, count) if centre else 0
    # Halving is exact, and keeps the difference from overflowing.
    return (upcast_half(grad) * 0.5 - level * 0.5) * (inverse * 2) - y * (slope * inverse)


@op.composite(rule=_infer, reference=partial(_reference, centre=True), samples=_samples)
def _layer_norm(x: Tensor, *, axes: tuple[int, ...], eps: float) -> Tensor:
    return _standardized(x, axes, eps, centre=True)[0].astype(x.dtype)


_layer_norm.gradient(lambda grad, x, *, axes, eps: _vjp(grad, x, axes, eps, centre=True))


def _infer_split(x: Spec, *, run: int, eps: float) -> Spec:
    check_type(run, int)
    if not x.shape or not 0 < run <= x.shape[-1] or x.shape[-1] % run:
        raise ShapeError(f"the last axis of {x.shape} cannot be divided into runs of {run}")
    return _infer(x, axes=(len(x.shape) - 1,), eps=eps)


def _split_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in _samples(rng, dtype):
        if sample.attrs["axes"] == (1,):
            yield replace(sample, attrs={"run": 2, "eps": sample.attrs["eps"]})


@op.composite(
    rule=_infer_split,
    reference=lambda x, *, run, eps: _reference(x, axes=(-1,), eps=eps, centre=True),
    samples=_split_samples,
)
def split_layer_norm(x: Tensor, *, run: int, eps: float) -> Tensor:
    """A layer norm over the last axis, from the means and variances of runs of adjacent values.

    They are merged as by Chan, Golub and LeVeque (1979), which is as accurate as two passes.
    """
    y, scale = shrunk(x, x.shape[-1])
    runs = y.reshape(*x.shape[:-1], x.shape[-1] // run, run)
    means = plain_mean(runs, (-1,))
    mean = plain_mean(means, (-1,), keepdims=True)

    def variance(square: Square) -> Tensor:
        within = plain_mean(square(runs - means[..., None]), (-1,))
        return plain_mean(within + square(means - mean), (-1,), keepdims=True)

    squares = in_range(variance, x.dtype, eps * lowest(scale) ** 2)
    return ((y - mean) * squares.inverse_root(eps * scale**2)).astype(x.dtype)


def _affine(
    y: Tensor,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    shape: Shape,
    name: str,
    axis: int | None = None,
) -> Tensor:
    """Return `y * weight + bias`. Both must have `shape`, and lie along `axis` if it is given."""
    for given, combine in ((weight, Tensor.__mul__), (bias, Tensor.__add__)):
        if given is not None:
            y = combine(y, _parameter(given, y, shape, f"{name}: weight and bias", axis))
    return y


def _parameter(given: ArrayLike, x: Tensor, shape: Shape, what: str, axis: int | None) -> Tensor:
    value = as_tensors(x, given)[1]
    if value.shape != shape:
        raise ShapeError(f"{what} must have the shape {shape}, not {value.shape}")
    return value if axis is None else along_axis(value, axis, x.ndim)


def _trailing(x: Tensor, normalized_shape: int | Sequence[int], name: str) -> tuple[Shape, Shape]:
    shape = as_integers(normalized_shape, f"{name}: normalized_shape")
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name}: the input {x.shape} does not end in {shape}")
    return shape, tuple(range(x.ndim - len(shape), x.ndim))


def _input(input: ArrayLike, *others: ArrayLike | None) -> Tensor:
    return as_tensors(input, *(x for x in others if isinstance(x, Tensor)))[0]


@_layer_norm.function
@casts_to_float32
def layer_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize the last axes to mean 0 and variance 1, then scale and shift.

    Args:
        input: A tensor whose shape ends in `normalized_shape`.
        normalized_shape: The sizes of the axes to normalize over.
        weight: An optional scale of shape `normalized_shape`.
        bias: An optional shift of shape `normalized_shape`.
        eps: A number that is added to the variance.

    Example:
        >>> nn.functional.layer_norm([1.0, 3.0], 2, eps=0.0).tolist()
        [-1.0, 1.0]
    """
    x = _input(input, weight, bias)
    shape, axes = _trailing(x, normalized_shape, "layer_norm")
    return _affine(
        _layer_norm.apply(x, axes=axes, eps=as_float(eps, "eps")), weight, bias, shape, "layer_norm"
    )


@op.composite(rule=_infer, reference=partial(_reference, centre=False), samples=_samples)
def _rms_norm(x: Tensor, *, axes: tuple[int, ...], eps: float) -> Tensor:
    return _standardized(x, axes, eps, centre=False)[0].astype(x.dtype)


_rms_norm.gradient(lambda grad, x, *, axes, eps: _vjp(grad, x, axes, eps, centre=False))


@_rms_norm.function
@casts_to_float32
def rms_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
) -> Tensor:
    """Divide by the root mean square over the last axes, then scale.

    The arguments are those of `layer_norm`. By default, `eps` is the machine epsilon of float32, or
    of float64 for a float64 input.
    """
    x = _input(input, weight)
    shape, axes = _trailing(x, normalized_shape, "rms_norm")
    if eps is None:
        eps = finfo(wide_dtype(op.check_kinds("f", x.spec))).eps
    return _affine(
        _rms_norm.apply(x, axes=axes, eps=as_float(eps, "eps")), weight, None, shape, "rms_norm"
    )


def _channels(x: Tensor, name: str) -> Shape:
    if x.ndim < 2:
        raise ShapeError(f"{name}: the input must be (N, C, ...), but its shape is {x.shape}")
    return x.shape[1:2]


@casts_to_float32
def group_norm(
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each group of channels of each sample, then scale and shift each channel.

    Args:
        input: A tensor of shape `(N, C, ...)`.
        num_groups: The number of groups, which must divide `C`.
        weight: An optional scale of shape `(C,)`.
        bias: An optional shift of shape `(C,)`.
        eps: A number that is added to the variance.
    """
    x, groups = _input(input, weight, bias), as_integer(num_groups, "group_norm: num_groups", 1)
    channels = _channels(x, "group_norm")
    if channels[0] % groups:
        raise ShapeError(
            f"group_norm: {channels[0]} channels cannot be divided into {groups} equal groups"
        )
    grouped = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    y = _layer_norm.apply(grouped, axes=(2,), eps=as_float(eps, "eps")).reshape(x.shape)
    return _affine(y, weight, bias, channels, "group_norm", 1)


def batch_norm(
    input: ArrayLike,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel over the batch and the spatial axes, then scale and shift it.

    Args:
        input: A tensor of shape `(N, C, ...)`.
        running_mean: The running mean, of shape `(C,)`. It may be None in training.
        running_var: The running variance, which is given together with `running_mean`.
        weight: An optional scale of shape `(C,)`.
        bias: An optional shift of shape `(C,)`.
        training: Normalize by the statistics of the batch, and update the running ones in place.
            With False, normalize by the running statistics.
        momentum: The weight of the batch in that update.
        eps: A number that is added to the variance.
    """
    x = _input(input, running_mean, running_var, weight, bias)
    momentum, eps = unwrap_scalar(momentum), unwrap_scalar(eps)
    channels, axes = _channels(x, "batch_norm"), (0, *range(2, x.ndim))
    given = [buffer for buffer in (running_mean, running_var) if buffer is not None]
    what = "batch_norm: running_mean and running_var"
    if len(given) != 2 and (given or not training):
        raise ArgumentError(f"{what} must be given together, and are needed unless training")
    running = [upcast_half(_parameter(buffer, x, channels, what, None)) for buffer in given]
    if not training:
        return _with_running_statistics(x, running[0], 1 / sqrt(running[1] + eps), weight, bias)
    if not all(isinstance(buffer, Tensor) for buffer in given):
        raise DTypeError(f"{what} are updated in training, and so must be tensors")
    replicas, count = current_replicas(), math.prod(x.shape[axis] for axis in axes)
    replicas = replicas if replicas is not None and replicas.shares_statistics else None
    if count == 1 and (replicas is None or replicas.batch_size == 1):
        raise ShapeError(
            "batch_norm: training needs more than one value per channel, but the input is "
            f"{x.shape}"
        )
    if replicas is None:
        y = batch_normalize(x, *_wide_parameters(x, weight, bias), eps=as_float(eps, "eps"))
        statistics = None
    else:
        y, statistics = _synchronized(upcast_half(x), axes, as_float(eps, "eps"), replicas)
        y = _affine(y, weight, bias, channels, "batch_norm", 1).astype(x.dtype)
    if given and (statistics or x.size):
        with no_grad():
            if statistics is None:
                mean, variance = channel_moments(x, eps=as_float(eps, "eps"))
                statistics = mean, variance * (count / (count - 1))
            for buffer, new in zip(given, statistics, strict=True):
                buffer.assign(upcast_half(buffer) * (1 - momentum) + new * momentum)
    return y


def _wide_parameters(x: Tensor, weight: ArrayLike | None, bias: ArrayLike | None) -> list[Tensor]:
    """Return a batch norm's weight and bias, or their defaults, in the dtype of its arithmetic."""
    dtype, channels, vectors = wide_dtype(x.dtype), x.shape[1:2], []
    for given, default in ((weight, 1), (bias, 0)):
        vector = np.full(channels, default, dtype) if given is None else given
        vector = _parameter(vector, x, channels, "batch_norm: weight and bias", None)
        vectors.append(vector.astype(dtype, copy=False))
    return vectors


def _with_running_statistics(
    x: Tensor, mean: Tensor, inverse_std: Tensor, weight: ArrayLike | None, bias: ArrayLike | None
) -> Tensor:
    """Fold the statistics and the parameters into one scale and one shift, if no bits are lost."""
    if kind(x.dtype) == "f" and mean.dtype == inverse_std.dtype == wide_dtype(x.dtype):
        scale, shift = _wide_parameters(x, weight, bias)
        scale = scale * inverse_std
        return scale_and_shift(x, scale, shift - mean * scale)
    y = (x - along_axis(mean, 1, x.ndim)) * along_axis(inverse_std, 1, x.ndim)
    return _affine(y, weight, bias, mean.shape, "batch_norm", 1).astype(x.dtype)


def _synchronized(
    x: Tensor, axes: tuple[int, ...], eps: float, replicas: Replicas
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Return synchronized batch norm, and the mean and unbiased variance over all replicas."""
    if eps < 0:
        raise ArgumentError(f"batch_norm: eps must not be negative, but it is {eps}")
    x, info = x * 0.25, finfo(x.dtype)  # So that differences cannot overflow.
    count = as_tensors(*promoted(x, math.prod(x.shape[axis] for axis in axes)))[1]

    def over_replicas(sums: Tensor) -> Tensor:
        nonlocal count
        sums, count = replicas.add_up([sums, count], "batch norm's means")
        return sums / count

    # The result depends on neither the shift nor the unit, so their all-reduce needs no gradient.
    with no_grad():
        both = stack([x, abs(x)], axis=-1)
        shift, unit = averaged_over_replicas(over_replicas, both, axes).T
        unit = maximum(unit, info.smallest_normal)
    # In units of the mean magnitude, squares and their gradients stay in range.
    shifted = x - along_axis(shift, 1, x.ndim)
    scaled = shifted / along_axis(unit, 1, x.ndim)
    sums = replicas.add_up(
        [scaled.sum(axes), (scaled * scaled).sum(axes)], "batch norm's variances"
    )
    mean, square = (total / count for total in sums)
    deviation = Scaled(maximum(square - mean * mean, 0), 1.0).root() * unit
    centred = shifted - along_axis(mean * unit, 1, x.ndim)
    y = centred / along_axis(hypot(deviation, math.sqrt(eps) / 4), 1, x.ndim)
    return y, ((shift + mean * unit) * 4, (deviation * 4) ** 2 * (count / (count - 1)))
