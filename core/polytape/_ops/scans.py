"""Running sums and products, and differences."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, bool_, kind
from polytape._base.errors import ShapeError
from polytape._device import Limits
from polytape._ops.arguments import as_axis, as_integer, check_axes
from polytape._ops.casts import widened
from polytape._ops.creation import zeros_like
from polytape._ops.joining import concat, flip
from polytape._ops.logic import where
from polytape._ops.overflow import check_prod, check_reduction, check_sum
from polytape._ops.reductions import accumulable, factors, host_accumulator
from polytape._ops.shapes import broadcast_to, resized
from polytape._ops.slices import narrowed, padded_along
from polytape._tape.graph import Graph
from polytape._templates.scan import scan_candidates
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.checks import Check
from polytape._tensor.context import grad_enabled
from polytape._tensor.dispatch import as_tensor, promoted, together
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Candidate

_CASES: dict[str, tuple[Shape, int]] = {
    "rows": ((3, 76), 1),
    "long": ((1101,), 0),
    "middle": ((2, 37, 5), 1),
    "single": ((4, 1), 1),
    "empty": ((3, 0), 1),
}


def _rule(x: Spec, *, axis: int) -> Spec:
    check_axes((axis,), x.shape)
    return Spec(x.shape, op.check_kinds("uifc", x))


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for name, (shape, axis) in _CASES.items():
        x = op.random_array(rng, shape, dtype)
        yield op.Sample(name, (x,), {"axis": axis}, shape[axis], smooth=True)
    if kind(dtype) == "f":
        rows = np.array([[1, np.inf, 2, -np.inf, 3], [2, np.nan, 1, 1, 1]], dtype)
        yield op.Sample("special", (rows,), {"axis": 1})


@op.template(
    rule=_rule,
    reference=lambda x, *, axis: np.cumsum(x, axis, host_accumulator(x.dtype)),
    samples=_samples,
    kinds="uifc",
    reads=(2,),
)
def _cumulative_sum(body: Graph, limits: Limits) -> list[Candidate]:
    return scan_candidates(body, limits, operator.add, 0)


def _accumulate(
    record: op.Op, check: Check, x: ArrayLike, axis: int | None, dtype: Any, initial: int | None
) -> Tensor:
    x = as_tensor(x)
    axis = as_axis(axis, x.shape, record.name)
    totals = record.apply(accumulable(x, dtype), axis=axis)
    if dtype is None:
        check_reduction(check, record.name, x, totals, (axis,), running=True)
    return totals if initial is None else padded_along(totals, axis, 1, 0, initial)


@_cumulative_sum.function
@casts_to_float32
def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running sum along an axis. Integers are counted, and checked, as by `sum`."""
    return _accumulate(_cumulative_sum, check_sum, x, axis, dtype, 0 if include_initial else None)


def _sums_from_the_end(x: Tensor, axis: int) -> Tensor:
    return flip(cumulative_sum(flip(x, axis=axis), axis=axis), axis=axis)


@_cumulative_sum.gradient
def _(grad: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return _sums_from_the_end(grad, axis)


def _product_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in _samples(rng, dtype):
        yield replace(sample, operands=(factors(sample.operands[0]),))
    zeros = np.array([[2, 0, 3, 4], [0, 5, 0, 2], [1, 2, 3, 0]], dtype)
    yield op.Sample("zeros", (zeros,), {"axis": 1}, smooth=True)


@op.template(
    rule=_rule,
    reference=lambda x, *, axis: np.cumprod(x, axis, host_accumulator(x.dtype)),
    samples=_product_samples,
    kinds="uifc",
    reads=(2,),
)
def _cumulative_prod(body: Graph, limits: Limits) -> list[Candidate]:
    return scan_candidates(body, limits, operator.mul, 1)


@_cumulative_prod.function
@casts_to_float32
def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running product along an axis. Integers are multiplied, and checked, as by `prod`."""
    return _accumulate(_cumulative_prod, check_prod, x, axis, dtype, 1 if include_initial else None)


def _product_gradient_without_division(grad: Tensor, x: Tensor, axis: int) -> Tensor:
    """It has the right derivative at a zero too. `s[i] = grad[i] + x[i + 1] * s[i + 1]` is solved
    by a Hillis-Steele scan, and multiplied by the product before `i`."""
    size, front = x.shape[axis], (slice(None),) * axis

    def ahead(y: Tensor, by: int) -> Tensor:
        return concat([y[(*front, slice(by, None))], zeros_like(y[(*front, slice(by))])], axis=axis)

    sums, gains, span = grad, ahead(x, 1), 1
    while span < size:
        sums, gains = sums + gains * ahead(sums, span), gains * ahead(gains, span)
        span *= 2
    return cumulative_prod(x, axis=axis, include_initial=True)[(*front, slice(size))] * sums


@_cumulative_prod.gradient
def _(grad: Tensor, x: Tensor, *, axis: int) -> Tensor:
    """Only the first zero of a line has a gradient, and the products from it on are 0."""
    if grad_enabled.get():
        return _product_gradient_without_division(widened(grad), widened(x), axis)
    x, zeros = widened(x), cumulative_sum(x == 0, axis=axis)
    first = (x == 0) & (zeros == 1)
    terms = grad * cumulative_prod(where(first, 1, x), axis=axis)
    before = _sums_from_the_end(where(zeros == 0, terms, 0), axis) / x
    return where(zeros == 0, before, where(first, _sums_from_the_end(terms, axis), 0))


def _segment_rule(x: Spec, starts: Spec, /, *, axis: int) -> Spec:
    if starts != Spec(x.shape, bool_):
        raise ShapeError(f"the starts of the segments of {x} must be bools, not {starts}")
    return _rule(x, axis=axis)


def _segment_reference(x: np.ndarray, starts: np.ndarray, *, axis: int) -> np.ndarray:
    sums, starts = (
        np.moveaxis(x.astype(host_accumulator(x.dtype)), axis, 0),
        np.moveaxis(starts, axis, 0),
    )
    for i in range(1, len(sums)):
        sums[i] = np.where(starts[i], sums[i], sums[i] + sums[i - 1])
    return np.moveaxis(sums, 0, axis)


def _segment_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in _samples(rng, dtype):
        starts = rng.random(sample.operands[0].shape) < 0.02 + (sample.name == "special") / 2
        yield replace(sample, operands=(*sample.operands, starts))


@op.template(
    rule=_segment_rule,
    reference=_segment_reference,
    samples=_segment_samples,
    kinds="if",
    reads=(2,),
)
def segment_sums(body: Graph, limits: Limits) -> list[Candidate]:
    """Running sums that begin again wherever `starts` holds."""
    return scan_candidates(body, limits, operator.add, 0)


def diff(
    x: ArrayLike,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Tensor:
    """The differences of neighbours along an axis, `n` times over."""
    given = together(*promoted(*(part for part in (prepend, x, append) if part is not None)))
    shape = given[prepend is not None].shape
    axis = as_axis(axis, shape, "diff")
    parts = [part if part.ndim else broadcast_to(part, resized(shape, axis, 1)) for part in given]
    x = concat(parts, axis=axis)
    # Once the axis is empty, more rounds change nothing.
    for _ in range(min(as_integer(n, "diff: n", 0), x.shape[axis])):
        later, earlier = narrowed(x, axis, slice(1, None)), narrowed(x, axis, slice(-1))
        x = later != earlier if x.dtype == bool_ else later - earlier
    return x
