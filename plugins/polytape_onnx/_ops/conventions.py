"""What ONNX's ops have in common: axes, broadcasting, and the precision that they work in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape_onnx._table import Ints


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise pt.AxisError(f"the axis {axis} is out of range for {rank} axes")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> Ints:
    found = tuple(axis_of(axis, rank) for axis in axes)
    if len(set(found)) != len(found):
        raise pt.AxisError(f"the axes {found} name one twice")
    return found


def along(vector: Any, axis: int, rank: int) -> Any:
    """A vector, shaped to broadcast along one axis."""
    return vector.reshape([vector.size if a == axis else 1 for a in range(rank)])


def part(x: Tensor, axis: int, index: int | slice) -> Tensor:
    return x[(*[slice(None)] * axis, index)]


def onto(x: Tensor, shape: Ints, what: str) -> Tensor:
    """`x`, which must broadcast to the shape without making it larger."""
    if pt.broadcast_shapes(x.shape, shape) != shape:
        raise pt.ShapeError(f"{what}, {x.shape}, does not broadcast to {shape}")
    return x


def is_integer(x: Tensor | np.ndarray) -> bool:
    return x.dtype.kind in "ui"


def widened(x: Tensor) -> Tensor:
    """A half as float32, so that an op of several steps rounds once."""
    return x.astype(pt.float32) if x.dtype.name in ("float16", "bfloat16") else x


def truncated_quotient(a: Tensor, b: Tensor | int) -> Tensor:
    """Integer division as in C."""
    if a.dtype.kind == "u":
        return a // b
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0))).astype(a.dtype)


@functools.cache
def tape_op(name: str) -> Callable[..., Tensor]:
    """An op by its name on a tape, where it takes more than PyTorch's function for it does."""
    found: Any = next(op for op in pt.op.registered() if op.name == name)
    return found.apply
