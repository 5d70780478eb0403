"""What an opcode's function gets for its operands, and the checks of their shapes.

A tensor that is read has the value from before the command, and its `name` is its operand's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import polytape as pt
from polytape import Tensor

Shape = Sequence[int]


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def shaped(x: Tensor, shape: Shape) -> Tensor:
    """The tensor in this shape, from which its own may differ only in axes of size 1."""
    if _without_ones(x.shape) != _without_ones(shape):
        raise pt.ShapeError(f"{x.name} must have the shape {tuple(shape)}, and has {x.shape}")
    return _renamed(x.reshape(tuple(shape)), x)


def flat(x: Tensor, shape: Shape) -> Tensor:
    """The tensor in this shape, whatever its own."""
    if x.size != math.prod(shape):
        raise pt.ShapeError(f"{x.name} must have {math.prod(shape)} elements, and has {x.shape}")
    return _renamed(x.reshape(tuple(shape)), x)


def ranked(x: Tensor, rank: int, *, fewer: bool = False) -> Tensor:
    """The tensor with so many axes. With `fewer`, the first may be missing.

    Spare axes of size 1 are dropped, unless it would matter which.
    """
    shape = _shortened(x.shape, rank)
    if len(shape) not in (rank, rank - fewer) or shape != _shortened(x.shape[::-1], rank)[::-1]:
        wanted = f"{rank - 1} or {rank}" if fewer else rank
        raise pt.ShapeError(f"{x.name} must have {wanted} axes, and has the shape {x.shape}")
    return shaped(x, (1, *shape)[-rank:])


def _shortened(shape: Shape, rank: int) -> list[int]:
    sizes = list(shape)
    while len(sizes) > rank and 1 in sizes:
        sizes.remove(1)
    return sizes


def _renamed(new: Tensor, old: Tensor) -> Tensor:
    new.name = old.name
    return new


def at_least(least: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if size < least:
            raise pt.ArgumentError(f"{name} must be at least {least}, and is {size}")


def as_indices(x: Tensor, count: int) -> Tensor:
    """Floats as int32 indices below `count`, and as `count` where they are out of range."""
    return pt.where((x > -1) & (x < count), x.astype(pt.int32), count)


def check_countable(count: int) -> None:
    if count > 2**24 + 1:
        raise pt.ShapeError(f"a float32 index cannot tell {count} positions apart")


def pulled_back(linear: Callable[[Tensor], Tensor], at: Tensor, g: Tensor) -> Tensor:
    """The gradient of a linear function, for which any point of the right shape will do."""
    return pt.grad(linear, gradient=shaped(g, linear(at).shape))(at)


class Target:
    """A tensor that the command writes. `old` is its value from before the command."""

    def __init__(self, tensor: Tensor, old: Tensor) -> None:
        self._tensor, self.old, self.shape = tensor, old, old.shape

    def set(self, value: Tensor) -> None:
        shaped(self.old, value.shape)
        self._tensor.assign(value.reshape(self._tensor.shape))

    def add(self, value: Tensor) -> None:
        """Adds to what is there now, so that two operands can be one tensor."""
        shaped(self.old, value.shape)
        self._tensor += value.reshape(self._tensor.shape)

    def viewed(self, view: Tensor) -> Target:
        """This target in the shape of a view of `old`."""
        return Target(self._tensor, view)

    def flat(self, shape: Shape) -> Target:
        return self.viewed(flat(self.old, shape))


class Bounded(NamedTuple):
    """A run-time scalar that is checked on the host before each run."""

    tensor: Tensor
    require: Callable[[float, float], None]

    def within(self, low: float, high: float) -> Tensor:
        """The scalar, which must be from `low` to `high`, both included."""
        self.require(low, high)
        return self.tensor
