"""Prefix scans (cumulative sums and products, segmented sums), and differences."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, bool_, kind
from polytape._base.errors import ShapeError
from polytape._base.symbolic.bounds import ceiling, largest
from polytape._device_spec import DeviceSpec
from polytape._ops.arguments import as_axis, as_integer, check_axes
from polytape._ops.creation import zeros_like
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.elementwise.comparison import where
from polytape._ops.overflow import check_prod, check_reduction, check_sum
from polytape._ops.reduce.reductions import reference_accumulator, stable_factors, to_accumulator
from polytape._ops.shape.manipulation import concat, flip
from polytape._ops.shape.slicing import pad_axis, slice_axis
from polytape._ops.shape.views import broadcast_to, replace_axis
from polytape._tape.graph import Graph
from polytape._templates.scan.select import scan_candidates
from polytape._tensor.autocast import casts_to_float32
from polytape._tensor.checks import Check
from polytape._tensor.context import grad_enabled
from polytape._tensor.dispatch import as_tensor, as_tensors, promoted
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Candidate

_CASES: dict[str, tuple[Shape, int]] = {
    "rows": ((3, 76), 1),
    "long": ((1101,), 0),
    "tiles": ((4200,), 0),
    "middle": ((2, 37, 5), 1),
    "columns": ((131, 19), 0),
    "single": ((4, 1), 1),
    "empty": ((3, 0), 1),
}


def _infer(x: Spec, *, axis: int) -> Spec:
    check_axes((axis,), x.shape)
    return Spec(x.shape, op.check_kinds("uifc", x))


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for name, (shape, axis) in _CASES.items():
        x = op.random_array(rng, shape, dtype)
        yield op.Sample(name, (x,), {"axis": axis}, shape[axis], smooth=x.size < 2000)
    if kind(dtype) == "f":
        rows = np.array([[1, np.inf, 2, -np.inf, 3], [2, np.nan, 1, 1, 1]], dtype)
        yield op.Sample("special", (rows,), {"axis": 1})


@op.template(
    rule=_infer,
    reference=lambda x, *, axis: np.cumsum(x, axis, reference_accumulator(x.dtype)),
    samples=_samples,
    kinds="uifc",
    reads=(2,),
)
def _cumulative_sum(body: Graph, limits: DeviceSpec) -> list[Candidate]:
    return scan_candidates(body, limits, operator.add, 0)


def _accumulate(
    record: op.Op, check: Check, x: ArrayLike, axis: int | None, dtype: Any, initial: int | None
) -> Tensor:
    x = as_tensor(x)
    axis = as_axis(axis, x.shape, record.name)
    totals = record.apply(to_accumulator(x, dtype), axis=axis)
    if dtype is None:
        check_reduction(check, record.name, x, totals, (axis,), running=True)
    return totals if initial is None else pad_axis(totals, axis, 1, 0, initial)


@_cumulative_sum.function
@casts_to_float32
def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Return the cumulative sum along an axis.

    Args:
        x: The tensor to scan.
        axis: The axis to scan along. It may be omitted for a vector.
        dtype: As for `sum`: without it, integer overflow is an error.
        include_initial: Start the result with a 0, which makes the axis one longer.

    Example:
        >>> pt.cumulative_sum([1, 2, 3], include_initial=True).tolist()
        [0, 1, 3, 6]
    """
    return _accumulate(_cumulative_sum, check_sum, x, axis, dtype, 0 if include_initial else None)


def _suffix_sums(x: Tensor, axis: int) -> Tensor:
    return flip(cumulative_sum(flip(x, axis=axis), axis=axis), axis=axis)


@_cumulative_sum.gradient
def _cumulative_sum_vjp(grad: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return _suffix_sums(grad, axis)


def _product_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in _samples(rng, dtype):
        yield replace(sample, operands=(stable_factors(sample.operands[0]),))
    zeros = np.array([[2, 0, 3, 4], [0, 5, 0, 2], [1, 2, 3, 0]], dtype)
    yield op.Sample("zeros", (zeros,), {"axis": 1}, smooth=True)


@op.template(
    rule=_infer,
    reference=lambda x, *, axis: np.cumprod(x, axis, reference_accumulator(x.dtype)),
    samples=_product_samples,
    kinds="uifc",
    reads=(2,),
)
def _cumulative_prod(body: Graph, limits: DeviceSpec) -> list[Candidate]:
    return scan_candidates(body, limits, operator.mul, 1)


@_cumulative_prod.function
@casts_to_float32
def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Return the cumulative product along an axis. The arguments are as for `cumulative_sum`."""
    return _accumulate(_cumulative_prod, check_prod, x, axis, dtype, 1 if include_initial else None)


def _product_gradient_without_division(grad: Tensor, x: Tensor, axis: int) -> Tensor:
    """Compute the VJP of `cumulative_prod` in a form that is differentiable at zero.

    A Hillis-Steele scan solves `s[i] = grad[i] + x[i + 1] * s[i + 1]`, and `s[i]` is then
    multiplied by the product of the elements before `i`.
    """
    size, front = x.shape[axis], (slice(None),) * axis

    def shifted(y: Tensor, by: int) -> Tensor:
        return concat([y[(*front, slice(by, None))], zeros_like(y[(*front, slice(by))])], axis=axis)

    sums, products, span = grad, shifted(x, 1), 1
    while span < ceiling(size):
        sums, products = sums + products * shifted(sums, span), products * shifted(products, span)
        span *= 2
    return cumulative_prod(x, axis=axis, include_initial=True)[(*front, slice(size))] * sums


@_cumulative_prod.gradient
def _cumulative_prod_vjp(grad: Tensor, x: Tensor, *, axis: int) -> Tensor:
    """Treat zeros separately: the first one in a row has a gradient, and later elements none."""
    if grad_enabled.get():
        return _product_gradient_without_division(upcast_half(grad), upcast_half(x), axis)
    x, zeros = upcast_half(x), cumulative_sum(x == 0, axis=axis)
    first = (x == 0) & (zeros == 1)
    terms = grad * cumulative_prod(where(first, 1, x), axis=axis)
    before = _suffix_sums(where(zeros == 0, terms, 0), axis) / x
    return where(zeros == 0, before, where(first, _suffix_sums(terms, axis), 0))


def _infer_segment(x: Spec, starts: Spec, /, *, axis: int) -> Spec:
    if starts != Spec(x.shape, bool_):
        raise ShapeError(f"the starts of the segments of {x} must be bools, not {starts}")
    return _infer(x, axis=axis)


def _segment_reference(x: np.ndarray, starts: np.ndarray, *, axis: int) -> np.ndarray:
    sums = np.moveaxis(x.astype(reference_accumulator(x.dtype)), axis, 0)
    starts = np.moveaxis(starts, axis, 0)
    for i in range(1, len(sums)):
        sums[i] = np.where(starts[i], sums[i], sums[i] + sums[i - 1])
    return np.moveaxis(sums, 0, axis)


def _segment_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for sample in _samples(rng, dtype):
        density = 0.52 if sample.name == "special" else 0.02
        starts = rng.random(sample.operands[0].shape) < density
        yield replace(sample, operands=(*sample.operands, starts))


@op.template(
    rule=_infer_segment,
    reference=_segment_reference,
    samples=_segment_samples,
    kinds="if",
    reads=(2,),
)
def segment_sums(body: Graph, limits: DeviceSpec) -> list[Candidate]:
    """A segmented scan: cumulative sums that restart wherever the second operand is true."""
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
    """Return the differences between consecutive elements along an axis.

    Args:
        x: The tensor. For bools, the result says whether consecutive elements differ.
        axis: The axis to take differences along.
        n: How many times to repeat the operation.
        prepend: Values to put before `x` along the axis first.
        append: Values to put after `x` along the axis first.

    Example:
        >>> pt.diff([1, 4, 9], prepend=0).tolist()
        [1, 3, 5]
    """
    operands = as_tensors(*promoted(*(part for part in (prepend, x, append) if part is not None)))
    shape = operands[0 if prepend is None else 1].shape
    axis = as_axis(axis, shape, "diff")
    parts = [
        part if part.ndim else broadcast_to(part, replace_axis(shape, axis, 1)) for part in operands
    ]
    x = concat(parts, axis=axis)
    # Once the axis is empty, more rounds change nothing.
    for _ in range(int(min(as_integer(n, "diff: n", 0), largest(x.shape[axis])))):
        later, earlier = slice_axis(x, axis, slice(1, None)), slice_axis(x, axis, slice(-1))
        x = later != earlier if x.dtype == bool_ else later - earlier
    return x
