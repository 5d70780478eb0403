"""Powers, logarithms, and the circular and hyperbolic functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, kind
from polytape._ops.arithmetic import hypot
from polytape._ops.logic import where
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.context import grad_enabled
from polytape._tensor.dispatch import apply_promoted, as_tensor, promoted
from polytape._tensor.methods import call
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Scalar

_POSITIVE, _UNIT, _ABOVE_ONE = (1.0, 4.0), (-0.9, 0.9), (1.2, 4.0)


def _function(
    expression: Callable[[Scalar], Scalar],
    reference: Callable[..., Any],
    gradient: Callable[[Tensor, Tensor, Tensor], Tensor],
    within: tuple[float, float] | None = None,
    kinds: str = "fc",
) -> op.Op:
    """An op of one operand. `gradient` takes the gradient of the result, `x` and the result."""
    samples = op.elementwise_samples(within=within)
    made = op.elementwise(reference=reference, samples=samples, kinds=kinds)(expression)
    made.gradient(lambda grad, x, *, result: gradient(grad, x, result))
    return made


def _log1p_reference(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return np.log1p(x)
    # NumPy's complex form adds the 1 first.
    return np.where(np.abs(x) < 0.5, 2 * np.arctanh(x / (2 + x)), np.log1p(x))


def _circle(x: Tensor) -> Tensor:
    return (1 - x) * (1 + x)


sqrt = _function(k.sqrt, np.sqrt, lambda g, x, y: g / (y + y), _POSITIVE)
exp = _function(k.exp, np.exp, lambda g, x, y: g * y)
expm1 = _function(k.expm1, np.expm1, lambda g, x, y: g * exp(x))
log = _function(k.log, np.log, lambda g, x, y: g / x, _POSITIVE)
log1p = _function(k.log1p, _log1p_reference, lambda g, x, y: g / (x + 1), _POSITIVE)
log2 = _function(k.log2, np.log2, lambda g, x, y: g / (x * math.log(2)), _POSITIVE)
log10 = _function(k.log10, np.log10, lambda g, x, y: g / (x * math.log(10)), _POSITIVE)
sin: op.Op = _function(k.sin, np.sin, lambda g, x, y: g * cos(x))
cos: op.Op = _function(k.cos, np.cos, lambda g, x, y: -g * sin(x))
tan = _function(k.tan, np.tan, lambda g, x, y: g * (1 + y * y), (-1.4, 1.4))
sinh: op.Op = _function(k.sinh, np.sinh, lambda g, x, y: g * cosh(x))
cosh: op.Op = _function(k.cosh, np.cosh, lambda g, x, y: g * sinh(x))
tanh = _function(k.tanh, np.tanh, lambda g, x, y: g * (1 - y * y))
asin = _function(k.asin, np.arcsin, lambda g, x, y: g / sqrt(_circle(x)), _UNIT)
acos = _function(k.acos, np.arccos, lambda g, x, y: -g / sqrt(_circle(x)), _UNIT)
atan = _function(k.atan, np.arctan, lambda g, x, y: g / (1 + x * x))
asinh = _function(k.asinh, np.arcsinh, lambda g, x, y: g / cosh(y))
acosh = _function(k.acosh, np.arccosh, lambda g, x, y: g / sinh(y), _ABOVE_ONE)
atanh = _function(k.atanh, np.arctanh, lambda g, x, y: g / _circle(x), _UNIT)
erf = _function(
    k.erf,
    np.vectorize(math.erf, otypes=[np.float64]),
    lambda g, x, y: g * exp(-x * x) * (2 / math.sqrt(math.pi)),
    kinds="f",
)
for _steep in (exp, expm1, log, log1p, log2, log10, sinh, cosh, tan, asin, acos):
    _steep.function(casts_to_float32(_steep._function or _steep.apply))
atan2 = op.elementwise(reference=np.arctan2)(k.atan2)


@atan2.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    size = hypot(x1, x2)
    size = where(size == 0, 1, size)
    return lambda: grad * (x2 / size) / size, lambda: -grad * (x1 / size) / size


@op.elementwise(reference=np.logaddexp, scale=lambda x1, x2: np.exp(np.fmin(-abs(x1 - x2), 0)))
def logaddexp(x1: Scalar, x2: Scalar) -> Scalar:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    return k.maximum(x1, x2) + k.log1p(k.exp(k.where(x1 == x2, 0, -abs(x1 - x2))))


@logaddexp.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    if grad_enabled.get():  # For a second derivative, which ties and overflow must not spoil.
        lead = where((x1 == x2) & (abs(x1) == np.inf), 0, x1 - x2)
        return lambda: grad * call("sigmoid", lead), lambda: grad * call("sigmoid", -lead)
    lead = where(x1 == x2, 0, x1 - x2)
    return lambda: grad / (1 + exp(-lead)), lambda: grad / (1 + exp(lead))


def _pow_reference(x1: np.ndarray, x2: np.ndarray) -> np.ndarray:
    # With no axes, NumPy takes a square root for 0.5, which differs for -0 and -inf.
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
        elif sample.name in ("odd", "broadcast", "empty"):  # `x2 * log(x1)` magnifies a rounding.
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
    """`x1 ** x2`. An integer to a negative power is truncated, and so is mostly 0."""
    if not isinstance(x2, Tensor) and isinstance(x2, int | float) and x2 in (2, 3):
        base = as_tensor(promoted(x1, x2)[0])
        return base * base if x2 == 2 else base * base * base
    return apply_promoted(_pow, (x1, x2), {}, None)


@_pow.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor, *, result: Tensor) -> Any:
    if grad_enabled.get():  # For a second derivative, only the pole at 0 may be selected away.
        return (
            lambda: grad * x2 * where((x1 == 0) & (x2 == 0), 1, x1) ** (x2 - 1),
            lambda: grad * result * log(where((x1 == 0) & (x2.real >= 0), 1, x1)),
        )
    return (
        lambda: where(x2 == 0, 0, grad * x2 * x1 ** (x2 - 1)),
        lambda: where((x1 == 0) & (x2.real >= 0), 0, grad * result * log(x1)),
    )
