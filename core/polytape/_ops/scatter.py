"""Writing and adding slices at a tensor of indices, with no atomics.

The indices are sorted, so that each row of the result can look up what lands on it. The result
is then the same in every run and on every device.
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
from polytape._base.op import Template
from polytape._device import Limits
from polytape._ops.arguments import as_axis, check_axes
from polytape._ops.arithmetic import clip
from polytape._ops.casts import in_float32
from polytape._ops.creation import zeros
from polytape._ops.gather import (
    NOWHERE,
    checked,
    gather,
    row_number,
    rows_along,
    spread_over,
    take_,
)
from polytape._ops.logic import where
from polytape._ops.overflow import without_overflow
from polytape._ops.ranges import coordinate
from polytape._ops.reductions import host_accumulator
from polytape._ops.scans import segment_sums
from polytape._ops.shapes import broadcast_to, resized
from polytape._ops.slices import narrowed
from polytape._ops.sorting import argsort, searchsorted
from polytape._tape.graph import Graph
from polytape._templates.lines import Lines
from polytape._templates.map import each_unit
from polytape._tensor.dispatch import Operand, as_operand, together
from polytape._tensor.tensor import ArrayLike, Tensor

_FEW = 4  # So many indices are compared with each row one by one, and not sorted.
_PATCH_ROWS = 64
WriteMode = Literal["raise", "drop"]


def _rule(kinds: str) -> Any:
    def rule(x: Spec, indices: Spec, values: Spec, *, axis: int) -> Spec:
        check_axes((axis,), x.shape)
        op.check_kinds("ui", indices)
        if len(indices.shape) != 1 or values.shape != resized(x.shape, axis, indices.size):
            raise ShapeError(
                f"{values.shape} are not slices of {x.shape} for {indices.shape} indices"
            )
        return Spec(x.shape, op.check_kinds(kinds, x, values))

    return rule


def _reference(write: Any) -> Any:
    def reference(x: np.ndarray, indices: np.ndarray, values: np.ndarray, *, axis: int) -> Any:
        rows = row_number.reference(0, indices, size=x.shape[axis])
        result = x.astype(host_accumulator(x.dtype))
        landing = np.moveaxis(values, axis, 0)[rows != NOWHERE].astype(result.dtype)
        write(np.moveaxis(result, axis, 0), rows[rows != NOWHERE], landing)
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
        x, values = (op.random_array(rng, s, dtype) for s in (shape, resized(shape, axis, count)))
        yield op.Sample(name, (x, indices, values), {"axis": axis}, count, smooth=True)
    if kind(dtype) == "f":  # An infinity must stay in its own row.
        values = np.array([np.inf, 1, np.nan, 2, 3], dtype)
        yield op.Sample(
            "special", (np.ones(5, dtype), np.array([0, 1, 2, 3, 1], int32), values), {"axis": 0}
        )


def _landings(indices: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The order of the indices; their rows in it; each row's last place there, if it has one."""
    rows = row_number.apply(0, indices, size=size)
    order = argsort(rows)
    rows, every = gather.apply(rows, order, axis=0), coordinate((size,), 0)
    last = searchsorted(rows, every, side="right") - 1
    return order, rows, last, gather.apply(rows, last, axis=0) == every


def _patch_candidates(body: Graph, limits: Limits) -> list[k.Candidate]:
    """A thread for each of the values. It compares its row with those of all later ones."""
    command = body.commands[-1]
    (_, indices, values), axis = command.operands, command.attrs["axis"]
    whole, part = (Lines.of(body.values[value].shape, axis) for value in (command.result, values))

    def visit(fused: k.Fused, flat: k.Index) -> None:
        def row(position: k.Index) -> k.Scalar:
            before = k.constant(0, int32)
            return row_number.lowering.expression(before, fused.at(indices, position), size=size)  # type: ignore[union-attr]

        (line, position), size = part.split(flat), whole.length
        own, element = row(position), fused.at(values, flat)
        stays = k.Variable(own != NOWHERE)
        with k.loop(part.length) as other:
            overwritten = (k.scalar(other) > k.scalar(position)) & (row(other) == own)
            stays.set(stays.get() & ~overwritten)
        with k.when(stays.get()):
            fused.store(command.result, [whole.flat(line, k.index(own, size))], [element])

    return [k.Candidate("patch", (each_unit(body, part.size, limits, visit),))]


def _patch_rule(x: Spec, indices: Spec, values: Spec, *, axis: int) -> Spec:
    spec = _rule("buifc")(x, indices, values, axis=axis)
    if not 0 < indices.size <= _PATCH_ROWS:
        raise ShapeError(f"takes from 1 to {_PATCH_ROWS} indices, not {indices.size}")
    return spec


# `scatter` at the cost of the values alone, where the result can take the place of `x`.
_patch = op.Op(
    "patch",
    _patch_rule,
    _reference(np.ndarray.__setitem__),
    Template(_patch_candidates, reads=(1, _PATCH_ROWS, 1), patch=True),
    lambda rng, dtype: (sample for sample in _samples(rng, dtype) if sample.operands[1].size),
    "buifc",
)


def _in_place(x: Tensor, indices: Tensor, values: Tensor, *, axis: int) -> Tensor | None:
    few = x.size and 0 < indices.size <= _FEW
    return _patch.apply(x, indices, values, axis=axis) if few else None


@op.composite(
    rule=_rule("buifc"),
    reference=_reference(np.ndarray.__setitem__),
    samples=_samples,
    kinds="buifc",
)
def scatter_(x: Tensor, indices: Tensor, values: Tensor, *, axis: int) -> Tensor:
    """`x` with slices replaced. Of several for one row, the last stays."""
    if not (x.size and indices.size):
        return x
    if indices.size <= _FEW:
        rows, every = row_number.apply(0, indices, size=x.shape[axis]), coordinate(x.shape, axis)
        for i in range(indices.size):
            x = where(every == rows[i], narrowed(values, axis, slice(i, i + 1)), x)
        return x
    order, _, last, hit = _landings(indices, x.shape[axis])
    landed = gather.apply(values, gather.apply(order, last, axis=0), axis=axis)
    return where(spread_over(hit, x, axis), landed, x)


scatter_.lowering = replace(scatter_.lowering, in_place=_in_place)  # type: ignore[type-var]


@_patch.gradient
@scatter_.gradient
def _(grad: Tensor, x: Tensor, indices: Tensor, values: Tensor, *, axis: int) -> Any:
    def of_values() -> Tensor:
        places, nothing = coordinate(indices.shape, 0) + 1, zeros(x.shape[axis], dtype=int32)
        stayed = take_.apply(scatter_(nothing, indices, places, axis=0), indices, axis=0) == places
        return where(spread_over(stayed, x, axis), take_.apply(grad, indices, axis=axis), 0)

    return (
        lambda: scatter_(grad, indices, zeros(values.shape, dtype=x.dtype), axis=axis),
        None,
        of_values,
    )


@op.composite(rule=_rule("uifc"), reference=_reference(np.add.at), samples=_samples, kinds="uifc")
@in_float32
def _scatter_add(x: Tensor, indices: Tensor, values: Tensor, *, axis: int) -> Tensor:
    if not (x.size and indices.size):
        return x
    order, rows, last, hit = _landings(indices, x.shape[axis])
    starts = rows != gather.apply(rows, coordinate(rows.shape, 0) - 1, axis=0)
    starts = broadcast_to(spread_over(starts, x, axis), values.shape)
    sums = segment_sums.apply(gather.apply(values, order, axis=axis), starts, axis=axis)
    return where(spread_over(hit, x, axis), x + gather.apply(sums, last, axis=axis), x)


def scattered(record: op.Op, x: Tensor, indices: Operand, values: ArrayLike, axis: int) -> Tensor:
    """A scatter by indices of any shape, with values that broadcast to what `take` would give."""
    values = broadcast_to(together(x, values)[1], resized(x.shape, axis, *indices.shape))
    values = values.reshape(resized(x.shape, axis, indices.size))
    return record.apply(x, indices.reshape(indices.size), values, axis=axis)


def _by_indices(
    record: op.Op, x: ArrayLike, indices: ArrayLike, values: ArrayLike, axis: int, mode: str
) -> Tensor:
    name, indices = record.name, as_operand(indices)
    x = together(x, *(given for given in (indices, values) if isinstance(given, Tensor)))[0]
    axis = as_axis(axis, x.shape, name)
    indices = checked(indices, x.shape[axis], name, mode, "drop")

    def written(x: Tensor, rows: Operand, values: Operand, axis: int) -> Tensor:
        def write(x: Tensor, values: Tensor) -> Tensor:
            return scattered(record, x, rows, values, axis)

        x, values = together(x, values)
        adds = record is _scatter_add
        return without_overflow(name, rows.size + 1, write, x, values) if adds else write(x, values)

    if indices.ndim <= 1:
        return written(x, indices, x._admit(values, resized(x.shape, axis, *indices.shape)), axis)
    if indices.ndim != x.ndim or resized(indices.shape, axis) != resized(x.shape, axis):
        raise ShapeError(
            f"{name}: indices are a vector, or have the shape {x.shape} except in the axis "
            f"{axis}, and got {indices.shape}"
        )
    rows, values = rows_along(x, indices, axis), x._admit(values, indices.shape)
    return written(x.reshape(x.size), rows, values, 0).reshape(x.shape)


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
    """`x` with `values` added at the indices along an axis. Repeated indices add up.

    A vector of indices names whole slices, as in `take`. Indices with as many axes as `x` name
    elements, as in `take_along_axis`. One that is out of range is an error or, with
    `mode="drop"`, adds nothing.
    """
    return _by_indices(_scatter_add, x, indices, values, axis, mode)


def scatter(
    x: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    /,
    *,
    axis: int = 0,
    mode: WriteMode = "raise",
) -> Tensor:
    """As `scatter_add`, but the values replace what is there. Of several, the last stays."""
    return _by_indices(scatter_, x, indices, values, axis, mode)


@_scatter_add.gradient
def _(grad: Tensor, x: Tensor, indices: Tensor, values: Tensor, *, axis: int) -> Any:
    def of_values() -> Tensor:
        inside = row_number.apply(0, indices, size=x.shape[axis]) != NOWHERE
        return where(spread_over(inside, x, axis), take_.apply(grad, indices, axis=axis), 0)

    return grad, None, of_values


@take_.gradient
def _take_gradient(grad: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Any:
    return scattered(_scatter_add, zeros(x.shape, dtype=x.dtype), indices, grad, axis), None


@gather.gradient
def _(grad: Tensor, x: Tensor, indices: Tensor, *, axis: int) -> Any:
    return _take_gradient(grad, x, clip(indices, 0, x.shape[axis] - 1), axis=axis)
