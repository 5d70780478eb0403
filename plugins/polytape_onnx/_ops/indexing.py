"""Gather and scatter ops, whose indices may be run-time data."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape_onnx._limits import MAX_AXES, check_index_table, check_limit
from polytape_onnx._ops.common import along_axis, index_axis, is_integer, normalize_axis
from polytape_onnx._registry import Ints, Operand, converts

_Reduction = Literal["none", "add", "max", "min"]


@converts("Gather")
def gather(x: Tensor, indices: Operand, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    if isinstance(indices, np.ndarray) and not indices.ndim:
        return index_axis(x, axis, indices.item())
    return pt.take(x, indices, axis=axis)


def _element_index(x: Tensor, indices: Operand, axis: int) -> tuple[Any, ...]:
    """Build an advanced index that has `indices` on `axis` and a range on every other axis."""
    axis, sizes = normalize_axis(axis, x.ndim), enumerate(indices.shape)
    if indices.ndim != x.ndim or any(a != axis and n > x.shape[a] for a, n in sizes):
        raise pt.ShapeError(f"indices of {indices.shape} do not fit {x.shape}")
    return tuple(
        indices if a == axis else along_axis(pt.arange(size), a, x.ndim)
        for a, size in enumerate(indices.shape)
    )


def _nd_index(indices: Operand) -> tuple[Any, ...]:
    """Build an advanced index from the coordinates in the last axis of `indices`."""
    check_limit(indices.shape[-1], MAX_AXES, "axes in an index")
    return tuple(indices[..., i] for i in range(indices.shape[-1]))


@converts("GatherElements")
def gather_elements(x: Tensor, indices: Operand, *, axis: int = 0) -> Tensor:
    return x[_element_index(x, indices, axis)]


@converts("GatherND")
def gather_nd(x: Tensor, indices: Operand, *, batch_dims: int = 0) -> Tensor:
    batch = x.shape[:batch_dims]
    if indices.shape[:batch_dims] != batch or not 0 <= batch_dims < indices.ndim:
        raise pt.ShapeError(f"{indices.shape} and {x.shape} do not share {batch_dims} batch axes")
    leading = (along_axis(pt.arange(size), a, indices.ndim - 1) for a, size in enumerate(batch))
    return x[(*leading, *_nd_index(indices))]


@converts("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Operand, updates: Tensor, *, axis: int = 0, reduction: _Reduction = "none"
) -> Tensor:
    return _scatter(x, _element_index(x, indices, axis), updates, indices.shape, reduction)


@converts("ScatterND")
def scatter_nd(
    x: Tensor, indices: Operand, updates: Tensor, *, reduction: _Reduction = "none"
) -> Tensor:
    shape = (*indices.shape[:-1], *x.shape[indices.shape[-1] :])
    if not indices.shape[-1]:  # Each update covers all of `x`.
        check_index_table(math.prod(indices.shape[:-1]))
        whole = np.zeros(indices.shape[:-1], np.int32)
        return _scatter(x[None], (whole,), updates, shape, reduction)[0]
    return _scatter(x, _nd_index(indices), updates, shape, reduction)


def _scatter(
    x: Tensor, index: tuple[Any, ...], updates: Tensor, shape: Ints, reduction: _Reduction
) -> Tensor:
    if updates.shape != shape:
        raise pt.ShapeError(f"the updates must have the shape {shape}, not {updates.shape}")
    if reduction == "none":
        return _with_updates(x, index, updates)
    flat, updates = x.reshape(x.size), updates.reshape(updates.size)
    positions = pt.arange(x.size).reshape(x.shape)[index].reshape(updates.size)
    if reduction == "add":
        return pt.scatter_add(flat, positions, updates).reshape(x.shape)
    # The last write to a position wins, so sort the winning update last. NaN sorts last too.
    keys = updates
    if reduction == "min":
        keys = ~updates if is_integer(x) else -updates
    order = pt.argsort(keys)
    combine = pt.maximum if reduction == "max" else pt.minimum
    return combine(flat, _with_updates(flat, positions[order], updates[order])).reshape(x.shape)


def _with_updates(x: Tensor, index: Any, values: Tensor) -> Tensor:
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
    axis = normalize_axis(axis, cache.ndim)
    size, count = cache.shape[axis], update.shape[axis]
    if (
        not axis
        or count > size
        or update.shape != (*cache.shape[:axis], count, *cache.shape[axis + 1 :])
    ):
        raise pt.ShapeError(
            f"{update.shape} is not a valid update along the axis {axis} of {cache.shape}"
        )
    positions = along_axis(pt.arange(size), axis, cache.ndim)
    if starts is not None and mode == "linear":
        # This lookup returns a valid start unchanged, and raises for one that leaves no room.
        starts = pt.take(pt.arange(size - count + 1), pt.where(starts < 0, size + 1, starts))
    positions = positions if starts is None else positions - along_axis(starts, 0, cache.ndim)
    positions = positions % size if mode == "circular" else positions
    written = pt.take_along_axis(update, positions, axis=axis, mode="fill")
    return pt.where((positions >= 0) & (positions < count), written, cache)


@converts("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    times = along_axis(pt.arange(x.shape[time_axis]), time_axis, x.ndim)
    ends = along_axis(lengths, batch_axis, x.ndim)
    return pt.take_along_axis(x, pt.where(times < ends, ends - 1 - times, times), axis=time_axis)
