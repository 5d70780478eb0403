"""Elementwise arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, kind, real_dtype
from polytape._ops.complexes import conj
from polytape._ops.creation import zeros_like
from polytape._ops.logic import samples_with_infinities, where
from polytape._tensor.dispatch import as_tensor, promoted
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Scalar

_APART = op.elementwise_samples(2, within=(1, 4))


@op.elementwise(reference=np.add, kinds="uifc")
def add(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 + x2`."""
    return x1 + x2


@add.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return grad, grad


@op.elementwise(reference=np.subtract, kinds="uifc")
def subtract(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 - x2`."""
    return x1 - x2


@subtract.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return grad, lambda: -grad


@op.elementwise(reference=np.multiply, kinds="uifc")
def multiply(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 * x2`."""
    return x1 * x2


@multiply.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return lambda: grad * x2, lambda: grad * x1


@op.elementwise(reference=np.divide, samples=_APART, kinds="fc")
def divide(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 / x2`. Integers are divided as float32."""
    return x1 / x2


@divide.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor, *, result: Tensor) -> Any:
    return lambda: grad / x2, lambda: -grad * result / x2


@op.elementwise(reference=np.floor_divide, samples=_APART, kinds="uif")
def floor_divide(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 // x2`. An integer that is divided by 0 gives 0."""
    return k.divmod(x1, x2)[0]


@floor_divide.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return lambda: zeros_like(x1), lambda: zeros_like(x2)


@op.elementwise(reference=np.remainder, samples=_APART, kinds="uif")
def remainder(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 % x2`, which has the sign of `x2`. An integer that is divided by 0 leaves 0."""
    return k.divmod(x1, x2)[1]


@remainder.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return grad, lambda: -grad * (x1 // x2)


@op.elementwise(reference=np.negative, kinds="uifc")
def negative(x: Scalar) -> Scalar:
    """`-x`."""
    return -x


@negative.gradient
def _(grad: Tensor, x: Tensor) -> Tensor:
    return -grad


def positive(x: ArrayLike, /) -> Tensor:
    """`+x`."""
    return as_tensor(x)._alias()


def square(x: ArrayLike, /) -> Tensor:
    """`x * x`."""
    x = as_tensor(x)
    return x * x


def reciprocal(x: ArrayLike, /) -> Tensor:
    """`1 / x`."""
    return divide(1, x)


@op.elementwise(reference=np.abs, samples=samples_with_infinities, kinds="uifc", result=real_dtype)
def abs(x: Scalar) -> Scalar:
    """The absolute value."""
    return k.hypot(*x.parts) if isinstance(x, k.Complex) else x.__abs__()


@abs.gradient
def _(grad: Tensor, x: Tensor) -> Tensor:
    if kind(x.dtype) == "c":
        return grad * conj(sign(x))
    return where(x > 0, grad, where(x < 0, -grad, 0))


@op.elementwise(reference=np.sign, kinds="uifc")
def sign(x: Scalar) -> Scalar:
    """`x / abs(x)`, or 0 for 0."""
    if isinstance(x, k.Complex):
        size = k.hypot(*x.parts)
        return k.where(size == 0, 0, k.Complex(x.real / size, x.imag / size))
    return k.where(k.isnan(x), x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


@sign.gradient
def _(grad: Tensor, x: Tensor, *, result: Tensor) -> Tensor:
    if kind(x.dtype) != "c":
        return zeros_like(x)
    return where(x == 0, 0, 1j * (grad * result).imag / x)


@op.elementwise(reference=np.hypot)
def hypot(x1: Scalar, x2: Scalar) -> Scalar:
    """`sqrt(x1**2 + x2**2)`, without overflow."""
    return k.hypot(x1, x2)


@hypot.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor, *, result: Tensor) -> Any:
    size = where(result == 0, 1, result)
    return lambda: grad * (x1 / size), lambda: grad * (x2 / size)


@op.elementwise(reference=np.maximum, kinds="uif")
def maximum(x1: Scalar, x2: Scalar) -> Scalar:
    """The larger of two, or NaN if either is. A tie shares its gradient."""
    return k.maximum(x1, x2)


@op.elementwise(reference=np.minimum, kinds="uif")
def minimum(x1: Scalar, x2: Scalar) -> Scalar:
    """The smaller of two, or NaN if either is. A tie shares its gradient."""
    return k.minimum(x1, x2)


@maximum.gradient
@minimum.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor, *, result: Tensor) -> Any:
    share = where(x1 == x2, grad * 0.5, grad)
    return lambda: where(x1 == result, share, 0), lambda: where(x2 == result, share, 0)


@op.elementwise(reference=lambda x, low, high: np.minimum(np.maximum(x, low), high), kinds="uif")
def _clip(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return k.minimum(k.maximum(x, low), high)


@_clip.function
def clip(x: ArrayLike, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Tensor:
    """`x` held between two bounds. At a bound, the gradient goes to `x`."""
    x = as_tensor(x)
    if kind(x.dtype) in "ui":  # A Python bound that the dtype cannot reach holds nothing back.
        min = None if isinstance(min, int) and min < np.iinfo(x.dtype).min else min
        max = None if isinstance(max, int) and max > np.iinfo(x.dtype).max else max
    x, *bounds = promoted(x, *(bound for bound in (min, max) if bound is not None))
    low, high = extremes(x.dtype)
    low = np.asarray(low, x.dtype) if min is None else bounds[0]
    return _clip.apply(x, low, np.asarray(high, x.dtype) if max is None else bounds[-1])


@_clip.gradient
def _(grad: Tensor, x: Tensor, low: Tensor, high: Tensor) -> Any:
    return (
        lambda: where((x >= low) & (x <= high), grad, 0),
        lambda: where((x < low) & (low <= high), grad, 0),
        lambda: where((x > high) | (low > high), grad, 0),
    )


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value of a real dtype."""
    if kind(dtype) in "ui":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if kind(dtype) == "b" else (-np.inf, np.inf)
