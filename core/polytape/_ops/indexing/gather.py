"""Gathering slices at run-time indices.

The VJPs of these ops are scatters, so `scatter`, which imports this module, defines them.
"""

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
from polytape._base.symbolic.bounds import identical
from polytape._base.symbolic.sizes import is_static
from polytape._device_spec import DeviceSpec
from polytape._ops.arguments import as_axis, check_axes, check_choice, check_shape
from polytape._ops.checks import check_range
from polytape._ops.creation import full
from polytape._ops.elementwise.comparison import where
from polytape._ops.ranges import iota
from polytape._ops.shape.slicing import slice_axis
from polytape._ops.shape.views import replace_axis
from polytape._tape.graph import Graph
from polytape._templates.elementwise import per_element_part
from polytape._templates.fused import gathered
from polytape._tensor.dispatch import Operand, as_operand, as_tensor, as_tensors
from polytape._tensor.tensor import ArrayLike, Tensor

OUT_OF_RANGE = 2**31 - 1  # The normalized value of an index that is out of range.
ReadMode = Literal["raise", "fill"]


def _infer_row(prefix: Spec, index: Spec, *, size: int) -> Spec:
    check_shape((size,))
    op.check_kinds("ui", index)
    if prefix.dtype != int32 or size >= OUT_OF_RANGE:
        raise ShapeError(
            f"needs an int32 prefix and a size below 2**31 - 1, not {prefix.dtype} and {size}"
        )
    return Spec(op.broadcast_shapes(prefix.shape, index.shape), int32)


def _row_reference(prefix: Any, index: np.ndarray, *, size: int) -> np.ndarray:
    inside = (index < size) & (index >= -size) & (prefix != OUT_OF_RANGE)
    return np.where(inside, prefix * size + index.astype(int64) % max(size, 1), OUT_OF_RANGE)


def _row_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    prefix = np.array([[0], [3], [OUT_OF_RANGE]], int32)
    yield op.Sample("special", (prefix, op.special_values(dtype)), {"size": 7})


@op.elementwise(reference=_row_reference, rule=_infer_row, samples=_row_samples, kinds="ui")
def row_number(prefix: k.Scalar, index: k.Scalar, *, size: int) -> k.Scalar:
    """Append one axis to a row-major index: return `prefix * size + index`.

    A negative index counts from the end. An index that is out of range gives `OUT_OF_RANGE`.
    """
    inside, row = (index < size) & (prefix != OUT_OF_RANGE), index.astype(int32)
    if kind(index.dtype) == "i":
        inside, row = inside & (index >= -size), k.where(row < 0, row + size, row)
    return k.where(inside, prefix * size + row, OUT_OF_RANGE)


def as_indices(
    indices: ArrayLike, size: int, name: str, mode: str = "raise", lenient_mode: str = "fill"
) -> Operand:
    """Convert integer indices into an axis of `size`, and check their range.

    `mode` is `"raise"`, or `lenient_mode` to skip the check. Host data is checked immediately, and
    a tensor is checked on the device.
    """
    check_choice(mode, ("raise", lenient_mode), f"{name}: mode")
    operand = as_operand(indices)
    if isinstance(operand, np.ndarray) and not operand.size:
        return operand.astype(int32)
    if kind(operand.dtype) not in "ui":
        raise IndexingError(f"{name}: indices must be integers, not {operand.dtype}")
    if isinstance(operand, Tensor):
        if mode == "raise":
            message = f"{name}: an index is out of range for an axis of {size}"
            check_range(operand, low=-size, high=size - 1, error=IndexingError, message=message)
        return operand
    if not is_static(size):
        lowest, highest = int(operand.min()), int(operand.max())
        if mode != "raise" or (-size <= lowest and highest < size):
            return as_tensor(operand)
    outside = (operand < -size) | (operand >= size)
    if mode == "raise" and outside.any():
        wrong = operand[outside][0]
        raise IndexingError(f"{name}: the index {wrong} is out of range for an axis of {size}")
    return np.where(outside, OUT_OF_RANGE, operand.astype(int32))


def ravel_indices(indices: Sequence[Operand], sizes: Sequence[int]) -> Operand:
    """Combine one index for each axis into a row-major index, like `numpy.ravel_multi_index`."""
    if len(indices) == 1:
        return indices[0]
    if math.prod(sizes) >= OUT_OF_RANGE:
        raise ShapeError(f"the shape {tuple(sizes)} has too many elements for 32-bit indices")
    rows: Any = np.zeros((), int32)
    for index, size in zip(indices, sizes, strict=True):
        if isinstance(rows, Tensor) or isinstance(index, Tensor) or not is_static(size):
            rows = row_number.apply(rows, index, size=size)
        else:
            rows = np.asarray(_row_reference(rows, index, size=size), int32)
    return rows


def _infer_take(x: Spec, indices: Spec, *, axis: int) -> Spec:
    check_axes((axis,), x.shape)
    op.check_kinds("ui", indices)
    return Spec(replace_axis(x.shape, axis, *indices.shape), x.dtype)


def _infer_gather(x: Spec, indices: Spec, *, axis: int) -> Spec:
    spec = _infer_take(x, indices, axis=axis)
    if indices.dtype != int32 or not x.shape[axis]:
        raise DTypeError(f"needs int32 indices and a non-empty axis, not {indices} and {x}")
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
    rule=_infer_gather, reference=_gather_reference, samples=_gather_samples, kinds="i", reads=(1,)
)
def _lookup(body: Graph, limits: DeviceSpec) -> list[k.Candidate]:
    """A `gather` that runs as a separate kernel instead of being fused."""
    command = body.commands[-1]

    def element(fused: k.Fused, flat: k.Index) -> k.Scalar:
        _, taken = gathered(body, command, flat, lambda i, rows: k.index(fused.at(*i), rows))
        return fused.at(*taken)

    def visit(fused: k.Fused, flats: list[k.Index]) -> None:
        fused.store(command.result, flats, [element(fused, flat) for flat in flats])

    part = per_element_part(body, body.values[command.result].size, limits, visit)
    return [k.Candidate("lookup", (part,))]


def align_with_slices(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """Reshape a tensor with one element for each index to broadcast over the gathered slices."""
    return indices.reshape(*indices.shape, *[1] * (x.ndim - 1 - axis))


def _gather_in_chunks(x: Tensor, indices: Tensor, axis: int, rows: int) -> Tensor:
    """Gather from a table that is too large to bind, in chunks of `rows` slices."""
    result = None
    for start in range(0, x.shape[axis], rows):
        chunk = slice_axis(x, axis, slice(start, start + rows))
        reached = indices >= start
        taken = _lookup.apply(chunk, where(reached, indices - start, 0), axis=axis)
        if result is not None:
            taken = where(align_with_slices(reached, x, axis), taken, result)
        result = taken
    assert result is not None
    return result


# The primitive gather. Its int32 indices are clamped to the axis.
gather = op.Op(
    "gather", _infer_gather, _gather_reference, Gather(_gather_in_chunks), _gather_samples, "buifc"
)


def _fill_value(dtype: DType) -> np.ndarray:
    return np.asarray(math.nan if kind(dtype) in "fc" else 0, dtype)


def _take_reference(x: np.ndarray, indices: np.ndarray, *, axis: int) -> np.ndarray:
    fill_row = np.broadcast_to(_fill_value(x.dtype), replace_axis(x.shape, axis, 1))
    rows = _row_reference(0, indices, size=x.shape[axis])
    table = np.concatenate([x, fill_row], axis) if (rows == OUT_OF_RANGE).any() else x
    return np.take(table, np.minimum(rows, x.shape[axis]), axis)


def _take_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    x, attrs = op.random_array(rng, (3, 7, 4), dtype), {"axis": 1}
    inside = rng.integers(-7, 7, (2, 5)).astype(int32)
    yield op.Sample("inside", (x, inside), attrs, smooth=True, exact=True)
    yield op.Sample("special", (x, op.special_values(int32)), attrs, exact=True)
    yield op.Sample("no-rows", (x[:, :0], inside), attrs, exact=True)


@op.composite(rule=_infer_take, reference=_take_reference, samples=_take_samples, kinds="buifc")
def take_(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    if not x.shape[axis]:
        return full(
            replace_axis(x.shape, axis, *indices.shape), _fill_value(x.dtype).item(), dtype=x.dtype
        )
    rows = row_number.apply(0, indices, size=x.shape[axis])
    inside = align_with_slices(rows, x, axis) != OUT_OF_RANGE
    return where(inside, gather.apply(x, rows, axis=axis), _fill_value(x.dtype))


@take_.function
def take(
    x: ArrayLike, indices: ArrayLike, /, *, axis: int | None = None, mode: ReadMode = "raise"
) -> Tensor:
    """Return the slices of `x` at the given indices along an axis.

    Args:
        x: The tensor to read from.
        indices: Integers of any shape, which replaces `axis` in the result. A negative index counts
            from the end.
        axis: The axis to index. It may be omitted for a vector.
        mode: With `"raise"`, an index out of range is an error. With `"fill"`, it gives NaN, or 0
            for integers.

    Raises:
        IndexingError: An index is out of range. For indices in a tensor, the engine's next read
            raises it.

    Example:
        >>> pt.take([7, 8, 9], [-1, 3], mode="fill").tolist()
        [9, 0]
    """
    table = as_operand(x)
    axis = as_axis(axis, table.shape, "take")
    return take_.apply(table, as_indices(indices, table.shape[axis], "take", mode), axis=axis)


def flat_indices_along(x: Tensor, indices: Operand, axis: int) -> Operand:
    """Convert the indices of `take_along_axis` to indices into the flattened `x`."""
    others = (iota(x.shape, a, x) if a != axis else indices for a in range(x.ndim))
    return ravel_indices(list(others), x.shape)


def _broadcasts(a: int, b: int) -> bool:
    return identical(a, 1) or identical(b, 1) or a == b or 1 in (a, b)


def take_along_axis(
    x: ArrayLike, indices: ArrayLike, /, *, axis: int = -1, mode: ReadMode = "raise"
) -> Tensor:
    """Return one element of `x` for each index, which gives its position along `axis`.

    Args:
        x: The tensor to read from.
        indices: Integers with as many axes as `x`. The other axes broadcast against those of `x`.
        axis: The axis to index.
        mode: `"raise"` or `"fill"`, as for `take`.

    Example:
        >>> pt.take_along_axis([[1, 2], [3, 4]], [[1], [0]], axis=1).tolist()
        [[2], [3]]
    """
    x = as_tensors(x, indices)[0] if isinstance(indices, Tensor) else as_tensor(x)
    axis = as_axis(axis, x.shape, "take_along_axis")
    operand = as_indices(indices, x.shape[axis], "take_along_axis", mode)
    pairs = zip(replace_axis(x.shape, axis, 1), operand.shape, strict=False)
    if operand.ndim != x.ndim or not all(_broadcasts(a, b) for a, b in pairs):
        raise ShapeError(f"take_along_axis: indices of {operand.shape} do not fit {x.shape}")
    return take_.apply(x.reshape(x.size), flat_indices_along(x, operand, axis), axis=0)
