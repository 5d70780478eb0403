"""Rounding, and the other functions of how a float is written."""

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
from polytape._ops.logic import where
from polytape._tensor.dispatch import as_tensor, promoted
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Scalar


def _rounding(reference: Callable[..., Any], kinds: str = "f") -> Callable[..., op.Op]:
    """Integers stay as they are, and the gradient is zero."""

    def decorate(expression: Callable[[Scalar], Scalar]) -> op.Op:
        made = op.elementwise(reference=reference, kinds=kinds)(expression)
        made.gradient(lambda grad, x: zeros_like(x))

        @made.function
        def _(x: ArrayLike, /) -> Tensor:
            x = as_tensor(x)
            return x._alias() if kind(x.dtype) in "ui" else made.apply(x)

        return made

    return decorate


floor = _rounding(np.floor)(k.floor)


@_rounding(np.ceil)
def ceil(x: Scalar) -> Scalar:
    """The least whole number that is not below `x`."""
    return k.copysign(k.floor(-x), x)


@_rounding(np.trunc)
def trunc(x: Scalar) -> Scalar:
    """`x` without its fraction."""
    return k.copysign(k.floor(abs(x)), x)


@_rounding(np.rint, "fc")
def round(x: Scalar) -> Scalar:
    """The nearest whole number, and of two the even one."""
    return k.Complex(*map(k.rint, x.parts)) if isinstance(x, k.Complex) else k.rint(x)


signbit = op.elementwise(reference=np.signbit, result=bool_)(k.signbit)
copysign = op.elementwise(reference=np.copysign)(k.copysign)


@copysign.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return lambda: where(signbit(x1) == signbit(x2), grad, -grad), lambda: zeros_like(x2)


def _nextafter_rule(x1: Spec, x2: Spec, *, dtype: DType) -> Spec:
    check_type(dtype, np.dtype)
    if op.check_kinds("f", x1, x2) != dtype:
        raise DTypeError(f"the attribute {dtype!r} is not the operands' dtype, {x1.dtype}")
    return Spec(op.broadcast_shapes(x1.shape, x2.shape), x1.dtype)


def _nextafter_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    # The suite takes finite differences of a sample named "wide", and these steps would spoil them.
    for sample in op.elementwise_samples(2, dtype=dtype)(rng, dtype):
        yield op.Sample(
            sample.name.replace("wide", "far"), sample.operands, sample.attrs, exact=True
        )
    # Only in float64 are the steps too fine for finite differences to feel.
    operands = rng.standard_normal(20), rng.standard_normal(20)
    yield op.Sample("smooth", operands, {"dtype": float64}, smooth=True, exact=True)


@op.elementwise(
    reference=lambda x1, x2, *, dtype: np.nextafter(x1.astype(dtype), x2.astype(dtype)),
    rule=_nextafter_rule,
    samples=_nextafter_samples,
)
def _nextafter(x1: Scalar, x2: Scalar, *, dtype: DType) -> Scalar:
    """A half is held as a float32, so the step that is meant comes as an attribute."""
    info, away = finfo(dtype), (x1 < x2) == (x1 > 0)
    step = 1 << (23 - info.nmant) if is_half(dtype) else 1
    size = k.copysign(x1, k.constant(1, dtype)).bits()
    moved = k.where(away, size + step, size - step).as_float()
    least = k.constant(info.smallest_subnormal, dtype)
    if dtype.name == "float16":  # Its subnormals are evenly spaced, as a float32's there are not.
        near = abs(x1) + k.where(away, least, -least)
        moved = k.where(abs(x1) <= float(info.smallest_normal), near, moved)
        moved = k.where(k.isinf(x1), float(info.max), moved)
    found = k.where(x1 == 0, k.copysign(least, x2), k.copysign(moved, x1))
    return k.where(k.isnan(x1) | k.isnan(x2), np.nan, k.where(x1 == x2, x2, found))


@_nextafter.function
def nextafter(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The float next to `x1` on the way to `x2`."""
    x1, x2 = promoted(x1, x2, at_least=0.0)
    return _nextafter.apply(x1, x2, dtype=x1.dtype)


@_nextafter.gradient
def _(grad: Tensor, x1: Tensor, x2: Tensor, *, dtype: DType) -> Any:
    return grad, lambda: zeros_like(x2)
