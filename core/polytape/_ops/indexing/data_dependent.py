"""Functions whose result has a data-dependent shape.

They wait for the device to learn the size of the result, so `jit` cannot record them.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from polytape._base.dtypes import bool_, int32, kind
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._base.symbolic.bounds import identical
from polytape._base.symbolic.sizes import is_size
from polytape._ops.arguments import as_axis
from polytape._ops.checks import check_range
from polytape._ops.elementwise.arithmetic import clip
from polytape._ops.indexing.gather import take_
from polytape._ops.indexing.sorting import argsort, searchsorted
from polytape._ops.ranges import iota
from polytape._ops.reduce.scans import cumulative_sum, diff
from polytape._ops.shape.manipulation import roll
from polytape._ops.shape.slicing import pad_axis
from polytape._ops.shape.views import broadcast_to, expand_dims, replace_axis
from polytape._tensor.context import recording
from polytape._tensor.dispatch import as_operand, as_tensor, as_tensors
from polytape._tensor.narrowing import checked_cast
from polytape._tensor.tensor import ArrayLike, Tensor


def _read_size(x: Tensor, name: str) -> int:
    recorder = recording.get()
    return x.item() if recorder is None else recorder.read_size(x, name, low=0)


def _repeat_indices(counts: Tensor) -> Tensor:
    """Return each index `i` of a vector `counts[i]` times."""
    ends = cumulative_sum(counts if counts.dtype == bool_ else checked_cast(counts, int32))
    total = _read_size(pad_axis(ends, 0, 1, 0)[-1], "count")
    return searchsorted(ends, iota((total,), 0, counts), side="right")


def flat_nonzero(mask: Tensor) -> Tensor:
    """Return the row-major indices at which a mask is true."""
    return _repeat_indices(mask.reshape(mask.size))


def nonzero(x: ArrayLike, /) -> tuple[Tensor, ...]:
    """Return the int32 indices of the nonzero elements, as one vector for each axis.

    The size of the result depends on the data, so this waits for the device, also under `jit`.

    Example:
        >>> [indices.tolist() for indices in pt.nonzero([[0, 5], [6, 0]])]
        [[0, 1], [1, 0]]
    """
    x = as_tensor(x)
    if not x.ndim:
        raise ShapeError("nonzero needs a tensor with an axis")
    flat = flat_nonzero(x.astype(bool_))
    return tuple(flat // math.prod(x.shape[a + 1 :]) % size for a, size in enumerate(x.shape))


def repeat(x: ArrayLike, repeats: ArrayLike, /, *, axis: int | None = None) -> Tensor:
    """Repeat each element, or each slice along an axis.

    Args:
        x: The tensor whose elements are repeated.
        repeats: One count, or a count for each slice. With counts in a tensor, this waits for the
            device to learn the result's size.
        axis: The axis to repeat along. With None, `x` is flattened first.

    Example:
        >>> pt.repeat([1, 2, 3], [2, 0, 1]).tolist()
        [1, 1, 3]
    """
    counts = np.zeros((), int32) if is_size(repeats) else as_operand(repeats)
    x = as_tensors(x, counts)[0] if isinstance(counts, Tensor) else as_tensor(x)
    x = x.reshape(x.size) if axis is None else x
    axis = as_axis(axis, x.shape, "repeat")
    size = x.shape[axis]
    if kind(counts.dtype) not in "ui":
        raise DTypeError(f"repeat: the counts must be integers, not {counts.dtype}")
    if counts.ndim and not identical(counts.shape, (1,)) and counts.shape not in ((size,), (1,)):
        raise ShapeError(f"repeat: an axis of {size} takes one count or {size}, not {counts.shape}")
    message = "repeat: the counts cannot be negative"
    if identical(counts.size, 1):
        count: Any = repeats if is_size(repeats) else counts.item()
        if count < 0:
            raise ArgumentError(message)
        repeated = broadcast_to(expand_dims(x, axis + 1), replace_axis(x.shape, axis, size, count))
        return repeated.reshape(replace_axis(x.shape, axis, size * count))
    if isinstance(counts, Tensor) and recording.get() is not None:
        check_range(counts, low=0, high=np.iinfo(int32).max, error=ArgumentError, message=message)
        counts = broadcast_to(clip(counts, 0), size)
    elif (counts < 0).any():
        raise ArgumentError(message)
    if isinstance(counts, Tensor):
        return take_.apply(x, _repeat_indices(counts), axis=axis)
    return take_.apply(x, np.repeat(np.arange(size, dtype=int32), counts.astype(int)), axis=axis)


class UniqueAll(NamedTuple):
    """The result of `unique_all`."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """The result of `unique_counts`."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The result of `unique_inverse`."""

    values: Tensor
    inverse_indices: Tensor


class _Runs:
    """Sorts a tensor and finds its runs of equal elements. Each NaN is a separate run."""

    def __init__(self, x: ArrayLike) -> None:
        self._x = as_tensor(x)
        flat = self._x.reshape(self._x.size)
        if kind(flat.dtype) == "c":
            by_imag = argsort(flat.imag)
            self._order = take_.apply(
                by_imag, argsort(take_.apply(flat.real, by_imag, axis=0)), axis=0
            )
        else:
            self._order = argsort(flat)
        ordered = take_.apply(flat.detach(), self._order, axis=0)
        self._starts = (ordered != roll(ordered, 1, axis=0)) | (iota(flat.shape, 0, flat) == 0)
        self._first = flat_nonzero(self._starts)
        self.indices = take_.apply(self._order, self._first, axis=0)
        self.values = take_.apply(flat, self.indices, axis=0)

    def inverse(self) -> Tensor:
        numbers = cumulative_sum(self._starts) - 1
        return take_.apply(numbers, argsort(self._order), axis=0).reshape(self._x.shape)

    def counts(self) -> Tensor:
        return diff(self._first, append=self._x.size)


def unique_all(x: ArrayLike, /) -> UniqueAll:
    """Return the sorted distinct elements of `x`, with their indices and counts.

    Like all the `unique` functions, it flattens `x`, treats each NaN as distinct, and waits for the
    device to learn the result's size.

    Returns:
        A named tuple of the `values`, the `indices` of their first occurrences, the
        `inverse_indices` that rebuild `x` from the values, and the `counts`.
    """
    runs = _Runs(x)
    return UniqueAll(runs.values, runs.indices, runs.inverse(), runs.counts())


def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    """Return the sorted distinct `values` of `x`, and their `counts`.

    Example:
        >>> values, counts = pt.unique_counts([3, 1, 3])
        >>> values.tolist(), counts.tolist()
        ([1, 3], [1, 2])
    """
    runs = _Runs(x)
    return UniqueCounts(runs.values, runs.counts())


def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """Return the sorted distinct `values` of `x`, and the `inverse_indices` that rebuild `x`."""
    runs = _Runs(x)
    return UniqueInverse(runs.values, runs.inverse())


def unique_values(x: ArrayLike, /) -> Tensor:
    """Return the sorted distinct elements of `x`."""
    return _Runs(x).values
