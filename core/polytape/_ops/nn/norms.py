"""Normalization."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, finfo
from polytape._base.dtypes import widened as wide_dtype
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._ops.arguments import (
    as_float,
    as_integer,
    as_integers,
    check_axes,
    check_type,
    unboxed,
)
from polytape._ops.arithmetic import maximum
from polytape._ops.casts import in_float32, widened
from polytape._ops.elementary import sqrt
from polytape._ops.shapes import along
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.context import no_grad
from polytape._tensor.dispatch import promoted, together
from polytape._tensor.replicas import Replicas, current_replicas
from polytape._tensor.tensor import ArrayLike, Tensor


def _rule(x: Spec, *, axes: tuple[int, ...], eps: float) -> Spec:
    check_axes(axes, x.shape)
    check_type(eps, float)
    return Spec(x.shape, op.check_kinds("f", x))


def _reference(x: np.ndarray, *, axes: tuple[int, ...], eps: float) -> np.ndarray:
    if not x.size:
        return x
    wide = x.astype(np.float64)
    return (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + eps)


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for shape, axes in (((6, 50), (1,)), ((2, 1024), (1,)), ((3, 4, 5), (0, 2)), ((0, 4), (1,))):
        x, attrs = op.random_array(rng, shape, dtype), {"axes": axes, "eps": 1e-5}
        yield op.Sample("x".join(map(str, shape)), (x,), attrs, shape[-1], smooth=True)
    rows = np.array([[10000, 10001, 10002, 10003], [7] * 4, [np.nan, 0, 1, 2]], dtype)
    yield op.Sample("special", (rows,), {"axes": (1,), "eps": 1e-5}, terms=4)


@op.composite(rule=_rule, reference=_reference, samples=_samples)
@in_float32
def _layer_norm(x: Tensor, *, axes: tuple[int, ...], eps: float) -> Tensor:
    centred, factor = _centred(x, axes, eps)
    return centred * factor


def _centred(x: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, Tensor]:
    # Two passes: the mean of squares less the square of the mean would cancel.
    centred = x - x.mean(axes, keepdims=True)
    return centred, 1 / sqrt((centred * centred).mean(axes, keepdims=True) + eps)


@_layer_norm.gradient
def _(grad: Tensor, x: Tensor, *, axes: tuple[int, ...], eps: float) -> Tensor:
    """Neither of its sums needs the other, so they take one pass."""
    grad, (centred, factor) = widened(grad), _centred(widened(x), axes, eps)
    y = centred * factor
    mean, slope = (terms.mean(axes, keepdims=True) for terms in (grad, grad * y))
    return (grad - mean - y * slope) * factor


def _scaled(
    y: Tensor,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    shape: Shape,
    name: str,
    axis: int | None = None,
) -> Tensor:
    """`y * weight + bias`, each of this shape. With an axis, they are vectors along it."""
    for given, combine in ((weight, Tensor.__mul__), (bias, Tensor.__add__)):
        if given is not None:
            y = combine(y, _parameter(given, y, shape, f"{name}: weight and bias", axis))
    return y


def _parameter(given: ArrayLike, x: Tensor, shape: Shape, what: str, axis: int | None) -> Tensor:
    found = together(x, given)[1]
    if found.shape != shape:
        raise ShapeError(f"{what} must have the shape {shape}, not {found.shape}")
    return found if axis is None else along(found, axis, x.ndim)


def _trailing(x: Tensor, normalized_shape: int | Sequence[int], name: str) -> tuple[Shape, Shape]:
    shape = as_integers(normalized_shape, f"{name}: normalized_shape")
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name}: the input {x.shape} does not end in {shape}")
    return shape, tuple(range(x.ndim - len(shape), x.ndim))


def _input(input: ArrayLike, *others: ArrayLike | None) -> Tensor:
    return together(input, *(x for x in others if isinstance(x, Tensor)))[0]


@_layer_norm.function
@casts_to_float32
def layer_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Mean 0 and variance 1 over the last axes, then scaled by `weight` and shifted by `bias`."""
    x = _input(input, weight, bias)
    shape, axes = _trailing(x, normalized_shape, "layer_norm")
    return _scaled(
        _layer_norm.apply(x, axes=axes, eps=as_float(eps, "eps")), weight, bias, shape, "layer_norm"
    )


def _rms_reference(x: np.ndarray, *, axes: tuple[int, ...], eps: float) -> np.ndarray:
    wide = x.astype(np.float64)
    return wide / np.sqrt((wide * wide).mean(axes, keepdims=True) + eps) if x.size else x


@op.composite(rule=_rule, reference=_rms_reference, samples=_samples)
@in_float32
def _rms_norm(x: Tensor, *, axes: tuple[int, ...], eps: float) -> Tensor:
    return x * (1 / sqrt((x * x).mean(axes, keepdims=True) + eps))


@_rms_norm.function
@casts_to_float32
def rms_norm(
    input: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
) -> Tensor:
    """A root mean square of 1 over the last axes, then scaled. `eps` is by default the dtype's."""
    x = _input(input, weight)
    shape, axes = _trailing(x, normalized_shape, "rms_norm")
    if eps is None:
        eps = finfo(wide_dtype(op.check_kinds("f", x.spec))).eps
    return _scaled(
        _rms_norm.apply(x, axes=axes, eps=as_float(eps, "eps")), weight, None, shape, "rms_norm"
    )


def _channels(x: Tensor, name: str) -> Shape:
    if x.ndim < 2:
        raise ShapeError(f"{name}: the input must be (N, C, ...), and is {x.shape}")
    return x.shape[1:2]


@casts_to_float32
def group_norm(
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Mean 0 and variance 1 over each group of a sample's channels, then scaled and shifted."""
    x, groups = _input(input, weight, bias), as_integer(num_groups, "group_norm: num_groups", 1)
    channels = _channels(x, "group_norm")
    if channels[0] % groups:
        raise ShapeError(f"group_norm: {channels[0]} channels do not make {groups} equal groups")
    grouped = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    y = _layer_norm.apply(grouped, axes=(2,), eps=as_float(eps, "eps")).reshape(x.shape)
    return _scaled(y, weight, bias, channels, "group_norm", 1)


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
    """Normalizes each channel: in training by the batch, which updates the running figures."""
    x = _input(input, running_mean, running_var, weight, bias)
    momentum, eps = unboxed(momentum), unboxed(eps)
    channels, axes = _channels(x, "batch_norm"), (0, *range(2, x.ndim))
    given = [figure for figure in (running_mean, running_var) if figure is not None]
    what = "batch_norm: running_mean and running_var"
    if len(given) != 2 and (given or not training):
        raise ArgumentError(f"{what} come together, and are needed unless training")
    running = [widened(_parameter(figure, x, channels, what, 1)) for figure in given]
    replicas, statistics = current_replicas(), None
    if not training:
        y = (x - running[0]) * (1 / sqrt(running[1] + eps))
    else:
        if not all(isinstance(figure, Tensor) for figure in given):
            raise DTypeError(f"{what} are updated in training, and so must be tensors")
        replicas = replicas if replicas is not None and replicas.shares_statistics else None
        is_whole = replicas is None or replicas.batch_size == 1
        if is_whole and math.prod(x.shape[axis] for axis in axes) == 1:
            raise ShapeError(f"batch_norm: training needs more than one value a channel: {x.shape}")
        if replicas is None:
            y = _layer_norm.apply(widened(x), axes=axes, eps=as_float(eps, "eps"))
        else:
            y, statistics = _synchronized(widened(x), axes, as_float(eps, "eps"), replicas)
    y = _scaled(y, weight, bias, channels, "batch_norm", 1).astype(x.dtype)
    if training and given and (x.size or statistics):
        with no_grad():
            found = statistics or (widened(x).mean(axes), widened(x).var(axes, correction=1))
            for figure, new in zip(given, found, strict=True):
                figure.assign(widened(figure) * (1 - momentum) + new * momentum)
    return y


def _synchronized(
    x: Tensor, axes: tuple[int, ...], eps: float, replicas: Replicas
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Synchronized batch norm: the result, and the mean and unbiased variance over all replicas."""
    with no_grad():
        own = together(*promoted(x.sum(axes), math.prod(x.shape[axis] for axis in axes)))
        total, count = replicas.add_up(own, "batch norm's means")
        shift = total / count
    # The result is the same for any shift, so the gradient needs only the second exchange.
    shifted = x - along(shift, 1, x.ndim)
    moments = [shifted.sum(axes), (shifted * shifted).sum(axes)]
    mean, square = (s / count for s in replicas.add_up(moments, "batch norm's variances"))
    variance = maximum(square - mean * mean, 0)
    y = (shifted - along(mean, 1, x.ndim)) * along(1 / sqrt(variance + eps), 1, x.ndim)
    return y, (shift + mean, variance * (count / (count - 1)))
