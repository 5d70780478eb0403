"""What goes between a tensor's brackets, as NumPy reads it."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import Shape, bool_, int32
from polytape._base.errors import IndexingError, PolytapeError, ShapeError
from polytape._ops.checks import check_range
from polytape._ops.gather import checked, flat_rows, take_
from polytape._ops.logic import where
from polytape._ops.scans import cumulative_sum
from polytape._ops.scatter import scatter_, scattered
from polytape._ops.selection import true_positions
from polytape._ops.shapes import along, broadcast_to, moveaxis, resized
from polytape._ops.slices import overlaid, overlay, slice_, sliced
from polytape._tensor.context import recording
from polytape._tensor.dispatch import Operand, as_operand, together
from polytape._tensor.tensor import ArrayLike, Tensor


class _Key:
    """An index as a slice of each axis, then arrays that pick from some axes of that part.

    `shape` is the part's shape. A mask is one array, and the axes that it covers are one there.
    """

    def __init__(self, key: Any, whole: Shape) -> None:
        items = [_item(item) for item in (key if isinstance(key, tuple) else [key])]
        missing = len(whole) - sum(map(_axes_taken, items))
        ellipses = sum(item is ... for item in items)
        if missing < 0 or ellipses > 1:
            raise IndexingError(f"too many indices for a tensor of the shape {whole}")
        advanced = any(isinstance(item, Tensor | np.ndarray) for item in items)
        self.ranges, self.shape = list[range](), list[int]()
        self.arrays: dict[int, Operand] = {}
        places = []
        for place, item in enumerate(items if ellipses else [*items, ...]):
            sizes = whole[len(self.ranges) :][: missing if item is ... else _axes_taken(item)]
            if isinstance(item, Tensor | np.ndarray) or (advanced and isinstance(item, int)):
                places.append(place)
                self._add_array(item, sizes)
            elif item is None or item is ...:
                self.ranges += map(range, sizes)
                self.shape += [1] if item is None else sizes
            else:
                self.ranges.append(_range(item, *sizes))
                self.shape += [len(self.ranges[-1])] * isinstance(item, slice)
        # The picked axis stands where the arrays do if they are together, and else first.
        adjacent = bool(places) and places[-1] - places[0] < len(places)
        self.axis = min(self.arrays) if adjacent else 0

    def _add_array(self, item: Any, sizes: Shape) -> None:
        if isinstance(item, int):  # It takes part in the placing, but a slice does the work.
            self.ranges.append(_range(item, *sizes))
            item, sizes = np.zeros((), int32), (1,)
        else:
            self.ranges += map(range, sizes)
        if item.dtype != bool_:
            item = checked(item, sizes[0], "indexing")
        elif item.shape != sizes:
            raise IndexingError(f"a mask of the shape {item.shape} does not fit the axes {sizes}")
        elif isinstance(item, np.ndarray):
            item = np.flatnonzero(item).astype(int32)
        self.arrays[len(self.shape)] = item
        self.shape.append(math.prod(sizes))

    def part(self, x: Tensor) -> Tensor:
        """The sliced tensor, with the axes that arrays pick from made one."""
        part = sliced(x, self.ranges).reshape(self.shape)
        if not self.arrays:
            return part
        moved, end = moveaxis(part, list(self.arrays), self._places), self._places[-1] + 1
        picked = math.prod(moved.shape[self.axis : end])
        return moved.reshape(*moved.shape[: self.axis], picked, *moved.shape[end:])

    def restored(self, part: Tensor) -> Tensor:
        """The inverse of `part`, up to the slicing."""
        if self.arrays:
            apart = resized(part.shape, self.axis, *(self.shape[axis] for axis in self.arrays))
            part = moveaxis(part.reshape(apart), self._places, list(self.arrays))
        return part.reshape([len(r) for r in self.ranges])

    @property
    def _places(self) -> range:
        return range(self.axis, self.axis + len(self.arrays))

    def rows(self) -> Operand:
        arrays = [
            true_positions(x, "indexing by a mask") if _is_mask(x) else x  # type: ignore[arg-type]
            for x in self.arrays.values()
        ]
        try:
            op.broadcast_shapes(*(x.shape for x in arrays))
        except ShapeError as error:
            raise IndexingError(f"the index arrays do not fit together: {error}") from None
        return flat_rows(arrays, [self.shape[axis] for axis in self.arrays])


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray) and item.dtype == bool_


def _item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice | Tensor):
        return item
    try:
        if isinstance(item, list | tuple | range | np.ndarray | bool | np.bool_):
            return as_operand(item)
        return operator.index(item)
    except (TypeError, PolytapeError):
        raise IndexingError(
            "an index is an integer, a slice, an array of integers or bools, None or ..., "
            f"and got {type(item).__name__}"
        ) from None


def _axes_taken(item: Any) -> int:
    return item.ndim if _is_mask(item) else int(item is not None and item is not ...)


def _range(item: int | slice, size: int) -> range:
    try:
        return range(size)[item] if isinstance(item, slice) else range(range(size)[item], size)[:1]
    except IndexError:
        raise IndexingError(f"the index {item} is out of range for an axis of {size}") from None
    except (TypeError, ValueError):
        raise IndexingError(
            f"a slice has integers and a step that is not 0, and got {item}"
        ) from None


@slice_.function
def _get(x: Tensor, given: Any) -> Tensor:
    key = _Key(given, x.shape)
    return take_.apply(key.part(x), key.rows(), axis=key.axis) if key.arrays else key.part(x)


@overlay.function
def _set(x: Tensor, index: Any, value: ArrayLike) -> Tensor:
    key = _Key(index, x.shape)

    def fitted(shape: Shape) -> Tensor:
        return together(x, x._admit(value, shape))[1]

    arrays = list(key.arrays.values())
    if not arrays:
        part = broadcast_to(fitted(tuple(key.shape)), key.shape)
    elif len(arrays) == 1 and isinstance(arrays[0], Tensor) and _is_mask(arrays[0]):
        given = () if np.isscalar(value) else as_operand(value).shape
        part = _set_masked(key.part(x), arrays[0], key.axis, fitted, given)
    else:
        part, rows = key.part(x), key.rows()
        values = fitted(resized(part.shape, key.axis, *rows.shape))
        part = scattered(scatter_, part, rows, values, key.axis)
    return x.assign(overlaid(x, key.restored(part), key.ranges, x.shape))


def _set_masked(x: Tensor, mask: Tensor, axis: int, fitted: Any, given: Shape) -> Tensor:
    """No shape depends on the mask, so this can be recorded. The device then checks the count."""
    mask, after = mask.reshape(mask.size), x.ndim - 1 - axis
    count = given[-after - 1] if len(given) > after else 1
    if count != 1 and recording.get() is not None:
        message = f"cannot assign {count} values by a mask that holds in more or fewer places"
        check_range(mask.sum(), low=count, high=count, error=ShapeError, message=message)
    elif count != 1 and (found := int(mask.sum())) != count:
        raise ShapeError(f"cannot assign {count} values by a mask that holds in {found} places")
    values = fitted(resized(x.shape, axis, count))
    if count != 1:
        values = take_.apply(values, cumulative_sum(mask) - 1, axis=values.ndim - 1 - after)
    return where(along(mask, axis, x.ndim), values, x)
