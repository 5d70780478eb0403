"""Rounding, and functions of a float's sign and representation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, Spec, bool_, finfo, float64, is_half, kind
from polytape._base.errors import DTypeError
from polytape._ops.arguments import check_type
from polytape._ops.creation import zeros_like
from polytape._ops.elementwise.comparison import where
from polytape._tensor.dispatch import apply_promoted, as_tensor, promoted
from polytape._tensor.tensor import ArrayLike, Tensor, alias
from polytape.kernel import Scalar


def _rounding(reference: Callable[..., Any], kinds: str = "f") -> Callable[..., op.Op]:
    """Return a decorator that defines a rounding op, whose gradient is zero."""

    def decorate(expression: Callable[[Scalar], Scalar]) -> op.Op:
        record = op.elementwise(reference=reference, kinds=kinds)(expression)
        record.gradient(lambda grad, x: zeros_like(x))
        return record

    return decorate


def _round_floats(record: op.Op, x: ArrayLike) -> Tensor:
    x = as_tensor(x)
    return alias(x) if kind(x.dtype) in "ui" else record.apply(x)


_floor = _rounding(np.floor)(k.floor)


@_floor.function
def floor(x: ArrayLike, /) -> Tensor:
    """Round each element down to a whole number. Integers are returned unchanged."""
    return _round_floats(_floor, x)


@_rounding(np.ceil)
def _ceil(x: Scalar) -> Scalar:
    return k.copysign(k.floor(-x), x)


@_ceil.function
def ceil(x: ArrayLike, /) -> Tensor:
    """Round each element up to a whole number. Integers are returned unchanged."""
    return _round_floats(_ceil, x)


@_rounding(np.trunc)
def _trunc(x: Scalar) -> Scalar:
    return k.copysign(k.floor(abs(x)), x)


@_trunc.function
def trunc(x: ArrayLike, /) -> Tensor:
    """Round each element toward zero. Integers are returned unchanged."""
    return _round_floats(_trunc, x)


@_rounding(np.rint, "fc")
def _round(x: Scalar) -> Scalar:
    return k.Complex(*map(k.rint, x.parts)) if isinstance(x, k.Complex) else k.rint(x)


@_round.function
def round(x: ArrayLike, /) -> Tensor:
    """Round each element to the nearest whole number, with ties to even.

    Example:
        >>> pt.round([0.5, 1.5, 2.6]).tolist()
        [0.0, 2.0, 3.0]
    """
    return _round_floats(_round, x)


_signbit = op.elementwise(reference=np.signbit, result=bool_)(k.signbit)


@_signbit.function
def signbit(x: ArrayLike, /) -> Tensor:
    """Return whether the sign bit of each element is set, as it is for -0.0."""
    return _signbit.apply(*promoted(x, at_least=0.0))


_copysign = op.elementwise(reference=np.copysign)(k.copysign)


@_copysign.function
def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the magnitude of `x1` with the sign of `x2`, elementwise."""
    return apply_promoted(_copysign, (x1, x2), {}, 0.0)


@_copysign.gradient
def _copysign_vjp(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return lambda: where(signbit(x1) == signbit(x2), grad, -grad), lambda: zeros_like(x2)


def _infer_nextafter(x1: Spec, x2: Spec, *, dtype: DType) -> Spec:
    check_type(dtype, np.dtype)
    if op.check_kinds("f", x1, x2) != dtype:
        raise DTypeError(f"the attribute {dtype!r} is not the operands' dtype, {x1.dtype}")
    return Spec(op.broadcast_shapes(x1.shape, x2.shape), x1.dtype)


def _nextafter_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    # The suite checks the gradient of a sample named "wide" by finite differences, which the
    # steps of this op would disturb. So that sample is renamed.
    for sample in op.elementwise_samples(2, dtype=dtype)(rng, dtype):
        yield op.Sample(
            sample.name.replace("wide", "far"), sample.operands, sample.attrs, exact=True
        )
    # Only in float64 are the steps too small to affect finite differences.
    operands = rng.standard_normal(20), rng.standard_normal(20)
    yield op.Sample("smooth", operands, {"dtype": float64}, smooth=True, exact=True)


@op.elementwise(
    reference=lambda x1, x2, *, dtype: np.nextafter(x1.astype(dtype), x2.astype(dtype)),
    rule=_infer_nextafter,
    samples=_nextafter_samples,
)
def _nextafter(x1: Scalar, x2: Scalar, *, dtype: DType) -> Scalar:
    """`dtype` is an attribute because kernels hold fp16 and bf16 values as float32."""
    info, away = finfo(dtype), (x1 < x2) == (x1 > 0)
    step = 1 << (23 - info.nmant) if is_half(dtype) else 1
    magnitude_bits = k.copysign(x1, k.constant(1, dtype)).bits()
    moved = k.where(away, magnitude_bits + step, magnitude_bits - step).as_float()
    smallest = k.constant(info.smallest_subnormal, dtype)
    if dtype.name == "float16":  # Its subnormals are evenly spaced, unlike float32 in that range.
        near = abs(x1) + k.where(away, smallest, -smallest)
        moved = k.where(abs(x1) <= float(info.smallest_normal), near, moved)
        moved = k.where(k.isinf(x1), float(info.max), moved)
    stepped = k.where(x1 == 0, k.copysign(smallest, x2), k.copysign(moved, x1))
    return k.where(k.isnan(x1) | k.isnan(x2), np.nan, k.where(x1 == x2, x2, stepped))


@_nextafter.function
def nextafter(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the next representable float after `x1` in the direction of `x2`, elementwise."""
    x1, x2 = promoted(x1, x2, at_least=0.0)
    return _nextafter.apply(x1, x2, dtype=x1.dtype)


@_nextafter.gradient
def _nextafter_vjp(grad: Tensor, x1: Tensor, x2: Tensor, *, dtype: DType) -> Any:
    return grad, lambda: zeros_like(x2)
