"""Ops that create tensors from shapes and indices."""

from __future__ import annotations

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape.op import Spec, max_size, min_size
from polytape_onnx._ops.common import along_axis, normalize_axis
from polytape_onnx._registry import Ints, Operand, Scalar, converts
from polytape_onnx._values import Value, of_sizes


@converts("Shape")
def shape(x: Spec, *, start: int = 0, end: int | None = None) -> Value:
    return of_sizes(x.shape[start:end], (len(x.shape[start:end]),), np.int64)


@converts("Size")
def size(x: Spec) -> Value:
    return of_sizes([x.size], (), np.int64)


@converts("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: np.ndarray | None = None) -> Tensor:
    return pt.zeros(shape) if value is None else pt.broadcast_to(value.reshape(()), shape)


@converts("Range")
def range_(
    start: Scalar, limit: Scalar, delta: Scalar, *, stash_type: np.dtype | None = None
) -> Tensor:
    ends, dtype = (start.number, limit.number, delta.number), start.dtype
    if dtype.itemsize > 2 or dtype.kind in "ui":
        return pt.arange(*ends, dtype=dtype)
    return pt.arange(*ends, dtype=stash_type or pt.float32).astype(dtype)


@converts("EyeLike")
def eye_like(x: Spec, *, dtype: np.dtype | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    return pt.eye(rows, columns, k=min_size(max_size(k, -rows), columns), dtype=dtype or x.dtype)


@converts("Trilu")
def trilu(x: Tensor, k: int | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = x.shape[-2:]
    return (pt.triu if upper else pt.tril)(
        x, k=min_size(max_size(0 if k is None else k, -rows), columns)
    )


@converts("OneHot")
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    axis = normalize_axis(axis, indices.ndim + 1)
    if indices.dtype not in (pt.int32, pt.int64, pt.uint32, pt.uint64):
        indices = indices.astype(pt.int32)
    hot = pt.expand_dims(pt.where(indices < 0, indices + depth, indices), axis=axis)
    off, on = pt.unstack(values)
    return pt.where(hot == along_axis(pt.arange(depth, dtype=hot.dtype), axis, hot.ndim), on, off)


@converts("NonZero")
def non_zero(x: Operand) -> Tensor | np.ndarray:
    if isinstance(x, np.ndarray):
        return np.argwhere(x).T.astype(np.int64)
    indices = pt.stack(pt.nonzero(x if x.ndim else x[None]))
    return indices[: x.ndim].astype(pt.int64)
