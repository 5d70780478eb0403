"""Taking slices by a tensor of indices. The gradients are with `scatter`, which stands on this."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, int32, int64, kind
from polytape._base.errors import DTypeError, IndexingError, ShapeError
from polytape._base.op import Gather
from polytape._device import Limits
from polytape._ops.arguments import as_axis, check_axes, check_choice, check_shape
from polytape._ops.checks import check_range
from polytape._ops.creation import full
from polytape._ops.logic import where
from polytape._ops.ranges import coordinate
from polytape._ops.shapes import resized
from polytape._ops.slices import narrowed
from polytape._tape.graph import Graph
from polytape._templates.fused import gathered
from polytape._templates.map import each_element
from polytape._tensor.dispatch import Operand, as_operand, as_tensor, together
from polytape._tensor.tensor import ArrayLike, Tensor

NOWHERE = 2**31 - 1  # The row of an index that is out of range.
ReadMode = Literal["raise", "fill"]


def _row_rule(before: Spec, index: Spec, *, size: int) -> Spec:
    check_shape((size,))
    op.check_kinds("ui", index)
    if before.dtype != int32 or size >= NOWHERE:
        raise ShapeError(f"counts rows in int32, and got {before.dtype} and a size of {size}")
    return Spec(op.broadcast_shapes(before.shape, index.shape), int32)


def _row_reference(before: Any, index: np.ndarray, *, size: int) -> np.ndarray:
    inside = (index < size) & (index >= -size) & (before != NOWHERE)
    return np.where(inside, before * size + index.astype(int64) % max(size, 1), NOWHERE)


def _row_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    before = np.array([[0], [3], [NOWHERE]], int32)
    yield op.Sample("special", (before, op.special_values(dtype)), {"size": 7})


@op.elementwise(reference=_row_reference, rule=_row_rule, samples=_row_samples, kinds="ui")
def row_number(before: k.Scalar, index: k.Scalar, *, size: int) -> k.Scalar:
    """`before * size + index`, where a negative index counts from the end."""
    inside, row = (index < size) & (before != NOWHERE), index.astype(int32)
    if kind(index.dtype) == "i":
        inside, row = inside & (index >= -size), k.where(row < 0, row + size, row)
    return k.where(inside, before * size + row, NOWHERE)


def checked(
    indices: ArrayLike, size: int, name: str, mode: str = "raise", other: str = "fill"
) -> Operand:
    """Integer indices, which must be in range unless the `mode` is the `other` one.

    Host data is checked at once, and a tensor by the device.
    """
    check_choice(mode, ("raise", other), f"{name}: mode")
    found = as_operand(indices)
    if isinstance(found, np.ndarray) and not found.size:
        return found.astype(int32)
    if kind(found.dtype) not in "ui":
        raise IndexingError(f"{name}: indices are integers, not {found.dtype}")
    if isinstance(found, Tensor):
        if mode == "raise":
            message = f"{name}: an index is out of range for an axis of {size}"
            check_range(found, low=-size, high=size - 1, error=IndexingError, message=message)
        return found
    outside = (found < -size) | (found >= size)
    if mode == "raise" and outside.any():
        wrong = found[outside][0]
        raise IndexingError(f"{name}: the index {wrong} is out of range for an axis of {size}")
    return np.where(outside, NOWHERE, found.astype(int32))


def flat_rows(indices: Sequence[Operand], sizes: Sequence[int]) -> Operand:
    """One index into the axes of these sizes, taken as one axis."""
    if len(indices) == 1:
        return indices[0]
    if math.prod(sizes) >= NOWHERE:
        raise ShapeError(f"indices have 32 bits, and cannot count the elements of {tuple(sizes)}")
    rows: Any = np.zeros((), int32)
    for index, size in zip(indices, sizes, strict=True):
        if isinstance(rows, Tensor) or isinstance(index, Tensor):
            rows = row_number.apply(rows, index, size=size)
        else:
            rows = np.asarray(_row_reference(rows, index, size=size), int32)
    return rows


def _take_rule(x: Spec, indices: Spec, *, axis: int) -> Spec:
    check_axes((axis,), x.shape)
    op.check_kinds("ui", indices)
    return Spec(resized(x.shape, axis, *indices.shape), x.dtype)


def _gather_rule(x: Spec, indices: Spec, *, axis: int) -> Spec:
    spec = _take_rule(x, indices, axis=axis)
    if indices.dtype != int32 or not x.shape[axis]:
        raise DTypeError(f"takes int32 indices into an axis with elements, not {indices} and {x}")
    return spec


def _gather_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    cases: dict[str, tuple[Shape, Shape, int]] = {
        "rows": ((9, 8), (3, 5), 0),
        "middle": ((3, 7, 5), (11,), 1),
        "last": ((4, 6), (), 1),
        "none": ((4, 3), (0,), 0),
    }
    for name, (shape, count, axis) in cases.items():
        indices = np.asarray(rng.integers(-2, shape[axis] + 2, count), int32)
        operands = op.random_array(rng, shape, dtype), indices
        yield op.Sample(name, operands, {"axis": axis}, smooth=True, exact=True)


def _gather_reference(x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    return np.take(x, indices, axis, mode="clip")


@op.template(
    rule=_gather_rule, reference=_gather_reference, samples=_gather_samples, kinds="i", reads=(1,)
)
def _lookup(body: Graph, limits: Limits) -> list[k.Candidate]:
    """`gather` in a kernel of its own."""
    command = body.commands[-1]

    def element(fused: k.Fused, flat: k.Index) -> k.Scalar:
        _, taken = gathered(body, command, flat, lambda i, rows: k.index(fused.at(*i), rows))
        return fused.at(*taken)

    def visit(fused: k.Fused, flats: list[k.Index]) -> None:
        fused.store(command.result, flats, [element(fused, flat) for flat in flats])

    part = each_element(body, body.values[command.result].size, limits, visit)
    return [k.Candidate("lookup", (part,))]


def spread_over(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """Something with an element for each index, shaped to broadcast over the slices taken."""
    return indices.reshape(*indices.shape, *[1] * (x.ndim - 1 - axis))


def _in_pieces(x: Tensor, indices: Tensor, axis: int, rows: int) -> Tensor:
    found = None
    for start in range(0, x.shape[axis], rows):
        piece = narrowed(x, axis, slice(start, start + rows))
        own = indices >= start
        taken = _lookup.apply(piece, where(own, indices - start, 0), axis=axis)
        found = taken if found is None else where(spread_over(own, x, axis), taken, found)
    assert found is not None
    return found


# The slices at int32 indices, which are clamped into the axis.
gather = op.Op(
    "gather", _gather_rule, _gather_reference, Gather(_in_pieces), _gather_samples, "buifc"
)


def _missing(dtype: DType) -> np.ndarray:
    return np.asarray(math.nan if kind(dtype) in "fc" else 0, dtype)


def _take_reference(x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    beyond = np.broadcast_to(_missing(x.dtype), resized(x.shape, axis, 1))
    rows = _row_reference(0, indices, size=x.shape[axis])
    table = np.concatenate([x, beyond], axis) if (rows == NOWHERE).any() else x
    return np.take(table, np.minimum(rows, x.shape[axis]), axis)


def _take_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    x, attrs = op.random_array(rng, (3, 7, 4), dtype), {"axis": 1}
    inside = rng.integers(-7, 7, (2, 5)).astype(int32)
    yield op.Sample("inside", (x, inside), attrs, smooth=True, exact=True)
    yield op.Sample("special", (x, op.special_values(int32)), attrs, exact=True)
    yield op.Sample("no-rows", (x[:, :0], inside), attrs, exact=True)


@op.composite(rule=_take_rule, reference=_take_reference, samples=_take_samples, kinds="buifc")
def take_(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    if not x.shape[axis]:
        return full(resized(x.shape, axis, *indices.shape), _missing(x.dtype).item(), dtype=x.dtype)
    rows = row_number.apply(0, indices, size=x.shape[axis])
    inside = spread_over(rows, x, axis) != NOWHERE
    return where(inside, gather.apply(x, rows, axis=axis), _missing(x.dtype))


@take_.function
def take(
    x: ArrayLike, indices: ArrayLike, /, *, axis: int | None = None, mode: ReadMode = "raise"
) -> Tensor:
    """The slices of `x` at these indices along an axis. A negative index counts from the end.

    An index out of range is an error or, with `mode="fill"`, gives NaN, or 0 for integers.
    """
    table = as_operand(x)
    axis = as_axis(axis, table.shape, "take")
    return take_.apply(table, checked(indices, table.shape[axis], "take", mode), axis=axis)


def rows_along(x: Tensor, indices: Operand, axis: int) -> Operand:
    """Where in the flattened `x` the elements are that indices name along one axis."""
    others = (coordinate(x.shape, a, x) if a != axis else indices for a in range(x.ndim))
    return flat_rows(list(others), x.shape)


def take_along_axis(
    x: ArrayLike, indices: ArrayLike, /, *, axis: int = -1, mode: ReadMode = "raise"
) -> Tensor:
    """An element of `x` for each index, which says where along one axis. The others broadcast.

    `mode` is as for `take`.
    """
    x = together(x, indices)[0] if isinstance(indices, Tensor) else as_tensor(x)
    axis = as_axis(axis, x.shape, "take_along_axis")
    found = checked(indices, x.shape[axis], "take_along_axis", mode)
    pairs = zip(resized(x.shape, axis, 1), found.shape, strict=False)
    if found.ndim != x.ndim or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ShapeError(f"take_along_axis: indices of {found.shape} do not fit {x.shape}")
    return take_.apply(x.reshape(x.size), rows_along(x, found, axis), axis=0)
