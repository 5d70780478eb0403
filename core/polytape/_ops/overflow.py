"""Overflow checks for integer sums and products, which need no wider integer dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from polytape import op
from polytape._base.dtypes import DType, Spec, float32, kind
from polytape._base.errors import DTypeError, ShapeError
from polytape._base.registry import registry
from polytape._base.symbolic.bounds import ceiling
from polytape._ops.arguments import Integers, check_axes, check_type
from polytape._ops.checks import check
from polytape._tensor.checks import Bounds, Check, bounds_of
from polytape._tensor.tensor import Tensor


def _bits(dtype: DType) -> int:
    return 8 * dtype.itemsize


def _range(dtype: DType) -> tuple[int, int]:
    bounds = bounds_of(dtype)
    assert bounds is not None
    return bounds


def _fits(low: int, high: int, dtype: DType) -> bool:
    least, greatest = _range(dtype)
    return least <= low and high <= greatest


def _roomier(dtype: DType) -> str:
    """Name the dtypes with a larger range, for an error's advice."""
    return "a wider" if _bits(dtype) < 64 else "a float"


def _reduce(name: str, x: Tensor, axes: Integers, running: bool) -> Tensor:
    """Apply the op `sum` or `prod`, or its cumulative form, without an overflow check."""
    record: Any = registry[f"cumulative_{name}" if running else name]
    return record.apply(x, axis=axes[0]) if running else record.apply(x, axes=axes)


def _validate_reduction(x: Spec, total: Spec, *, axes: Integers, running: bool) -> None:
    op.check_kinds("bui", x)
    op.check_kinds("ui", total)
    check_axes(axes, x.shape)
    check_type(running, bool)
    kept = tuple(size for axis, size in enumerate(x.shape) if running or axis not in axes)
    if total.shape != kept or (running and len(axes) != 1) or _bits(total.dtype) < 32:
        raise ShapeError(f"{total} is not a reduction of {x} along {axes}")


def _sum_fits(
    specs: Sequence[Spec], bounds: Sequence[Bounds], *, axes: Integers, running: bool
) -> bool:
    (x, total), (low, high) = specs, bounds[0] or (0, 0)
    terms = math.prod(x.shape[axis] for axis in axes)
    return _fits(low * terms, high * terms, total.dtype)


@check(validate=_validate_reduction, is_proved=_sum_fits)
def check_sum(x: Tensor, total: Tensor, *, axes: Integers, running: bool) -> Tensor:
    """Fail where `total`, the sum of `x` in wrapping arithmetic, is not the true sum.

    The true `sum(x) >> s` exceeds `sum(x >> s)` by the number of carries, which is less than the
    number of terms. An overflow changes that difference by a multiple of `2**(bits - s)`, and `s`
    is chosen so that this exceeds the number of terms. The shifted sum is then checked in the same
    way, until it is too small to overflow.
    """
    terms = ceiling(math.prod(x.shape[axis] for axis in axes))
    step = max(_bits(total.dtype) - 1 - terms.bit_length(), 1)
    (low, high), x, failed = _range(x.dtype), x.astype(total.dtype), total != total
    for _ in range(0, _bits(total.dtype), step):
        if _fits(low * terms, high * terms, total.dtype):
            break
        x, low, high = x >> step, low >> step, high >> step
        shifted = _reduce("sum", x, axes, running)
        carries = (total >> step) - shifted
        failed = failed | (carries < 0) | (carries > min(terms, _range(total.dtype)[1]))
        total = shifted
    return failed


def _is_far(result: Tensor, estimate: Tensor) -> Tensor:
    """Detect overflow: a wrapped result differs from the true one by at least its dtype's range."""
    return abs(estimate - result.astype(float32)) > 2.0 ** (_bits(result.dtype) - 1)


def _product_fits(
    specs: Sequence[Spec], bounds: Sequence[Bounds], *, axes: Integers, running: bool
) -> bool:
    (x, total), largest = specs, max(map(abs, bounds[0] or (0, 0)))
    factors = min(ceiling(math.prod(x.shape[axis] for axis in axes)), 65)
    return factors == 1 or largest**factors <= _range(total.dtype)[1]


@check(validate=_validate_reduction, is_proved=_product_fits)
def check_prod(x: Tensor, total: Tensor, *, axes: Integers, running: bool) -> Tensor:
    """Fail where `total`, the product of `x` in wrapping arithmetic, is not the true product.

    A product has no cancellation, so float32 estimates it well. If the estimate overflows and then
    meets a zero, it becomes NaN and the check passes, which is right because the true product is 0.
    """
    return _is_far(total, _reduce("prod", x.astype(float32), axes, running))


def check_reduction(
    record: Check, name: str, x: Tensor, total: Tensor, axes: Integers, *, running: bool = False
) -> None:
    """Queue `check_sum` or `check_prod` for the op `name`, if `total` has an integer dtype."""
    if kind(total.dtype) in "ui":
        message = (
            f"{name}: the result does not fit in {total.dtype}: pass {_roomier(total.dtype)} "
            f"dtype=, or dtype={total.dtype} to let it wrap"
        )
        record(x, total, axes=axes, running=running, error=DTypeError, message=message)


def _validate_estimate(result: Spec, estimate: Spec, magnitude: Spec, *, terms: int) -> None:
    op.check_kinds("ui", result)
    check_type(terms, int)
    if estimate != magnitude or estimate != Spec(result.shape, float32):
        raise ShapeError(f"{estimate} and {magnitude} are not float32 estimates of {result}")


def _cannot_wrap(specs: Sequence[Spec], bounds: Sequence[Bounds], *, terms: int) -> bool:
    return bounds[0] != bounds_of(specs[0].dtype)


@check(validate=_validate_estimate, is_proved=_cannot_wrap)
def check_estimate(result: Tensor, estimate: Tensor, magnitude: Tensor, *, terms: int) -> Tensor:
    """Fail where `result`, a sum of `terms` terms, is too far from its float32 `estimate`.

    `magnitude` is the sum of the terms' absolute values. The check also fails where that is so
    large that the estimate's rounding error could hide an overflow.
    """
    rounding = magnitude * ((terms + 2) * 2.0**-24)
    return _is_far(result, estimate) | (rounding > 2.0 ** (_bits(result.dtype) - 2))


def with_overflow_check(
    name: str, terms: int, function: Callable[..., Tensor], *operands: Tensor
) -> Tensor:
    """Return `function(*operands)`, and queue an overflow check if the result is an integer.

    Each element of the result must be a sum of at most `terms` products of the operands. The check
    evaluates `function` twice more, in float32.
    """
    result = function(*operands)
    if kind(result.dtype) in "ui":
        floats = [x.astype(float32) for x in operands]
        message = (
            f"{name}: the result, or its terms, are too large for {result.dtype}: convert the "
            f"operands to {_roomier(result.dtype)} dtype with astype"
        )
        estimates = function(*floats), function(*map(abs, floats))
        check_estimate(result, *estimates, terms=terms, error=DTypeError, message=message)
    return result
