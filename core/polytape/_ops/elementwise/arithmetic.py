"""Elementwise arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, kind, real_dtype
from polytape._ops.creation import zeros_like
from polytape._ops.elementwise.comparison import samples_with_infinities, where
from polytape._ops.elementwise.complex import conj
from polytape._tensor.dispatch import apply_promoted, as_tensor, promoted
from polytape._tensor.tensor import ArrayLike, Tensor, alias
from polytape.kernel import Scalar

# Operands that are far from zero, so that a division is well conditioned.
_NONZERO_SAMPLES = op.elementwise_samples(2, within=(1, 4))


@op.elementwise(reference=np.add, kinds="uifc")
def _add(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 + x2


@_add.function
def add(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 + x2`, elementwise.

    Like every binary elementwise function, it broadcasts its operands and promotes them to a common
    dtype. Integers wrap on overflow.

    Example:
        >>> pt.add([[1], [2]], [10, 20]).tolist()
        [[11, 21], [12, 22]]
    """
    return apply_promoted(_add, (x1, x2), {}, None)


@_add.gradient
def _add_vjp(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return grad, grad


@op.elementwise(reference=np.subtract, kinds="uifc")
def _subtract(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 - x2


@_subtract.function
def subtract(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 - x2`, elementwise."""
    return apply_promoted(_subtract, (x1, x2), {}, None)


@_subtract.gradient
def _subtract_vjp(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return grad, lambda: -grad


@op.elementwise(reference=np.multiply, kinds="uifc")
def _multiply(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 * x2


@_multiply.function
def multiply(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 * x2`, elementwise."""
    return apply_promoted(_multiply, (x1, x2), {}, None)


@_multiply.gradient
def _multiply_vjp(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return lambda: grad * x2, lambda: grad * x1


@op.elementwise(reference=np.divide, samples=_NONZERO_SAMPLES, kinds="fc")
def _divide(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 / x2


@_divide.function
def divide(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 / x2`, elementwise. Integers are divided as float32."""
    return apply_promoted(_divide, (x1, x2), {}, 0.0)


@_divide.gradient
def _divide_vjp(grad: Tensor, x1: Tensor, x2: Tensor, *, result: Tensor) -> Any:
    return lambda: grad / x2, lambda: -grad * result / x2


@op.elementwise(reference=np.floor_divide, samples=_NONZERO_SAMPLES, kinds="uif")
def _floor_divide(x1: Scalar, x2: Scalar) -> Scalar:
    return k.divmod(x1, x2)[0]


@_floor_divide.function
def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 // x2`, elementwise. Dividing an integer by 0 gives 0."""
    return apply_promoted(_floor_divide, (x1, x2), {}, None)


@_floor_divide.gradient
def _floor_divide_vjp(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return lambda: zeros_like(x1), lambda: zeros_like(x2)


@op.elementwise(reference=np.remainder, samples=_NONZERO_SAMPLES, kinds="uif")
def _remainder(x1: Scalar, x2: Scalar) -> Scalar:
    return k.divmod(x1, x2)[1]


@_remainder.function
def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 % x2`, which has the sign of `x2`. An integer modulo 0 is 0."""
    return apply_promoted(_remainder, (x1, x2), {}, None)


@_remainder.gradient
def _remainder_vjp(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return grad, lambda: -grad * (x1 // x2)


@op.elementwise(reference=np.negative, kinds="uifc")
def _negative(x: Scalar) -> Scalar:
    return -x


@_negative.function
def negative(x: ArrayLike, /) -> Tensor:
    """Return `-x`, elementwise."""
    return apply_promoted(_negative, (x,), {}, None)


@_negative.gradient
def _negative_vjp(grad: Tensor, x: Tensor) -> Tensor:
    return -grad


def positive(x: ArrayLike, /) -> Tensor:
    """Return `+x`, which has the same elements as `x`."""
    return alias(as_tensor(x))


def square(x: ArrayLike, /) -> Tensor:
    """Return `x * x`, elementwise."""
    x = as_tensor(x)
    return x * x


def reciprocal(x: ArrayLike, /) -> Tensor:
    """Return `1 / x`, elementwise."""
    return divide(1, x)


@op.elementwise(reference=np.abs, samples=samples_with_infinities, kinds="uifc", result=real_dtype)
def _abs(x: Scalar) -> Scalar:
    return k.hypot(*x.parts) if isinstance(x, k.Complex) else x.__abs__()


@_abs.function
def abs(x: ArrayLike, /) -> Tensor:
    """Return the absolute value of each element. For complex numbers the result is real."""
    return _abs.apply(*promoted(x))


@_abs.gradient
def _abs_vjp(grad: Tensor, x: Tensor) -> Tensor:
    if kind(x.dtype) == "c":
        return grad * conj(sign(x))
    return where(x > 0, grad, where(x < 0, -grad, 0))


@op.elementwise(reference=np.sign, kinds="uifc")
def _sign(x: Scalar) -> Scalar:
    if isinstance(x, k.Complex):
        magnitude = k.hypot(*x.parts)
        return k.where(magnitude == 0, 0, k.Complex(x.real / magnitude, x.imag / magnitude))
    return k.where(k.isnan(x), x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


@_sign.function
def sign(x: ArrayLike, /) -> Tensor:
    """Return `x / abs(x)`, elementwise, and 0 where `x` is 0."""
    return apply_promoted(_sign, (x,), {}, None)


@_sign.gradient
def _sign_vjp(grad: Tensor, x: Tensor, *, result: Tensor) -> Tensor:
    if kind(x.dtype) != "c":
        return zeros_like(x)
    return where(x == 0, 0, 1j * (grad * result).imag / x)


@op.elementwise(reference=np.hypot)
def _hypot(x1: Scalar, x2: Scalar) -> Scalar:
    return k.hypot(x1, x2)


@_hypot.function
def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `sqrt(x1**2 + x2**2)`, elementwise, without intermediate overflow."""
    return apply_promoted(_hypot, (x1, x2), {}, 0.0)


@_hypot.gradient
def _hypot_vjp(grad: Tensor, x1: Tensor, x2: Tensor, *, result: Tensor) -> Any:
    magnitude = where(result == 0, 1, result)
    return lambda: grad * (x1 / magnitude), lambda: grad * (x2 / magnitude)


@op.elementwise(reference=np.maximum, kinds="uif")
def _maximum(x1: Scalar, x2: Scalar) -> Scalar:
    return k.maximum(x1, x2)


@_maximum.function
def maximum(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the elementwise maximum, or NaN where either operand is NaN.

    Equal operands each receive half of the gradient.
    """
    return apply_promoted(_maximum, (x1, x2), {}, None)


@op.elementwise(reference=np.minimum, kinds="uif")
def _minimum(x1: Scalar, x2: Scalar) -> Scalar:
    return k.minimum(x1, x2)


@_minimum.function
def minimum(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the elementwise minimum, or NaN where either operand is NaN.

    Equal operands each receive half of the gradient.
    """
    return apply_promoted(_minimum, (x1, x2), {}, None)


@_maximum.gradient
@_minimum.gradient
def _maximum_and_minimum_vjp(grad: Tensor, x1: Tensor, x2: Tensor, *, result: Tensor) -> Any:
    share = where(x1 == x2, grad * 0.5, grad)
    return lambda: where(x1 == result, share, 0), lambda: where(x2 == result, share, 0)


@op.elementwise(reference=lambda x, low, high: np.minimum(np.maximum(x, low), high), kinds="uif")
def _clip(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return k.minimum(k.maximum(x, low), high)


@_clip.function
def clip(x: ArrayLike, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Tensor:
    """Clamp each element to the range from `min` to `max`.

    Where `x` equals a bound, the gradient goes to `x`.

    Args:
        x: The tensor to clamp.
        min: The lower bound, which broadcasts against `x`, or None for no bound.
        max: The upper bound, which broadcasts against `x`, or None for no bound.

    Example:
        >>> pt.clip([-2, 0, 5], 0, 3).tolist()
        [0, 0, 3]
    """
    x = as_tensor(x)
    if kind(x.dtype) in "ui":  # A Python bound outside the dtype's range has no effect.
        min = None if isinstance(min, int) and min < np.iinfo(x.dtype).min else min
        max = None if isinstance(max, int) and max > np.iinfo(x.dtype).max else max
    x, *bounds = promoted(x, *(bound for bound in (min, max) if bound is not None))
    low, high = value_range(x.dtype)
    low = np.asarray(low, x.dtype) if min is None else bounds[0]
    return _clip.apply(x, low, np.asarray(high, x.dtype) if max is None else bounds[-1])


@_clip.gradient
def _clip_vjp(grad: Tensor, x: Tensor, low: Tensor, high: Tensor) -> Any:
    return (
        lambda: where((x >= low) & (x <= high), grad, 0),
        lambda: where((x < low) & (low <= high), grad, 0),
        lambda: where((x > high) | (low > high), grad, 0),
    )


def value_range(dtype: DType) -> tuple[Any, Any]:
    """Return the smallest and the largest value of a real dtype, infinities included."""
    if kind(dtype) in "ui":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if kind(dtype) == "b" else (-np.inf, np.inf)
