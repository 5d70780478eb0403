"""Comparisons, tests for NaN and infinity, and `where`."""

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
def _less(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 < x2


@_less.function
def less(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 < x2`, elementwise, as bools."""
    return _less.apply(*promoted(x1, x2))


@op.elementwise(reference=np.less_equal, kinds="uif", result=bool_)
def _less_equal(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 <= x2


@_less_equal.function
def less_equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 <= x2`, elementwise, as bools."""
    return _less_equal.apply(*promoted(x1, x2))


@op.elementwise(reference=np.greater, kinds="uif", result=bool_)
def _greater(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 > x2


@_greater.function
def greater(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 > x2`, elementwise, as bools."""
    return _greater.apply(*promoted(x1, x2))


@op.elementwise(reference=np.greater_equal, kinds="uif", result=bool_)
def _greater_equal(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 >= x2


@_greater_equal.function
def greater_equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 >= x2`, elementwise, as bools."""
    return _greater_equal.apply(*promoted(x1, x2))


@op.elementwise(reference=np.equal, kinds="buifc", result=bool_)
def _equal(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 == x2


@_equal.function
def equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 == x2`, elementwise, as bools."""
    return _equal.apply(*promoted(x1, x2))


@op.elementwise(reference=np.not_equal, kinds="buifc", result=bool_)
def _not_equal(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 != x2


@_not_equal.function
def not_equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 != x2`, elementwise, as bools."""
    return _not_equal.apply(*promoted(x1, x2))


def samples_with_infinities(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    """Yield the default samples, and complex numbers with an infinite part."""
    yield from op.elementwise_samples()(rng, dtype)
    if dtype.kind == "c":
        parts = (1, np.inf, -np.inf, np.nan)
        yield op.Sample(
            "infinite", (np.array([complex(x, y) for x in parts for y in parts], dtype),)
        )


_predicate = functools.partial(
    op.elementwise, samples=samples_with_infinities, kinds="buifc", result=bool_
)
_isnan = _predicate(reference=np.isnan)(k.isnan)
_isinf = _predicate(reference=np.isinf)(k.isinf)


@_predicate(reference=np.isfinite)
def _isfinite(x: Scalar) -> Scalar:
    return ~(k.isnan(x) | k.isinf(x))


@_isnan.function
def isnan(x: ArrayLike, /) -> Tensor:
    """Return whether each element is NaN."""
    return _isnan.apply(*promoted(x))


@_isinf.function
def isinf(x: ArrayLike, /) -> Tensor:
    """Return whether each element is positive or negative infinity."""
    return _isinf.apply(*promoted(x))


@_isfinite.function
def isfinite(x: ArrayLike, /) -> Tensor:
    """Return whether each element is neither infinite nor NaN."""
    return _isfinite.apply(*promoted(x))


def _infer_where(condition: Spec, x1: Spec, x2: Spec) -> Spec:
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


@op.elementwise(reference=np.where, rule=_infer_where, samples=_where_samples, kinds="buifc")
def _where(condition: Scalar, x1: Scalar, x2: Scalar) -> Scalar:
    return k.where(condition, x1, x2)


@_where.function
def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Select elements from `x1` where `condition` is true, and from `x2` elsewhere.

    Args:
        condition: A bool tensor. It broadcasts together with `x1` and `x2`.
        x1: The values where the condition is true.
        x2: The values where the condition is false.

    Example:
        >>> x = pt.asarray([-1, 2, -3])
        >>> pt.where(x > 0, x, 0).tolist()
        [0, 2, 0]
    """
    return _where.apply(condition, *promoted(x1, x2))


@_where.gradient
def _where_vjp(grad: Tensor, condition: Tensor, x1: Tensor, x2: Tensor) -> Any:
    return None, lambda: where(condition, grad, 0), lambda: where(condition, 0, grad)
