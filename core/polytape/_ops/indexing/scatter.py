"""Writing and adding slices at run-time indices, without atomics.

The indices are sorted, so that each row of the result can search for the values that belong to it.
The result is therefore deterministic, and the same on every device.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, int32, kind
from polytape._base.errors import ShapeError
from polytape._base.op import Decomposition, Template
from polytape._base.symbolic.sizes import is_static
from polytape._device_spec import DeviceSpec
from polytape._ops.arguments import as_axis, check_axes
from polytape._ops.creation import zeros
from polytape._ops.elementwise.arithmetic import clip
from polytape._ops.elementwise.casts import in_float32
from polytape._ops.elementwise.comparison import where
from polytape._ops.indexing.gather import (
    OUT_OF_RANGE,
    align_with_slices,
    as_indices,
    flat_indices_along,
    gather,
    row_number,
    take_,
)
from polytape._ops.indexing.sorting import argsort, searchsorted
from polytape._ops.overflow import with_overflow_check
from polytape._ops.ranges import iota
from polytape._ops.reduce.reductions import reference_accumulator
from polytape._ops.reduce.scans import segment_sums
from polytape._ops.shape.slicing import slice_axis
from polytape._ops.shape.views import broadcast_to, replace_axis
from polytape._tape.graph import Graph
from polytape._templates.elementwise import per_thread_part
from polytape._templates.lines import Lines
from polytape._tensor.dispatch import Operand, as_operand, as_tensors
from polytape._tensor.tensor import ArrayLike, Tensor, assignable

_MAX_UNSORTED = 8  # Up to this many indices are compared with each row directly, without a sort.
_MAX_IN_PLACE_ROWS = 64  # The in-place kernel is quadratic in the number of indices.
WriteMode = Literal["raise", "drop"]


def _infer(kinds: str) -> Any:
    def rule(x: Spec, indices: Spec, values: Spec, *, axis: int) -> Spec:
        check_axes((axis,), x.shape)
        op.check_kinds("ui", indices)
        if len(indices.shape) != 1 or values.shape != replace_axis(x.shape, axis, indices.size):
            raise ShapeError(
                f"needs a vector of indices and one slice of {x.shape} for each, not indices of "
                f"{indices.shape} and values of {values.shape}"
            )
        return Spec(x.shape, op.check_kinds(kinds, x, values))

    return rule


def _reference_with(write: Any) -> Any:
    def reference(x: np.ndarray, indices: np.ndarray, values: np.ndarray, *, axis: int) -> Any:
        rows = row_number.reference(0, indices, size=x.shape[axis])
        result = x.astype(reference_accumulator(x.dtype))
        updates = np.moveaxis(values, axis, 0)[rows != OUT_OF_RANGE].astype(result.dtype)
        write(np.moveaxis(result, axis, 0), rows[rows != OUT_OF_RANGE], updates)
        return result

    return reference


def _samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    cases: dict[str, tuple[Shape, int, int]] = {
        "middle": ((3, 9, 4), 14, 1),
        "crowded": ((5,), 60, 0),
        "few": ((2, 3, 8), 4, 1),
        "none": ((4, 3), 0, 0),
    }
    for name, (shape, count, axis) in cases.items():
        indices = rng.integers(-shape[axis] - 2, shape[axis] + 2, count).astype(int32)
        x, values = (
            op.random_array(rng, s, dtype) for s in (shape, replace_axis(shape, axis, count))
        )
        yield op.Sample(name, (x, indices, values), {"axis": axis}, count, smooth=True)
    if kind(dtype) == "f":  # An infinity must stay in its own row.
        indices, values = (
            np.array([0, 1, 2, 3, 1], int32),
            np.array([np.inf, 1, np.nan, 2, 3], dtype),
        )
        yield op.Sample("special", (np.ones(5, dtype), indices, values), {"axis": 0})
        many = np.tile(indices, 2), np.tile(values, 2)
        yield op.Sample("special-sorted", (np.ones(5, dtype), *many), {"axis": 0})


def _sort_indices(indices: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort the indices, and find each target row among them.

    Returns:
        The permutation that sorts the indices, the sorted indices, the position of each row's last
        occurrence in them, and whether each row occurs at all.
    """
    rows = row_number.apply(0, indices, size=size)
    order = argsort(rows)
    rows, all_rows = gather.apply(rows, order, axis=0), iota((size,), 0)
    last = searchsorted(rows, all_rows, side="right") - 1
    return order, rows, last, gather.apply(rows, last, axis=0) == all_rows


def _patch_candidates(body: Graph, limits: DeviceSpec) -> list[k.Candidate]:
    """Use one thread for each value. It writes unless a later index names the same row."""
    command = body.commands[-1]
    (_, indices, values), axis = command.operands, command.attrs["axis"]
    whole, part = (Lines.of(body.values[value].shape, axis) for value in (command.result, values))

    def visit(fused: k.Fused, flat: k.Index) -> None:
        def row(position: k.Index) -> k.Scalar:
            before = k.constant(0, int32)
            return row_number.lowering.expression(before, fused.at(indices, position), size=size)  # type: ignore[union-attr]

        (line, position), size = part.split(flat), whole.length
        target, element = row(position), fused.at(values, flat)
        wins = k.Variable(target != OUT_OF_RANGE)
        with k.loop(part.length) as other:
            overwritten = (k.scalar(other) > k.scalar(position)) & (row(other) == target)
            wins.set(wins.get() & ~overwritten)
        with k.when(wins.get()):
            fused.store(command.result, [whole.flat(line, k.index(target, size))], [element])

    return [k.Candidate("patch", (per_thread_part(body, part.size, limits, visit),))]


def _infer_patch(x: Spec, indices: Spec, values: Spec, *, axis: int) -> Spec:
    spec = _infer("buifc")(x, indices, values, axis=axis)
    if not 0 < indices.size <= _MAX_IN_PLACE_ROWS:
        raise ShapeError(f"takes from 1 to {_MAX_IN_PLACE_ROWS} indices, not {indices.size}")
    return spec


# An in-place `scatter`, whose cost depends on the size of the values and not on that of `x`.
_patch = op.Op(
    "patch",
    _infer_patch,
    _reference_with(np.ndarray.__setitem__),
    Template(_patch_candidates, reads=(1, _MAX_IN_PLACE_ROWS, 1), in_place=True),
    lambda rng, dtype: (sample for sample in _samples(rng, dtype) if sample.operands[1].size),
    "buifc",
)


def _write_rows_candidates(body: Graph, limits: DeviceSpec) -> list[k.Candidate]:
    command = body.commands[-1]
    x, rows, values = command.operands
    count, length = body.values[values].shape
    size = body.values[x].size // length
    width = 1 if length % 4 else 4

    def visit(fused: k.Fused, item: k.Index) -> None:
        which, start = divmod(item * width, length)
        row = fused.at(rows, which)
        elements = [fused.at(values, item * width + i) for i in range(width)]
        with k.when((row >= 0) & (row < size)):
            first = k.index(row, size) * length + start
            fused.store(command.result, [first + i for i in range(width)], elements)

    part = per_thread_part(body, count * length // width, limits, visit)
    return [k.Candidate("rows", (replace(part, pointwise=True),))]


def _infer_write_rows(x: Spec, rows: Spec, values: Spec) -> Spec:
    is_matrix = len(values.shape) == 2 and values.size and values.shape[:1] == rows.shape
    if rows.dtype != int32 or not (is_matrix and x.size) or x.size % values.shape[1]:
        raise ShapeError(f"cannot write {values} at the rows {rows} of {x}")
    return Spec(x.shape, op.check_kinds("buifc", x, values))


def _write_rows_reference(x: np.ndarray, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    result = x.reshape(-1, values.shape[1]).copy()
    inside = (rows >= 0) & (rows < len(result))
    result[rows[inside]] = values[inside]
    return result.reshape(x.shape)


def _write_rows_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for name, shape, length in (("vec4", (3, 7, 8), 8), ("odd", (9, 7), 3), ("single", (21,), 1)):
        rows = (rng.permutation(25)[:18] - 2).astype(int32)
        x, values = (op.random_array(rng, s, dtype) for s in (shape, (18, length)))
        yield op.Sample(name, (x, rows, values), exact=True)


# Overwrites rows of `x` in place, taking `x` as a matrix that is as wide as the values. Rows that
# are out of range are skipped. The others must be distinct, which the compiler sees to.
_write_rows = op.Op(
    "write_rows",
    _infer_write_rows,
    _write_rows_reference,
    Template(_write_rows_candidates, reads=(1,), in_place=True),
    _write_rows_samples,
    "buifc",
)


def _are_few(indices: Tensor) -> bool:
    return is_static(indices.size) and indices.size <= _MAX_UNSORTED


def _in_place(x: Tensor, indices: Tensor, values: Tensor, *, axis: int) -> Tensor | None:
    few = x.size and indices.size and _are_few(indices)
    return _patch.apply(x, indices, values, axis=axis) if few else None


def _decompose_scatter(x: Tensor, indices: Tensor, values: Tensor, *, axis: int) -> Tensor:
    """Replace slices of `x`. If an index is repeated, its last value wins."""
    if not (x.size and indices.size):
        return x
    if _are_few(indices):
        rows, all_rows = row_number.apply(0, indices, size=x.shape[axis]), iota(x.shape, axis)
        for i in range(indices.size):
            x = where(all_rows == rows[i], slice_axis(values, axis, slice(i, i + 1)), x)
        return x
    order, _, last, hit = _sort_indices(indices, x.shape[axis])
    updates = gather.apply(values, gather.apply(order, last, axis=0), axis=axis)
    return where(align_with_slices(hit, x, axis), updates, x)


scatter_ = op.Op(
    "scatter",
    rule=_infer("buifc"),
    reference=_reference_with(np.ndarray.__setitem__),
    lowering=Decomposition(_decompose_scatter, in_place=_in_place),
    samples=_samples,
    kinds="buifc",
)


@_patch.gradient
@scatter_.gradient
def _patch_and_scatter_vjp(
    grad: Tensor, x: Tensor, indices: Tensor, values: Tensor, *, axis: int
) -> Any:
    def values_gradient() -> Tensor:
        ranks, no_ranks = iota(indices.shape, 0) + 1, zeros(x.shape[axis], dtype=int32)
        wins = take_.apply(scatter_(no_ranks, indices, ranks, axis=0), indices, axis=0) == ranks
        return where(align_with_slices(wins, x, axis), take_.apply(grad, indices, axis=axis), 0)

    return (
        lambda: scatter_(grad, indices, zeros(values.shape, dtype=x.dtype), axis=axis),
        None,
        values_gradient,
    )


@op.composite(
    rule=_infer("uifc"), reference=_reference_with(np.add.at), samples=_samples, kinds="uifc"
)
@in_float32
def _scatter_add(x: Tensor, indices: Tensor, values: Tensor, *, axis: int) -> Tensor:
    if not (x.size and indices.size):
        return x
    order, rows, last, hit = _sort_indices(indices, x.shape[axis])
    starts = rows != gather.apply(rows, iota(rows.shape, 0) - 1, axis=0)
    starts = broadcast_to(align_with_slices(starts, x, axis), values.shape)
    sums = segment_sums.apply(gather.apply(values, order, axis=axis), starts, axis=axis)
    return where(align_with_slices(hit, x, axis), x + gather.apply(sums, last, axis=axis), x)


def apply_scatter(
    record: op.Op, x: Tensor, indices: Operand, values: ArrayLike, axis: int
) -> Tensor:
    """Apply a scatter op to indices of any shape. `values` broadcast to the shape of `take`."""
    values = broadcast_to(as_tensors(x, values)[1], replace_axis(x.shape, axis, *indices.shape))
    values = values.reshape(replace_axis(x.shape, axis, indices.size))
    return record.apply(x, indices.reshape(indices.size), values, axis=axis)


def _scatter_along(
    record: op.Op, x: ArrayLike, indices: ArrayLike, values: ArrayLike, axis: int, mode: str
) -> Tensor:
    name, indices = record.name, as_operand(indices)
    x = as_tensors(x, *(given for given in (indices, values) if isinstance(given, Tensor)))[0]
    axis = as_axis(axis, x.shape, name)
    indices = as_indices(indices, x.shape[axis], name, mode, "drop")

    def scatter_rows(x: Tensor, rows: Operand, values: Operand, axis: int) -> Tensor:
        def write(x: Tensor, values: Tensor) -> Tensor:
            return apply_scatter(record, x, rows, values, axis)

        x, values = as_tensors(x, values)
        if record is _scatter_add:
            return with_overflow_check(name, rows.size + 1, write, x, values)
        return write(x, values)

    if indices.ndim <= 1:
        return scatter_rows(
            x, indices, assignable(x, values, replace_axis(x.shape, axis, *indices.shape)), axis
        )
    if indices.ndim != x.ndim or replace_axis(indices.shape, axis) != replace_axis(x.shape, axis):
        raise ShapeError(
            f"{name}: indices must be a vector, or have the shape {x.shape} except in the axis "
            f"{axis}, but their shape is {indices.shape}"
        )
    rows, values = flat_indices_along(x, indices, axis), assignable(x, values, indices.shape)
    return scatter_rows(x.reshape(x.size), rows, values, 0).reshape(x.shape)


@_scatter_add.function
def scatter_add(
    x: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    /,
    *,
    axis: int = 0,
    mode: WriteMode = "raise",
) -> Tensor:
    """Return a copy of `x` with `values` added at the given indices along an axis.

    Repeated indices accumulate. No atomics are used, so every run gives the same bits.

    Args:
        x: The tensor to add to.
        indices: A vector that selects whole slices, as in `take`, or a tensor with as many axes as
            `x` that selects elements, as in `take_along_axis`.
        values: The values to add. They broadcast to the shape of the selection.
        axis: The axis to index.
        mode: With `"raise"`, an index out of range is an error. With `"drop"`, it is skipped.

    Example:
        >>> pt.scatter_add(pt.zeros(3), [0, 2, 2], 1).tolist()
        [1.0, 0.0, 2.0]
    """
    return _scatter_along(_scatter_add, x, indices, values, axis, mode)


def scatter(
    x: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    /,
    *,
    axis: int = 0,
    mode: WriteMode = "raise",
) -> Tensor:
    """Return a copy of `x` with `values` written at the given indices along an axis.

    The arguments are those of `scatter_add`. If an index is repeated, its last value wins.

    Example:
        >>> pt.scatter([0, 0, 0], [2, 0, 2], [4, 5, 6]).tolist()
        [5, 0, 6]
    """
    return _scatter_along(scatter_, x, indices, values, axis, mode)


@_scatter_add.gradient
def _scatter_add_vjp(grad: Tensor, x: Tensor, indices: Tensor, values: Tensor, *, axis: int) -> Any:
    def values_gradient() -> Tensor:
        inside = row_number.apply(0, indices, size=x.shape[axis]) != OUT_OF_RANGE
        return where(align_with_slices(inside, x, axis), take_.apply(grad, indices, axis=axis), 0)

    return grad, None, values_gradient


@take_.gradient
def _take_vjp(grad: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Any:
    return apply_scatter(_scatter_add, zeros(x.shape, dtype=x.dtype), indices, grad, axis), None


@gather.gradient
def _gather_vjp(grad: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Any:
    return _take_vjp(grad, x, clip(indices, 0, x.shape[axis] - 1), axis=axis)
