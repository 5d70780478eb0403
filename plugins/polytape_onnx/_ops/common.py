"""Helpers that the converters share for axes, broadcasting and precision."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape_onnx._registry import Ints


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise pt.AxisError(f"the axis {axis} is out of range for {rank} axes")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> Ints:
    found = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(found)) != len(found):
        raise pt.AxisError(f"the axes {found} contain a duplicate")
    return found


def along_axis(vector: Any, axis: int, rank: int) -> Any:
    """Reshape a vector so that it broadcasts along one axis."""
    return vector.reshape([vector.size if a == axis else 1 for a in range(rank)])


def index_axis(x: Tensor, axis: int, index: int | slice) -> Tensor:
    return x[(*[slice(None)] * axis, index)]


def check_broadcasts(x: Tensor, shape: Ints, what: str) -> Tensor:
    """Return `x` after checking that it broadcasts to `shape` without enlarging it."""
    if pt.broadcast_shapes(x.shape, shape) != shape:
        raise pt.ShapeError(f"{what}, {x.shape}, does not broadcast to {shape}")
    return x


def is_integer(x: Tensor | np.ndarray) -> bool:
    return x.dtype.kind in "ui"


def upcast(x: Tensor) -> Tensor:
    """Convert fp16 and bf16 to float32, so that an op of several steps rounds only once."""
    return x.astype(pt.float32) if x.dtype.name in ("float16", "bfloat16") else x


def truncated_quotient(a: Tensor, b: Tensor | int) -> Tensor:
    """Divide integers, rounding toward zero as C does."""
    if a.dtype.kind == "u":
        return a // b
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0))).astype(a.dtype)


@functools.cache
def tape_op(name: str) -> Callable[..., Tensor]:
    """Look up a registered op, for attributes that its PyTorch-style function does not expose."""
    found: Any = next(op for op in pt.op.registered() if op.name == name)
    return found.apply


def rescaled(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor | float]:
    """Return `x / unit` and `unit`, such that the squares along `axes` stay in range.

    The unit is a power of two, so the division is exact.
    """
    if not x.size:
        return x, 1.0
    largest = abs(x.detach()).max(axes, keepdims=True)
    limit, unit = (2.0**40, 2.0**90) if x.dtype == pt.float32 else (2.0**400, 2.0**700)
    units = pt.where(
        largest > limit, unit, pt.where(largest < 1 / limit, 1 / unit, pt.ones_like(largest))
    )
    return x / units, units
