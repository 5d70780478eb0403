"""Gathering and scattering by indices, which may be run-time data."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape_onnx._limits import MOST_AXES, at_most, check_table
from polytape_onnx._ops.conventions import along, axis_of, is_integer, part
from polytape_onnx._table import Ints, Operand, converts

_Reduction = Literal["none", "add", "max", "min"]


@converts("Gather")
def gather(x: Tensor, indices: Operand, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    if isinstance(indices, np.ndarray) and not indices.ndim:
        return part(x, axis, indices.item())
    return pt.take(x, indices, axis=axis)


def _elements(x: Tensor, indices: Operand, axis: int) -> tuple[Any, ...]:
    """An index for each axis: these on one, and their own positions on the others."""
    axis, sizes = axis_of(axis, x.ndim), enumerate(indices.shape)
    if indices.ndim != x.ndim or any(a != axis and n > x.shape[a] for a, n in sizes):
        raise pt.ShapeError(f"indices of {indices.shape} do not fit {x.shape}")
    return tuple(
        indices if a == axis else along(pt.arange(size), a, x.ndim)
        for a, size in enumerate(indices.shape)
    )


def _tuples(indices: Operand) -> tuple[Any, ...]:
    """An index for each leading axis, from the last axis of these."""
    at_most(indices.shape[-1], MOST_AXES, "axes in an index")
    return tuple(indices[..., i] for i in range(indices.shape[-1]))


@converts("GatherElements")
def gather_elements(x: Tensor, indices: Operand, *, axis: int = 0) -> Tensor:
    return x[_elements(x, indices, axis)]


@converts("GatherND")
def gather_nd(x: Tensor, indices: Operand, *, batch_dims: int = 0) -> Tensor:
    batch = x.shape[:batch_dims]
    if indices.shape[:batch_dims] != batch or not 0 <= batch_dims < indices.ndim:
        raise pt.ShapeError(f"{indices.shape} and {x.shape} do not share {batch_dims} batch axes")
    leading = (along(pt.arange(size), a, indices.ndim - 1) for a, size in enumerate(batch))
    return x[(*leading, *_tuples(indices))]


@converts("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Operand, updates: Tensor, *, axis: int = 0, reduction: _Reduction = "none"
) -> Tensor:
    return _scatter(x, _elements(x, indices, axis), updates, indices.shape, reduction)


@converts("ScatterND")
def scatter_nd(
    x: Tensor, indices: Operand, updates: Tensor, *, reduction: _Reduction = "none"
) -> Tensor:
    shape = (*indices.shape[:-1], *x.shape[indices.shape[-1] :])
    if not indices.shape[-1]:  # Each update is to all of `x`.
        check_table(math.prod(indices.shape[:-1]))
        whole = np.zeros(indices.shape[:-1], np.int32)
        return _scatter(x[None], (whole,), updates, shape, reduction)[0]
    return _scatter(x, _tuples(indices), updates, shape, reduction)


def _scatter(
    x: Tensor, index: tuple[Any, ...], updates: Tensor, shape: Ints, reduction: _Reduction
) -> Tensor:
    if updates.shape != shape:
        raise pt.ShapeError(f"the updates must have the shape {shape}, not {updates.shape}")
    if reduction == "none":
        return _assigned(x, index, updates)
    flat, updates = x.reshape(x.size), updates.reshape(updates.size)
    places = pt.arange(x.size).reshape(x.shape)[index].reshape(updates.size)
    if reduction == "add":
        return pt.scatter_add(flat, places, updates).reshape(x.shape)
    # Of several updates to one place the last stays, and NaN is sorted last.
    order = pt.argsort(updates if reduction == "max" else ~updates if is_integer(x) else -updates)
    combine = pt.maximum if reduction == "max" else pt.minimum
    return combine(flat, _assigned(flat, places[order], updates[order])).reshape(x.shape)


def _assigned(x: Tensor, index: Any, values: Tensor) -> Tensor:
    result = pt.asarray(x, copy=True)
    result[index] = values
    return result


@converts("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis = axis_of(axis, cache.ndim)
    size, count = cache.shape[axis], update.shape[axis]
    if (
        not axis
        or count > size
        or update.shape != (*cache.shape[:axis], count, *cache.shape[axis + 1 :])
    ):
        raise pt.ShapeError(f"{update.shape} is no update to the axis {axis} of {cache.shape}")
    places = along(pt.arange(size), axis, cache.ndim)
    if starts is not None and mode == "linear":
        # This lookup changes no start that leaves room for the update, and raises for the others.
        starts = pt.take(pt.arange(size - count + 1), pt.where(starts < 0, size + 1, starts))
    places = places if starts is None else places - along(starts, 0, cache.ndim)
    places = places % size if mode == "circular" else places
    written = pt.take_along_axis(update, places, axis=axis, mode="fill")
    return pt.where((places >= 0) & (places < count), written, cache)


@converts("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    times = along(pt.arange(x.shape[time_axis]), time_axis, x.ndim)
    ends = along(lengths, batch_axis, x.ndim)
    return pt.take_along_axis(x, pt.where(times < ends, ends - 1 - times, times), axis=time_axis)
