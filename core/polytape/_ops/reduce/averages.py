"""Averages that are finite even where their sums overflow."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, float16
from polytape._base.errors import ShapeError
from polytape._base.symbolic.sizes import is_size, is_symbolic, real
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.elementwise.comparison import isfinite, where
from polytape._ops.shape.manipulation import stack
from polytape._tensor.tensor import Tensor

_MAX_TERMS = 2**40
_MAX_DYNAMIC_TERMS = 2**32  # No kernel adds more.


def headroom(dtype: DType, count: int) -> float:
    """Return a power of two that keeps sums of `count` values, and differences, from overflowing.

    It also keeps the inverse of their root mean square from being subnormal.
    """
    if dtype == float16:
        return 1.0
    return 0.25 / (
        real("ceil_power", count, 2) if is_size(count) else 2 ** (count - 1).bit_length()
    )


def lowest(scale: float) -> float:
    """Return a plain float that is at most this `headroom`, whatever the sizes are."""
    return 0.25 / _MAX_DYNAMIC_TERMS if is_symbolic(scale) else scale


def shrunk(x: Tensor, count: int) -> tuple[Tensor, float]:
    """Return `x` in its widened dtype and multiplied by its `headroom`, and that factor."""
    scale = headroom(x.dtype, count)
    return upcast_half(x) if lowest(scale) == 1 else upcast_half(x) * scale, scale


def plain_mean(x: Tensor, axes: Shape, *, keepdims: bool = False) -> Tensor:
    """Return a mean from a single sum, for values that are already in range."""
    return x.sum(axes, keepdims=keepdims) / math.prod(x.shape[axis] for axis in axes)


def averaged(average: Callable[[Tensor], Tensor], x: Tensor, count: int) -> Tensor:
    """Apply a linear function whose sums have up to `count` terms, in the widened dtype.

    Where a sum overflows, the result comes from shrunk values. The others keep their small terms.
    """
    small, scale = shrunk(x.detach(), _MAX_DYNAMIC_TERMS if is_size(count) else count)
    plain = average(upcast_half(x))
    return plain if scale == 1 else _finite_or.apply(plain, average(small) / scale)


def averaged_over_replicas(average: Callable[[Tensor], Tensor], x: Tensor, axes: Shape) -> Tensor:
    """Like `averaged`, for a linear function that combines the sums of `x` over all replicas."""
    small, scale = shrunk(x.detach(), _MAX_TERMS)
    plain, fallback = average(stack([upcast_half(x).sum(axes), small.sum(axes)]))
    return _finite_or.apply(plain, fallback / scale)


def _infer(x: Spec, fallback: Spec, /) -> Spec:
    if x != fallback:
        raise ShapeError(f"the fallback for {x} must have the same type, not {fallback}")
    return Spec(x.shape, op.check_kinds("fc", x))


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    x, fallback = (op.random_array(rng, (4,), dtype) for _ in range(2))
    yield op.Sample("finite", (x, fallback), {}, smooth=True)
    yield op.Sample("special", (np.array([np.inf, 1, np.nan, -np.inf], dtype), fallback), {})


@op.composite(
    rule=_infer,
    reference=lambda x, fallback: np.where(np.isfinite(x), x, fallback),
    samples=_samples,
    kinds="fc",
)
def _finite_or(x: Tensor, fallback: Tensor) -> Tensor:
    return where(isfinite(x), x, fallback)


@_finite_or.gradient
def _finite_or_vjp(grad: Tensor, x: Tensor, fallback: Tensor) -> Any:
    """Both operands are the same linear function, so the first one's gradient always holds."""
    return grad, None
