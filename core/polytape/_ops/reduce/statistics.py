"""Mean, variance, standard deviation, argmax and argmin."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, float32, int32, kind
from polytape._base.errors import ShapeError
from polytape._base.symbolic.sizes import hint, is_static
from polytape._ops.arguments import Integers, as_axes, as_float, check_type
from polytape._ops.elementwise.arithmetic import value_range
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.elementwise.comparison import isnan, where
from polytape._ops.ranges import iota
from polytape._ops.reduce.averages import averaged, plain_mean, shrunk
from polytape._ops.reduce.reductions import (
    apply_reduction,
    keep_dims,
    max,
    min,
    reduction_inference,
    reduction_samples,
    sum,
    sum_reference,
)
from polytape._ops.reduce.squares import Scaled, in_range
from polytape._ops.shape.slicing import pad_axis
from polytape._ops.shape.views import replace_axis
from polytape._tensor.dispatch import as_tensor, sizes_as_tensor
from polytape._tensor.tensor import ArrayLike, Axes, Tensor

_CHUNK = 1024  # The number of elements in each chunk of a two-stage argmax.


def _as_floating(x: ArrayLike) -> Tensor:
    """Convert bools and integers to float32."""
    x = as_tensor(x)
    return x if kind(x.dtype) in "fc" else x.astype(float32)


def _count(shape: Shape, axes: Integers) -> int:
    return math.prod(shape[axis] for axis in axes)


@op.composite(
    rule=reduction_inference("fc"),
    reference=lambda x, *, axes: sum_reference(x, axes=axes) / _count(x.shape, axes),
    samples=reduction_samples(sums=True),
    kinds="fc",
)
def _mean(x: Tensor, *, axes: Integers) -> Tensor:
    return averaged(lambda y: plain_mean(y, axes), x, _count(x.shape, axes)).astype(x.dtype)


@_mean.function
def mean(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the mean over the given axes. Bools and integers are averaged as float32.

    `axis` and `keepdims` are as for `sum`.

    Example:
        >>> pt.mean([[1, 2], [3, 4]], axis=1).tolist()
        [1.5, 3.5]
    """
    return apply_reduction(_mean, _as_floating(x), axis, keepdims)


def _infer_var(x: Spec, *, axes: Integers, correction: float) -> Spec:
    check_type(correction, float)
    return reduction_inference("f")(x, axes=axes)


def _degrees_of_freedom(shape: Shape, axes: Integers, correction: float) -> float:
    degrees = _count(shape, axes) - correction
    return degrees if degrees > 0 else math.nan


def _var_reference(x: np.ndarray, *, axes: Integers, correction: float) -> np.ndarray:
    centre = np.expand_dims(sum_reference(x, axes=axes) / _count(x.shape, axes), axes)
    return sum_reference(np.square(x - centre), axes=axes) / _degrees_of_freedom(
        x.shape, axes, correction
    )


def _var_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    yield from reduction_samples(sums=True, correction=0.0)(rng, dtype)
    offset = (10000 + rng.integers(4, size=(3, 64))).astype(dtype)
    yield op.Sample("offset", (offset,), {"axes": (1,), "correction": 1.0}, terms=64)


@op.composite(rule=_infer_var, reference=_var_reference, samples=_var_samples)
def _var(x: Tensor, *, axes: Integers, correction: float) -> Tensor:
    variance = _variance(upcast_half(x), x.dtype, axes, correction, eps=math.inf)
    return variance.unscaled().astype(x.dtype)


def _variance(x: Tensor, dtype: DType, axes: Integers, correction: float, *, eps: float) -> Scaled:
    """Return the variance of values that were widened from `dtype`."""
    centred = x - mean(x, axes, keepdims=True)
    degrees: Any = _count(x.shape, axes) - correction
    if is_static(degrees):
        degrees = _degrees_of_freedom(x.shape, axes, correction)
    else:
        degrees = sizes_as_tensor(degrees, x.dtype)
        degrees = where(degrees > 0, degrees, math.nan)
    return in_range(lambda square: sum(square(centred), axes) / degrees, dtype, eps)


@_var.function
def var(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> Tensor:
    """Return the variance over the given axes.

    Args:
        x: The tensor to reduce. Bools and integers are converted to float32.
        axis: An axis or several, by default all of them.
        correction: The divisor is the number of elements minus this. Use 1 for the sample variance.
        keepdims: Keep the reduced axes, with size 1.
    """
    return apply_reduction(
        _var, _as_floating(x), axis, keepdims, correction=as_float(correction, "correction")
    )


def std(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> Tensor:
    """Return the standard deviation, which is the square root of `var` with the same arguments."""
    x = _as_floating(x)
    op.check_kinds("f", x.spec)
    axes = as_axes(axis, x.shape, "std")
    values, scale = shrunk(x, 1)  # A difference from the mean could overflow.
    variance = _variance(values, x.dtype, axes, as_float(correction, "correction"), eps=0.0)
    deviation = (variance.root() / scale).astype(x.dtype)
    return keep_dims(deviation, x.shape, axes) if keepdims else deviation


def _infer_arg_reduction(x: Spec, *, axes: Integers) -> Spec:
    shape, _ = reduction_inference("uif", needs_elements=True)(x, axes=axes)
    if len(axes) != 1 or x.shape[axes[0]] >= 2**31:
        raise ShapeError(f"needs one axis of fewer than 2**31 elements, not {axes} of {x.shape}")
    return Spec(shape, int32)


def _arg_reduction_op(reference: Callable[..., Any]) -> Callable[..., op.Op]:
    return op.composite(
        rule=_infer_arg_reduction,
        reference=lambda x, *, axes: reference(x, axes[0]),
        samples=reduction_samples(sums=False, one_axis=True),
        kinds="uif",
    )


def _first_extreme(
    x: Tensor, indices: Tensor, extreme: Callable[..., Tensor], axis: int
) -> list[Tensor]:
    """Return the extreme along an axis, and the lowest index of that value or of a NaN."""
    best = extreme(x, axis, keepdims=True)
    return [best.squeeze(axis), min(where((x == best) | isnan(x), indices, 2**31 - 1), axis)]


def _arg_extreme(x: Tensor, extreme: Callable[..., Tensor], axis: int) -> Tensor:
    """Return the index of the first extreme along an axis.

    A few long rows would leave most of the device idle, so they are reduced in two stages. Each
    chunk of the first stage is small enough for a workgroup to keep in registers.
    """
    length, indices = x.shape[axis], iota(x.shape, axis)
    is_long = hint(length) > 8 * _CHUNK and length < 2**31 - _CHUNK
    if is_long and 0 < hint(x.size) < 64 * hint(length):
        # The padding has the highest indices, so it loses every tie.
        lowest, highest = value_range(x.dtype)
        x = pad_axis(x, axis, 0, -length % _CHUNK, highest if extreme is min else lowest)
        indices = iota(x.shape, axis)
        indices = indices.reshape(replace_axis(indices.shape, 0, -1, _CHUNK))
        x, indices = _first_extreme(
            x.reshape(replace_axis(x.shape, axis, -1, _CHUNK)), indices, extreme, axis + 1
        )
    return _first_extreme(x, indices, extreme, axis)[1]


def _apply_arg_reduction(record: op.Op, x: ArrayLike, axis: int | None, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    x = x.astype(int32) if kind(x.dtype) == "b" else x
    if axis is not None:
        return apply_reduction(record, x, axis, keepdims)
    return record.apply(x.reshape(x.size), axes=(0,)).reshape([1] * x.ndim if keepdims else [])


@_arg_reduction_op(np.argmax)
def _argmax(x: Tensor, *, axes: Integers) -> Tensor:
    return _arg_extreme(x, max, *axes)


@_argmax.function
def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the int32 index of the largest element along an axis.

    A tie gives the first index, and so does the first NaN.

    Args:
        x: The tensor to search.
        axis: The axis to search along. With None, the result indexes the flattened tensor.
        keepdims: Keep the reduced axes, with size 1.

    Example:
        >>> pt.argmax([[1, 5, 5], [7, 0, 2]], axis=1).tolist()
        [1, 0]
    """
    return _apply_arg_reduction(_argmax, x, axis, keepdims)


@_arg_reduction_op(np.argmin)
def _argmin(x: Tensor, *, axes: Integers) -> Tensor:
    return _arg_extreme(x, min, *axes)


@_argmin.function
def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the int32 index of the first smallest element or the first NaN. See `argmax`."""
    return _apply_arg_reduction(_argmin, x, axis, keepdims)
