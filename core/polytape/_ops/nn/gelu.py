"""GELU, `x * Φ(x)`, and its gradient.

Both usually run in a GEMM's epilogue, where each instruction counts. So 16-bit floats have ops of
their own, which are only as accurate as they need to be.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, Spec, is_half
from polytape._base.errors import DTypeError, ShapeError
from polytape._kernel.functions import fast_exp2
from polytape._kernel.scalar import compute
from polytape._ops.arguments import check_choice, check_type
from polytape._ops.elementwise.arithmetic import clip
from polytape._ops.elementwise.casts import in_float32
from polytape._ops.elementwise.comparison import isnan, where
from polytape._ops.elementwise.transcendental import erf, erf_reference, exp
from polytape._ops.nn.activations import sigmoid
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Scalar

# The approximation is Φ(x) = (1 + tanh(x * (_LINEAR + _CUBIC * x**2))) / 2.
_LINEAR = math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_PEAK_DENSITY = 1 / math.sqrt(2 * math.pi)
_LOG2_E = math.log2(math.e)
_SATURATED, _HALF_SATURATED = 64, 16  # From here on, Φ is 0 or 1 in any float, and in 16 bits.
# A polynomial for log2(Φ(-x)), highest power first. Up to x = 4.2 it gives Φ within a factor of
# 1 ± 3e-6, and beyond that within 1e-9.
_LOG2_NORMAL_TAIL: tuple[Any, ...] = (
    *(-1.61064727e-06, 5.78362723e-05, -0.000906368238, 0.00843301609),
    *(-0.0538443582, -0.458546759, -1.1512299, -0.999996144),
)


def _infer(*operands: Spec, exact: bool) -> Spec:
    check_type(exact, bool)
    if any(x.shape != operands[0].shape for x in operands):
        raise ShapeError(f"the shapes {' and '.join(str(x.shape) for x in operands)} differ")
    return Spec(operands[0].shape, op.check_kinds("f", *operands))


def _infer_half(*operands: Spec, exact: bool) -> Spec:
    result = _infer(*operands, exact=exact)
    if not is_half(result.dtype):
        raise DTypeError(f"takes float16 or bfloat16, not {result.dtype}")
    return result


def _cdf_reference(x: np.ndarray, exact: bool) -> np.ndarray:
    if exact:
        return (1 + erf_reference(x / math.sqrt(2))) / 2
    return 1 / (1 + np.exp(-2 * x * (_LINEAR + _CUBIC * x * x)))


def _reference(x: np.ndarray, *, exact: bool) -> np.ndarray:
    x = x.astype(np.float64)
    return x * _cdf_reference(x, exact)


def _gradient_reference(grad: np.ndarray, x: np.ndarray, *, exact: bool) -> np.ndarray:
    x = x.astype(np.float64).clip(-_SATURATED, _SATURATED)
    cdf = _cdf_reference(x, exact)
    if exact:
        density = _PEAK_DENSITY * np.exp(-x * x / 2)
    else:
        density = 2 * cdf * _cdf_reference(-x, exact) * (_LINEAR + 3 * _CUBIC * x * x)
    return grad.astype(np.float64) * (cdf + x * density)


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for exact in (True, False):
        for sample in op.elementwise_samples(exact=exact)(rng, dtype):
            yield replace(
                sample, name=f"{sample.name}-{'exact' if exact else 'tanh'}", terms=1, scale=4
            )


def _gradient_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in _samples(rng, dtype):
        (x,) = sample.operands
        yield replace(sample, operands=(rng.uniform(-2, 2, x.shape).astype(dtype), x))


def _half_samples(arity: int) -> op.Samples:
    def samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
        if not is_half(dtype):
            return
        for name, attrs in (("exact", {"exact": True}), ("tanh", {"exact": False})):
            line, special = (
                (*[np.ones_like(x)] * (arity - 1), x)
                for x in (np.linspace(-4, 8, 1001).astype(dtype), op.special_values(dtype))
            )
            yield op.Sample(f"range-{name}", line, attrs)
            yield op.Sample(f"special-{name}", special, attrs, terms=1, scale=4)

    return samples


def _tail(x: Scalar, exact: bool) -> tuple[Scalar, Scalar]:
    """Return `|x|`, saturated, and Φ of minus that."""
    size = k.where(abs(x) > _HALF_SATURATED, _HALF_SATURATED, abs(x))
    if exact:
        log2 = functools.reduce(lambda total, c: k.fma(total, size, c), _LOG2_NORMAL_TAIL)
        return size, fast_exp2(log2)
    odds = fast_exp2(size * k.fma(size * size, -2 * _LOG2_E * _CUBIC, -2 * _LOG2_E * _LINEAR))
    return size, odds * compute("fast_reciprocal", "f", 1 + odds)


@op.elementwise(
    rule=lambda x, /, *, exact: _infer_half(x, exact=exact),
    reference=_reference,
    samples=_half_samples(1),
)
def half_gelu(x: Scalar, *, exact: bool) -> Scalar:
    _, tail = _tail(x, exact)
    return x * k.where(x < 0, tail, 1 - tail)


@op.elementwise(
    rule=lambda grad, x, /, *, exact: _infer_half(grad, x, exact=exact),
    reference=_gradient_reference,
    samples=_half_samples(2),
)
def half_gelu_gradient(grad: Scalar, x: Scalar, *, exact: bool) -> Scalar:
    size, tail = _tail(x, exact)
    if exact:
        density = fast_exp2(k.fma(size * size, -_LOG2_E / 2, math.log2(_PEAK_DENSITY)))
    else:
        density = k.fma(-tail, tail, tail) * k.fma(size * size, 6 * _CUBIC, 2 * _LINEAR)
    left_slope = k.fma(-size, density, tail)
    return grad * k.where(x < 0, left_slope, 1 - left_slope)


def _cdf(x: Tensor, exact: bool) -> Tensor:
    if exact:
        return 0.5 * (1 + erf(x * math.sqrt(0.5)))
    return sigmoid(x * (2 * _LINEAR + 2 * _CUBIC * (x * x)))  # Unlike 1 + tanh, it cannot cancel.


@op.composite(
    rule=lambda x, /, *, exact: _infer(x, exact=exact), reference=_reference, samples=_samples
)
def _gelu(x: Tensor, *, exact: bool) -> Tensor:
    return half_gelu.apply(x, exact=exact) if is_half(x.dtype) else x * _cdf(x, exact)


@op.composite(
    rule=lambda grad, x, /, *, exact: _infer(grad, x, exact=exact),
    reference=_gradient_reference,
    samples=_gradient_samples,
)
def gelu_gradient(grad: Tensor, x: Tensor, *, exact: bool) -> Tensor:
    if is_half(x.dtype) and not (grad.requires_grad or x.requires_grad):
        return half_gelu_gradient.apply(grad, x, exact=exact)
    return _gradient_in_float32(grad, x, exact=exact)


@in_float32
def _gradient_in_float32(grad: Tensor, x: Tensor, *, exact: bool) -> Tensor:
    # `clip` alone would give a NaN the derivative 0.
    x = where(isnan(x), x, clip(x, -_SATURATED, _SATURATED))
    cdf = _cdf(x, exact)
    if exact:
        density = _PEAK_DENSITY * exp(-0.5 * (x * x))
    else:
        density = cdf * _cdf(-x, exact) * (2 * _LINEAR + 6 * _CUBIC * (x * x))
    return grad * (cdf + x * density)


@_gelu.gradient
def _gelu_vjp(grad: Tensor, x: Tensor, *, exact: bool) -> Tensor:
    return gelu_gradient.apply(grad, x, exact=exact)


@_gelu.function
def gelu(input: ArrayLike, approximate: str = "none") -> Tensor:
    """Return the Gaussian error linear unit, `input * Φ(input)`, elementwise.

    Args:
        input: A floating-point tensor.
        approximate: `"none"` for the exact function, or `"tanh"` for the tanh approximation.
    """
    check_choice(approximate, ("none", "tanh"), "gelu: approximate")
    return _gelu.apply(input, exact=approximate == "none")
