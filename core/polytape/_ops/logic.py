"""Comparisons and selection."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, Spec, bool_
from polytape._base.errors import DTypeError
from polytape._tensor.dispatch import promoted
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Scalar


@op.elementwise(reference=np.less, kinds="uif", result=bool_)
def less(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 < x2`."""
    return x1 < x2


@op.elementwise(reference=np.less_equal, kinds="uif", result=bool_)
def less_equal(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 <= x2`."""
    return x1 <= x2


@op.elementwise(reference=np.greater, kinds="uif", result=bool_)
def greater(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 > x2`."""
    return x1 > x2


@op.elementwise(reference=np.greater_equal, kinds="uif", result=bool_)
def greater_equal(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 >= x2`."""
    return x1 >= x2


@op.elementwise(reference=np.equal, kinds="buifc", result=bool_)
def equal(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 == x2`."""
    return x1 == x2


@op.elementwise(reference=np.not_equal, kinds="buifc", result=bool_)
def not_equal(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 != x2`."""
    return x1 != x2


def samples_with_infinities(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    """The usual samples, and complex numbers with an infinite part."""
    yield from op.elementwise_samples()(rng, dtype)
    if dtype.kind == "c":
        parts = (1, np.inf, -np.inf, np.nan)
        yield op.Sample(
            "infinite", (np.array([complex(x, y) for x in parts for y in parts], dtype),)
        )


_test = functools.partial(
    op.elementwise, samples=samples_with_infinities, kinds="buifc", result=bool_
)
isnan = _test(reference=np.isnan)(k.isnan)
isinf = _test(reference=np.isinf)(k.isinf)


@_test(reference=np.isfinite)
def isfinite(x: Scalar) -> Scalar:
    """Whether `x` is neither infinite nor NaN."""
    return ~(k.isnan(x) | k.isinf(x))


def _where_rule(condition: Spec, x1: Spec, x2: Spec) -> Spec:
    if condition.dtype != bool_:
        raise DTypeError(f"the condition must be bool, not {condition.dtype}")
    shape = op.broadcast_shapes(condition.shape, x1.shape, x2.shape)
    return Spec(shape, op.check_kinds("buifc", x1, x2))


def _where_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in op.elementwise_samples(2)(rng, dtype):
        condition = op.random_array(rng, sample.operands[0].shape, bool_)
        yield op.Sample(
            sample.name, (condition, *sample.operands), smooth=sample.smooth, exact=True
        )


@op.elementwise(reference=np.where, rule=_where_rule, samples=_where_samples, kinds="buifc")
def _where(condition: Scalar, x1: Scalar, x2: Scalar) -> Scalar:
    return k.where(condition, x1, x2)


@_where.function
def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1` where the condition holds, and `x2` elsewhere."""
    return _where.apply(condition, *promoted(x1, x2))


@_where.gradient
def _(grad: Tensor, condition: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return None, lambda: where(condition, grad, 0), lambda: where(condition, 0, grad)
