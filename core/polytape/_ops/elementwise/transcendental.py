"""Powers, logarithms, and trigonometric and hyperbolic functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, kind
from polytape._ops.elementwise.arithmetic import hypot
from polytape._ops.elementwise.comparison import where
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.context import grad_enabled
from polytape._tensor.dispatch import apply_promoted, as_tensor, promoted
from polytape._tensor.tensor import ArrayLike, Tensor, call
from polytape.kernel import Scalar

_POSITIVE, _UNIT, _ABOVE_ONE = (1.0, 4.0), (-0.9, 0.9), (1.2, 4.0)


def _unary(
    expression: Callable[[Scalar], Scalar],
    reference: Callable[..., Any],
    within: tuple[float, float] | None = None,
    kinds: str = "fc",
) -> op.Op:
    samples = op.elementwise_samples(within=within)
    return op.elementwise(reference=reference, samples=samples, kinds=kinds)(expression)


erf_reference = np.vectorize(math.erf, otypes=[np.float64])


def _log1p_reference(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return np.log1p(x)
    # NumPy's complex log1p computes 1 + x first, which loses a small x.
    return np.where(np.abs(x) < 0.5, 2 * np.arctanh(x / (2 + x)), np.log1p(x))


def _one_minus_square(x: Tensor) -> Tensor:
    """Return `1 - x**2` in a form that does not cancel near 1."""
    return (1 - x) * (1 + x)


_sqrt = _unary(k.sqrt, np.sqrt, _POSITIVE)
_exp = _unary(k.exp, np.exp)
_expm1 = _unary(k.expm1, np.expm1)
_log = _unary(k.log, np.log, _POSITIVE)
_log1p = _unary(k.log1p, _log1p_reference, _POSITIVE)
_log2 = _unary(k.log2, np.log2, _POSITIVE)
_log10 = _unary(k.log10, np.log10, _POSITIVE)
_sin = _unary(k.sin, np.sin)
_cos = _unary(k.cos, np.cos)
_tan = _unary(k.tan, np.tan, (-1.4, 1.4))
_sinh = _unary(k.sinh, np.sinh)
_cosh = _unary(k.cosh, np.cosh)
_tanh = _unary(k.tanh, np.tanh)
_asin = _unary(k.asin, np.arcsin, _UNIT)
_acos = _unary(k.acos, np.arccos, _UNIT)
_atan = _unary(k.atan, np.arctan)
_asinh = _unary(k.asinh, np.arcsinh)
_acosh = _unary(k.acosh, np.arccosh, _ABOVE_ONE)
_atanh = _unary(k.atanh, np.arctanh, _UNIT)
_erf = _unary(k.erf, erf_reference, kinds="f")
_atan2 = op.elementwise(reference=np.arctan2)(k.atan2)


@_sqrt.function
def sqrt(x: ArrayLike, /) -> Tensor:
    """Return the square root of each element."""
    return apply_promoted(_sqrt, (x,), {}, 0.0)


@_exp.function
@casts_to_float32
def exp(x: ArrayLike, /) -> Tensor:
    """Return `e` raised to the power of each element.

    As for every floating-point function, integers are first converted to float32.

    Example:
        >>> pt.exp([0, 0]).tolist()
        [1.0, 1.0]
    """
    return apply_promoted(_exp, (x,), {}, 0.0)


@_expm1.function
@casts_to_float32
def expm1(x: ArrayLike, /) -> Tensor:
    """Return `exp(x) - 1`, elementwise. It stays accurate for `x` near 0."""
    return apply_promoted(_expm1, (x,), {}, 0.0)


@_log.function
@casts_to_float32
def log(x: ArrayLike, /) -> Tensor:
    """Return the natural logarithm of each element."""
    return apply_promoted(_log, (x,), {}, 0.0)


@_log1p.function
@casts_to_float32
def log1p(x: ArrayLike, /) -> Tensor:
    """Return `log(1 + x)`, elementwise. It stays accurate for `x` near 0."""
    return apply_promoted(_log1p, (x,), {}, 0.0)


@_log2.function
@casts_to_float32
def log2(x: ArrayLike, /) -> Tensor:
    """Return the base-2 logarithm of each element."""
    return apply_promoted(_log2, (x,), {}, 0.0)


@_log10.function
@casts_to_float32
def log10(x: ArrayLike, /) -> Tensor:
    """Return the base-10 logarithm of each element."""
    return apply_promoted(_log10, (x,), {}, 0.0)


@_sin.function
def sin(x: ArrayLike, /) -> Tensor:
    """Return the sine of each element, which is an angle in radians."""
    return apply_promoted(_sin, (x,), {}, 0.0)


@_cos.function
def cos(x: ArrayLike, /) -> Tensor:
    """Return the cosine of each element, which is an angle in radians."""
    return apply_promoted(_cos, (x,), {}, 0.0)


@_tan.function
@casts_to_float32
def tan(x: ArrayLike, /) -> Tensor:
    """Return the tangent of each element, which is an angle in radians."""
    return apply_promoted(_tan, (x,), {}, 0.0)


@_sinh.function
@casts_to_float32
def sinh(x: ArrayLike, /) -> Tensor:
    """Return the hyperbolic sine of each element."""
    return apply_promoted(_sinh, (x,), {}, 0.0)


@_cosh.function
@casts_to_float32
def cosh(x: ArrayLike, /) -> Tensor:
    """Return the hyperbolic cosine of each element."""
    return apply_promoted(_cosh, (x,), {}, 0.0)


@_tanh.function
def tanh(x: ArrayLike, /) -> Tensor:
    """Return the hyperbolic tangent of each element."""
    return apply_promoted(_tanh, (x,), {}, 0.0)


@_asin.function
@casts_to_float32
def asin(x: ArrayLike, /) -> Tensor:
    """Return the inverse sine of each element, in radians."""
    return apply_promoted(_asin, (x,), {}, 0.0)


@_acos.function
@casts_to_float32
def acos(x: ArrayLike, /) -> Tensor:
    """Return the inverse cosine of each element, in radians."""
    return apply_promoted(_acos, (x,), {}, 0.0)


@_atan.function
def atan(x: ArrayLike, /) -> Tensor:
    """Return the inverse tangent of each element, in radians."""
    return apply_promoted(_atan, (x,), {}, 0.0)


@_asinh.function
def asinh(x: ArrayLike, /) -> Tensor:
    """Return the inverse hyperbolic sine of each element."""
    return apply_promoted(_asinh, (x,), {}, 0.0)


@_acosh.function
def acosh(x: ArrayLike, /) -> Tensor:
    """Return the inverse hyperbolic cosine of each element."""
    return apply_promoted(_acosh, (x,), {}, 0.0)


@_atanh.function
def atanh(x: ArrayLike, /) -> Tensor:
    """Return the inverse hyperbolic tangent of each element."""
    return apply_promoted(_atanh, (x,), {}, 0.0)


@_erf.function
def erf(x: ArrayLike, /) -> Tensor:
    """Return the error function of each element, which must be real."""
    return apply_promoted(_erf, (x,), {}, 0.0)


@_atan2.function
def atan2(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the angle of the point `(x2, x1)` in radians, from -π to π, elementwise."""
    return apply_promoted(_atan2, (x1, x2), {}, 0.0)


def _set_vjp(record: op.Op, vjp: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    record.gradient(lambda grad, x, *, result: vjp(grad, x, result))


# `g` is the gradient of the result, `x` is the operand and `y` is the result.
_set_vjp(_sqrt, lambda g, x, y: g / (y + y))
_set_vjp(_exp, lambda g, x, y: g * y)
_set_vjp(_expm1, lambda g, x, y: g * exp(x))
_set_vjp(_log, lambda g, x, y: g / x)
_set_vjp(_log1p, lambda g, x, y: g / (x + 1))
_set_vjp(_log2, lambda g, x, y: g / (x * math.log(2)))
_set_vjp(_log10, lambda g, x, y: g / (x * math.log(10)))
_set_vjp(_sin, lambda g, x, y: g * cos(x))
_set_vjp(_cos, lambda g, x, y: -g * sin(x))
_set_vjp(_tan, lambda g, x, y: g * (1 + y * y))
_set_vjp(_sinh, lambda g, x, y: g * cosh(x))
_set_vjp(_cosh, lambda g, x, y: g * sinh(x))
_set_vjp(_tanh, lambda g, x, y: g * (1 - y * y))
_set_vjp(_asin, lambda g, x, y: g / sqrt(_one_minus_square(x)))
_set_vjp(_acos, lambda g, x, y: -g / sqrt(_one_minus_square(x)))
_set_vjp(_atan, lambda g, x, y: g / (1 + x * x))
_set_vjp(_asinh, lambda g, x, y: g / cosh(y))
_set_vjp(_acosh, lambda g, x, y: g / sinh(y))
_set_vjp(_atanh, lambda g, x, y: g / _one_minus_square(x))
_set_vjp(_erf, lambda g, x, y: g * exp(-x * x) * (2 / math.sqrt(math.pi)))


@_atan2.gradient
def _atan2_vjp(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    radius = hypot(x1, x2)
    radius = where(radius == 0, 1, radius)
    return lambda: grad * (x2 / radius) / radius, lambda: -grad * (x1 / radius) / radius


@op.elementwise(reference=np.logaddexp, scale=lambda x1, x2: np.exp(np.fmin(-abs(x1 - x2), 0)))
def _logaddexp(x1: Scalar, x2: Scalar) -> Scalar:
    return k.maximum(x1, x2) + k.log1p(k.exp(k.where(x1 == x2, 0, -abs(x1 - x2))))


@_logaddexp.function
def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `log(exp(x1) + exp(x2))`, elementwise, without intermediate overflow."""
    return apply_promoted(_logaddexp, (x1, x2), {}, 0.0)


@_logaddexp.gradient
def _logaddexp_vjp(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    if grad_enabled.get():  # This form has the right second derivative at ties and overflow.
        difference = where((x1 == x2) & (abs(x1) == np.inf), 0, x1 - x2)
        return (
            lambda: grad * call("sigmoid", difference),
            lambda: grad * call("sigmoid", -difference),
        )
    difference = where(x1 == x2, 0, x1 - x2)
    return lambda: grad / (1 + exp(-difference)), lambda: grad / (1 + exp(difference))


def _pow_reference(x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
    # NumPy turns a scalar exponent of 0.5 into a square root, which differs for -0 and -inf.
    base, exponent = (np.array(x, ndmin=1) for x in np.broadcast_arrays(x1, x2))
    if base.dtype.kind == "i":  # NumPy refuses negative exponents.
        power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
        power = np.where((exponent < 0) & (np.abs(base) != 1), 0, power)
    else:
        power = np.power(base, exponent)
    return power.reshape(np.broadcast_shapes(x1.shape, x2.shape))


def _pow_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in op.elementwise_samples(2, within=_POSITIVE)(rng, dtype):
        if kind(dtype) != "c":
            yield sample
        elif sample.name in ("odd", "broadcast", "empty"):  # `x2 * log(x1)` amplifies rounding.
            yield replace(sample, operands=(sample.operands[0], sample.operands[1] / 2))
    if kind(dtype) == "c":
        grid = np.meshgrid(*[np.array([0, 1, -2, 0.5j, np.nan], dtype)] * 2)
        yield op.Sample("special", tuple(grid))


@op.elementwise(reference=_pow_reference, samples=_pow_samples, kinds="uifc")
def _pow(x1: Scalar, x2: Scalar) -> Scalar:
    return k.pow(x1, x2)


@_pow.function
@casts_to_float32
def pow(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 ** x2`, elementwise.

    An integer raised to a negative power is truncated toward zero, so the result is 0 unless the
    base is 1 or -1.
    """
    if not isinstance(x2, Tensor) and isinstance(x2, int | float) and x2 in (2, 3):
        base = as_tensor(promoted(x1, x2)[0])
        return base * base if x2 == 2 else base * base * base
    return apply_promoted(_pow, (x1, x2), {}, None)


@_pow.gradient
def _pow_vjp(grad: Tensor, x1: Tensor, x2: Tensor, *, result: Tensor) -> Any:
    if grad_enabled.get():  # Mask only the pole at 0, to keep the second derivative right.
        return (
            lambda: grad * x2 * where((x1 == 0) & (x2 == 0), 1, x1) ** (x2 - 1),
            lambda: grad * result * log(where((x1 == 0) & (x2.real >= 0), 1, x1)),
        )
    return (
        lambda: where(x2 == 0, 0, grad * x2 * x1 ** (x2 - 1)),
        lambda: where((x1 == 0) & (x2.real >= 0), 0, grad * result * log(x1)),
    )
