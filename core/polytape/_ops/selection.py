"""The functions whose result's shape depends on the data. They read a count from the device."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from polytape._base.dtypes import bool_, int32, kind
from polytape._base.errors import ArgumentError, DTypeError, RecordingError, ShapeError
from polytape._ops.arguments import as_axis
from polytape._ops.gather import take_
from polytape._ops.ranges import coordinate
from polytape._ops.scans import cumulative_sum, diff
from polytape._ops.shapes import broadcast_to, expand_dims, resized
from polytape._ops.slices import padded
from polytape._ops.sorting import argsort, searchsorted
from polytape._tensor.context import recording
from polytape._tensor.dispatch import as_operand, as_tensor, together
from polytape._tensor.narrowing import stored_as
from polytape._tensor.tensor import ArrayLike, Tensor


def _refuse_recording(what: str, remedy: str) -> None:
    if recording.get() is not None:
        raise RecordingError(
            f"{what} gives a shape that depends on the data, and a jit function's shapes are "
            f"fixed when it is recorded: call it outside the function, or {remedy}"
        )


def _expanded(counts: Tensor) -> Tensor:
    """Each position of a vector, as many times as its count says."""
    ends = cumulative_sum(counts if counts.dtype == bool_ else stored_as(counts, int32))
    total = int(ends[-1]) if ends.size else 0
    return searchsorted(ends, coordinate((total,), 0, counts), side="right")


def true_positions(mask: Tensor, what: str) -> Tensor:
    """Where a mask holds, in row-major order."""
    _refuse_recording(what, "keep the shape with polytape.where")
    return _expanded(mask.reshape(mask.size))


def nonzero(x: ArrayLike, /) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are not zero, as int32."""
    x = as_tensor(x)
    if not x.ndim:
        raise ShapeError("nonzero needs a tensor with an axis")
    flat = true_positions(x.astype(bool_), "nonzero")
    return tuple(flat // math.prod(x.shape[a + 1 :]) % size for a, size in enumerate(x.shape))


def repeat(x: ArrayLike, repeats: ArrayLike, /, *, axis: int | None = None) -> Tensor:
    """Each slice along an axis, or each element, so many times. Counts in a tensor are read."""
    counts = as_operand(repeats)
    x = together(x, counts)[0] if isinstance(counts, Tensor) else as_tensor(x)
    x = x.reshape(x.size) if axis is None else x
    axis = as_axis(axis, x.shape, "repeat")
    size = x.shape[axis]
    if kind(counts.dtype) not in "ui":
        raise DTypeError(f"repeat: the counts are integers, not {counts.dtype}")
    if counts.shape not in ((), (1,), (size,)):
        raise ShapeError(f"repeat: an axis of {size} takes one count or {size}, not {counts.shape}")
    if isinstance(counts, Tensor):
        _refuse_recording("repeat by a tensor", "give the counts as integers")
    if (counts < 0).any():
        raise ArgumentError("repeat: the counts cannot be negative")
    if counts.size == 1:
        repeated = broadcast_to(
            expand_dims(x, axis + 1), resized(x.shape, axis, size, counts.item())
        )
        return repeated.reshape(resized(x.shape, axis, size * counts.item()))
    if isinstance(counts, Tensor):
        return take_.apply(x, _expanded(counts), axis=axis)
    return take_.apply(x, np.repeat(np.arange(size, dtype=int32), counts.astype(int)), axis=axis)


class UniqueAll(NamedTuple):
    """What `unique_all` gives."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """What `unique_counts` gives."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """What `unique_inverse` gives."""

    values: Tensor
    inverse_indices: Tensor


class _Runs:
    """The runs of equal elements in a sorted tensor. Each NaN is a run of its own."""

    def __init__(self, x: ArrayLike, name: str) -> None:
        _refuse_recording(name, "use sort")
        self._x = as_tensor(x)
        flat = self._x.reshape(self._x.size)
        if kind(flat.dtype) == "c":
            minor = argsort(flat.imag)
            self._order = take_.apply(minor, argsort(take_.apply(flat.real, minor, axis=0)), axis=0)
        else:
            self._order = argsort(flat)
        ordered = take_.apply(flat.detach(), self._order, axis=0)
        self._starts = padded(ordered[1:] != ordered[:-1], [(min(flat.size, 1), 0)], True)
        self._first = true_positions(self._starts, name)
        self.indices = take_.apply(self._order, self._first, axis=0)
        self.values = take_.apply(flat, self.indices, axis=0)

    def inverse(self) -> Tensor:
        numbers = cumulative_sum(self._starts) - 1
        return take_.apply(numbers, argsort(self._order), axis=0).reshape(self._x.shape)

    def counts(self) -> Tensor:
        return diff(self._first, append=self._x.size)


def unique_all(x: ArrayLike, /) -> UniqueAll:
    """The distinct values in order, where each is first, each element's value, and their counts."""
    runs = _Runs(x, "unique_all")
    return UniqueAll(runs.values, runs.indices, runs.inverse(), runs.counts())


def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    """The distinct values in order, and how often each occurs."""
    runs = _Runs(x, "unique_counts")
    return UniqueCounts(runs.values, runs.counts())


def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """The distinct values in order, and which of them each element is."""
    runs = _Runs(x, "unique_inverse")
    return UniqueInverse(runs.values, runs.inverse())


def unique_values(x: ArrayLike, /) -> Tensor:
    """The distinct values, in order."""
    return _Runs(x, "unique_values").values
