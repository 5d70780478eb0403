"""Means, spreads, and where the extremes are."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, float32, int32, kind
from polytape._base.errors import ShapeError
from polytape._ops.arguments import Integers, as_float, check_type
from polytape._ops.arithmetic import extremes
from polytape._ops.casts import in_float32, widened
from polytape._ops.elementary import sqrt
from polytape._ops.logic import isnan, where
from polytape._ops.ranges import coordinate
from polytape._ops.reductions import (
    max,
    min,
    reduced,
    reduction_rule,
    reduction_samples,
    sum,
    total_of,
)
from polytape._ops.shapes import resized
from polytape._ops.slices import padded_along
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Axes, Tensor

_PIECE = 1024


def floating(x: ArrayLike) -> Tensor:
    """`x` as float32 if it is bools or integers."""
    x = as_tensor(x)
    return x if kind(x.dtype) in "fc" else x.astype(float32)


def _count(shape: Shape, axes: Integers) -> int:
    return math.prod(shape[axis] for axis in axes)


@op.composite(
    rule=reduction_rule("fc"),
    reference=lambda x, *, axes: total_of(x, axes=axes) / _count(x.shape, axes),
    samples=reduction_samples(sums=True),
    kinds="fc",
)
@in_float32
def _mean(x: Tensor, *, axes: Integers) -> Tensor:
    return sum(x, axes) / _count(x.shape, axes)


@_mean.function
def mean(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean. Bools and integers are averaged as float32."""
    return reduced(_mean, floating(x), axis, keepdims)


def _var_rule(x: Spec, *, axes: Integers, correction: float) -> Spec:
    check_type(correction, float)
    return reduction_rule("f")(x, axes=axes)


def _freedom(shape: Shape, axes: Integers, correction: float) -> float:
    left = _count(shape, axes) - correction
    return left if left > 0 else math.nan


def _var_reference(x: np.ndarray, *, axes: Integers, correction: float) -> np.ndarray:
    centre = np.expand_dims(total_of(x, axes=axes) / _count(x.shape, axes), axes)
    return total_of(np.square(x - centre), axes=axes) / _freedom(x.shape, axes, correction)


def _var_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    yield from reduction_samples(sums=True, correction=0.0)(rng, dtype)
    offset = (10000 + rng.integers(4, size=(3, 64))).astype(dtype)
    yield op.Sample("offset", (offset,), {"axes": (1,), "correction": 1.0}, terms=64)


@op.composite(rule=_var_rule, reference=_var_reference, samples=_var_samples)
@in_float32
def _var(x: Tensor, *, axes: Integers, correction: float) -> Tensor:
    centred = x - mean(x, axes, keepdims=True)
    return sum(centred * centred, axes) / _freedom(x.shape, axes, correction)


@_var.function
def var(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> Tensor:
    """The variance, with `correction` taken off the count."""
    return reduced(_var, floating(x), axis, keepdims, correction=as_float(correction, "correction"))


def std(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> Tensor:
    """The standard deviation, with `correction` taken off the count."""
    x = floating(x)
    spread = var(widened(x), axis, correction=correction, keepdims=keepdims)
    # The root has no slope at 0, and equal elements should get a gradient of 0, not NaN.
    return sqrt(where(spread == 0, 0, spread)).astype(x.dtype)


def _position_rule(x: Spec, *, axes: Integers) -> Spec:
    shape, _ = reduction_rule("uif", needs_elements=True)(x, axes=axes)
    if len(axes) != 1 or x.shape[axes[0]] >= 2**31:
        raise ShapeError(f"takes one axis of under 2**31 elements, not {axes} of {x.shape}")
    return Spec(shape, int32)


def _position_op(reference: Callable[..., Any]) -> Callable[..., op.Op]:
    return op.composite(
        rule=_position_rule,
        reference=lambda x, *, axes: reference(x, axes[0]),
        samples=reduction_samples(sums=False, one_axis=True),
        kinds="uif",
    )


def _first(x: Tensor, places: Tensor, extreme: Callable[..., Tensor], axis: int) -> list[Tensor]:
    """The extreme along an axis, and the least of the places where it is, or where a NaN is."""
    found = extreme(x, axis, keepdims=True)
    return [found.squeeze(axis), min(where((x == found) | isnan(x), places, 2**31 - 1), axis)]


def _extreme_at(x: Tensor, extreme: Callable[..., Tensor], axis: int) -> Tensor:
    """A few long rows go in pieces, each of which a workgroup sweeps twice in its registers."""
    length, places = x.shape[axis], coordinate(x.shape, axis)
    if 8 * _PIECE < length < 2**31 - _PIECE and 0 < x.size < 64 * length:
        # What fills the last piece loses every tie.
        x = padded_along(x, axis, 0, -length % _PIECE, extremes(x.dtype)[extreme is min])
        places = coordinate(x.shape, axis)
        places = places.reshape(resized(places.shape, 0, -1, _PIECE))
        x, places = _first(x.reshape(resized(x.shape, axis, -1, _PIECE)), places, extreme, axis + 1)
    return _first(x, places, extreme, axis)[1]


def _position(record: op.Op, x: ArrayLike, axis: int | None, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    x = x.astype(int32) if kind(x.dtype) == "b" else x
    if axis is not None:
        return reduced(record, x, axis, keepdims)
    return record.apply(x.reshape(x.size), axes=(0,)).reshape([1] * x.ndim if keepdims else [])


@_position_op(np.argmax)
def _argmax(x: Tensor, *, axes: Integers) -> Tensor:
    return _extreme_at(x, max, *axes)


@_argmax.function
def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, or of the first NaN, as int32."""
    return _position(_argmax, x, axis, keepdims)


@_position_op(np.argmin)
def _argmin(x: Tensor, *, axes: Integers) -> Tensor:
    return _extreme_at(x, min, *axes)


@_argmin.function
def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, or of the first NaN, as int32."""
    return _position(_argmin, x, axis, keepdims)
