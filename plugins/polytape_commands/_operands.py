"""The operand types that an opcode's function receives, and checks of their shapes.

An input tensor holds its value from before the command. Its `name` is the name of the operand,
which error messages use.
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


def with_shape(x: Tensor, shape: Shape) -> Tensor:
    """Reshape `x` to `shape`, from which its own shape may differ only by axes of size 1."""
    if _without_ones(x.shape) != _without_ones(shape):
        raise pt.ShapeError(f"{x.name} must have the shape {tuple(shape)}, but has {x.shape}")
    return _keep_name(x.reshape(tuple(shape)), x)


def flat(x: Tensor, shape: Shape) -> Tensor:
    """Reshape `x` to `shape`, which only needs to have the same number of elements."""
    if x.size != math.prod(shape):
        raise pt.ShapeError(f"{x.name} must have {math.prod(shape)} elements, but has {x.shape}")
    return _keep_name(x.reshape(tuple(shape)), x)


def with_rank(x: Tensor, rank: int, *, fewer: bool = False) -> Tensor:
    """Reshape `x` to `rank` axes. With `fewer`, a missing first axis is added.

    Extra axes of size 1 are dropped, unless it is ambiguous which ones to drop.
    """
    shape = _squeeze_to(x.shape, rank)
    if len(shape) not in (rank, rank - fewer) or shape != _squeeze_to(x.shape[::-1], rank)[::-1]:
        wanted = f"{rank - 1} or {rank}" if fewer else rank
        raise pt.ShapeError(f"{x.name} must have {wanted} axes, but has the shape {x.shape}")
    return with_shape(x, (1, *shape)[-rank:])


def _squeeze_to(shape: Shape, rank: int) -> list[int]:
    sizes = list(shape)
    while len(sizes) > rank and 1 in sizes:
        sizes.remove(1)
    return sizes


def _keep_name(new: Tensor, old: Tensor) -> Tensor:
    new.name = old.name
    return new


def check_at_least(minimum: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if size < minimum:
            raise pt.ArgumentError(f"{name} must be at least {minimum}, not {size}")


def as_indices(x: Tensor, count: int) -> Tensor:
    """Convert floats to int32 indices. Any index out of range becomes `count`."""
    return pt.where((x > -1) & (x < count), x.astype(pt.int32), count)


def check_float32_indices(count: int) -> None:
    if count > 2**24 + 1:
        raise pt.ShapeError(
            f"float32 indices cannot address {count} positions: the limit is 2**24 + 1"
        )


def linear_vjp(linear: Callable[[Tensor], Tensor], at: Tensor, g: Tensor) -> Tensor:
    """Return the VJP of a linear function. It is the same at every point, so `at` gives a shape."""
    return pt.grad(linear, gradient=with_shape(g, linear(at).shape))(at)


class Target:
    """A tensor that the command writes. `old` is its value from before the command."""

    def __init__(self, tensor: Tensor, old: Tensor) -> None:
        self._tensor, self.old, self.shape = tensor, old, old.shape

    def set(self, value: Tensor) -> None:
        with_shape(self.old, value.shape)
        self._tensor.assign(value.reshape(self._tensor.shape))

    def add(self, value: Tensor) -> None:
        """Add to the current value and not to `old`, so that two outputs can be the same tensor."""
        with_shape(self.old, value.shape)
        self._tensor += value.reshape(self._tensor.shape)

    def with_view(self, view: Tensor) -> Target:
        """Return this target with the shape of `view`, which is a reshaped `old`."""
        return Target(self._tensor, view)

    def flat(self, shape: Shape) -> Target:
        return self.with_view(flat(self.old, shape))


class Bounded(NamedTuple):
    """A run-time scalar whose range is checked on the host before a run."""

    tensor: Tensor
    require: Callable[[float, float], None]

    def within(self, low: float, high: float) -> Tensor:
        """Return the scalar, and require it to be between `low` and `high`, inclusive."""
        self.require(low, high)
        return self.tensor
