"""`x[key]` and `x[key] = value`, with NumPy's basic and advanced indexing."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import Shape, bool_, int32
from polytape._base.errors import IndexingError, PolytapeError, ShapeError
from polytape._base.symbolic.bounds import identical
from polytape._base.symbolic.ranges import Range
from polytape._base.symbolic.sizes import as_index, is_static
from polytape._ops.checks import check_range
from polytape._ops.elementwise.arithmetic import minimum
from polytape._ops.elementwise.comparison import where
from polytape._ops.indexing.data_dependent import flat_nonzero
from polytape._ops.indexing.gather import as_indices, ravel_indices, take_
from polytape._ops.indexing.scatter import apply_scatter, scatter_
from polytape._ops.reduce.scans import cumulative_sum
from polytape._ops.shape.slicing import overlay, slice_, slice_ranges, update_slice
from polytape._ops.shape.views import along_axis, broadcast_to, moveaxis, replace_axis
from polytape._tensor.context import recording
from polytape._tensor.dispatch import Operand, as_operand, as_tensor, as_tensors
from polytape._tensor.tensor import ArrayLike, Tensor, assignable


class _Subscript:
    """A parsed subscript: a basic slice of every axis, followed by a gather on some axes.

    Attributes:
        ranges: The basic slice of each axis of the tensor.
        shape: The shape after slicing. The axes that one mask covers are merged into one.
        arrays: The index arrays and masks, by the axis of `shape` that they index.
        axis: Where the gathered axis goes in the result.
    """

    def __init__(self, key: Any, tensor_shape: Shape) -> None:
        items = [_parse_item(item) for item in (key if isinstance(key, tuple) else [key])]
        missing = len(tensor_shape) - sum(map(_axes_consumed, items))
        ellipses = sum(item is ... for item in items)
        if missing < 0 or ellipses > 1:
            raise IndexingError(f"too many indices for a tensor of the shape {tensor_shape}")
        advanced = any(isinstance(item, Tensor | np.ndarray) for item in items)
        self.ranges, self.shape = list[Range](), list[int]()
        self.arrays: dict[int, Operand] = {}
        array_positions = []
        for position, item in enumerate(items if ellipses else [*items, ...]):
            sizes = tensor_shape[len(self.ranges) :][
                : missing if item is ... else _axes_consumed(item)
            ]
            if isinstance(item, Tensor | np.ndarray) or (advanced and isinstance(item, int)):
                array_positions.append(position)
                self._add_array(item, sizes)
            elif item is None or item is ...:
                self.ranges += map(Range.whole, sizes)
                self.shape += [1] if item is None else sizes
            else:
                self.ranges.append(_range(item, *sizes))
                if isinstance(item, slice):
                    self.shape.append(self.ranges[-1].length)
        # As in NumPy, the gathered axis replaces adjacent index arrays, and otherwise comes first.
        adjacent = bool(array_positions) and array_positions[-1] - array_positions[0] < len(
            array_positions
        )
        self.axis = min(self.arrays) if adjacent else 0

    def _add_array(self, item: Any, sizes: Shape) -> None:
        if isinstance(item, int):  # It affects the gathered axis's position, but is just a slice.
            self.ranges.append(_range(item, *sizes))
            item, sizes = np.zeros((), int32), (1,)
        else:
            self.ranges += map(Range.whole, sizes)
        if item.dtype != bool_:
            item = as_indices(item, sizes[0], "indexing")
        elif item.shape != sizes:
            raise IndexingError(f"a mask of the shape {item.shape} does not fit the axes {sizes}")
        elif isinstance(item, np.ndarray):
            item = np.flatnonzero(item).astype(int32)
        self.arrays[len(self.shape)] = item
        self.shape.append(math.prod(sizes))

    def select(self, x: Tensor) -> Tensor:
        """Apply the basic slices, and merge the axes that index arrays select from into one."""
        part = slice_ranges(x, self.ranges).reshape(self.shape)
        if not self.arrays:
            return part
        moved, end = moveaxis(part, list(self.arrays), self._merged_axes), self._merged_axes[-1] + 1
        merged = math.prod(moved.shape[self.axis : end])
        return moved.reshape(*moved.shape[: self.axis], merged, *moved.shape[end:])

    def unmerge(self, part: Tensor) -> Tensor:
        """Undo the merging of axes that `select` did, but not the slicing."""
        if self.arrays:
            unmerged = replace_axis(
                part.shape, self.axis, *(self.shape[axis] for axis in self.arrays)
            )
            part = moveaxis(part.reshape(unmerged), self._merged_axes, list(self.arrays))
        return part.reshape([r.length for r in self.ranges])

    @property
    def _merged_axes(self) -> range:
        return range(self.axis, self.axis + len(self.arrays))

    def rows(self) -> Operand:
        """Return the indices into the merged axis of `select`."""
        arrays = [
            flat_nonzero(x) if _is_mask(x) else x  # type: ignore[arg-type]
            for x in self.arrays.values()
        ]
        try:
            op.broadcast_shapes(*(x.shape for x in arrays))
        except ShapeError as error:
            raise IndexingError(f"the index arrays do not fit together: {error}") from None
        return ravel_indices(arrays, [self.shape[axis] for axis in self.arrays])


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and item.dtype == bool_


def _parse_item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice | Tensor):
        return item
    try:
        if isinstance(item, list | tuple | range | np.ndarray | bool | np.bool_):
            return as_operand(item)
        return as_index(item)
    except (TypeError, PolytapeError):
        raise IndexingError(
            "an index must be an integer, a slice, an array of integers or bools, None or ..., "
            f"not {type(item).__name__}"
        ) from None


def _axes_consumed(item: Any) -> int:
    return item.ndim if _is_mask(item) else int(item is not None and item is not ...)


def _range(item: int | slice, size: int) -> Range:
    if not isinstance(item, slice):
        index = item + size if item < 0 else item
        if not 0 <= index < size:
            raise IndexingError(f"the index {item} is out of range for an axis of {size}")
        return Range(index, 1)
    try:
        return Range.of(item, size)
    except (TypeError, ValueError):
        raise IndexingError(
            f"a slice needs integer bounds and a nonzero step, not {item}"
        ) from None


@slice_.function
def _getitem(x: Tensor, given: Any) -> Tensor:
    key = _Subscript(given, x.shape)
    return take_.apply(key.select(x), key.rows(), axis=key.axis) if key.arrays else key.select(x)


@overlay.function
def _setitem(x: Tensor, index: Any, value: ArrayLike) -> Tensor:
    key = _Subscript(index, x.shape)

    def value_for(shape: Shape) -> Tensor:
        return as_tensors(x, assignable(x, value, shape))[1]

    arrays = list(key.arrays.values())
    if not arrays:
        part = broadcast_to(value_for(tuple(key.shape)), key.shape)
    elif len(arrays) == 1 and isinstance(arrays[0], Tensor) and _is_mask(arrays[0]):
        given = () if np.isscalar(value) else as_operand(value).shape
        part = _set_masked(key.select(x), arrays[0], key.axis, value_for, given)
    else:
        part, rows = key.select(x), key.rows()
        values = value_for(replace_axis(part.shape, key.axis, *rows.shape))
        part = apply_scatter(scatter_, part, rows, values, key.axis)
    return x.assign(update_slice(x, key.unmerge(part), key.ranges, x.shape))


def _set_masked(x: Tensor, mask: Tensor, axis: int, value_for: Any, given: Shape) -> Tensor:
    """Assign through a mask without a data-dependent shape, so that it can be recorded.

    While recording, the device checks that the number of values matches the mask.
    """
    mask, after = mask.reshape(mask.size), x.ndim - 1 - axis
    count = given[-after - 1] if len(given) > after else 1
    is_single = identical(count, 1)
    if not is_single and recording.get() is not None:
        message = f"cannot assign {count} values by a mask that selects a different number"
        selected = mask.sum()
        if not is_static(count):  # One value is broadcast.
            selected = where(as_tensor(count) == 1, 1, selected)
        check_range(selected, low=count, high=count, error=ShapeError, message=message)
    elif not is_single and int(mask.sum()) != count:
        raise ShapeError(f"cannot assign {count} values by a mask that selects {int(mask.sum())}")
    values = value_for(replace_axis(x.shape, axis, count))
    if not is_single:
        ranks = cumulative_sum(mask) - 1
        ranks = ranks if is_static(count) else minimum(ranks, count - 1)
        values = take_.apply(values, ranks, axis=values.ndim - 1 - after)
    return where(along_axis(mask, axis, x.ndim), values, x)
