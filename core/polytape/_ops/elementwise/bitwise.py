"""Bitwise and logical operations."""

from __future__ import annotations

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import bool_, kind
from polytape._tensor.dispatch import apply_promoted, as_tensors
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Scalar


@op.elementwise(reference=np.bitwise_and, kinds="bui")
def _bitwise_and(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 & x2


@_bitwise_and.function
def bitwise_and(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 & x2`, elementwise, for integers or bools."""
    return apply_promoted(_bitwise_and, (x1, x2), {}, None)


@op.elementwise(reference=np.bitwise_or, kinds="bui")
def _bitwise_or(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 | x2


@_bitwise_or.function
def bitwise_or(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 | x2`, elementwise, for integers or bools."""
    return apply_promoted(_bitwise_or, (x1, x2), {}, None)


@op.elementwise(reference=np.bitwise_xor, kinds="bui")
def _bitwise_xor(x1: Scalar, x2: Scalar) -> Scalar:
    return x1 ^ x2


@_bitwise_xor.function
def bitwise_xor(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 ^ x2`, elementwise, for integers or bools."""
    return apply_promoted(_bitwise_xor, (x1, x2), {}, None)


@op.elementwise(reference=np.invert, kinds="bui")
def _bitwise_invert(x: Scalar) -> Scalar:
    return ~x


@_bitwise_invert.function
def bitwise_invert(x: ArrayLike, /) -> Tensor:
    """Return `~x`, elementwise, for integers or bools."""
    return apply_promoted(_bitwise_invert, (x,), {}, None)


@op.elementwise(reference=np.left_shift, kinds="ui")
def _bitwise_left_shift(x1: Scalar, x2: Scalar) -> Scalar:
    count = x2 & (8 * x1.dtype.itemsize - 1)
    return k.where(count == x2, x1 << count, 0)


@_bitwise_left_shift.function
def bitwise_left_shift(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 << x2`. A count that is negative or at least the bit width gives 0."""
    return apply_promoted(_bitwise_left_shift, (x1, x2), {}, None)


@op.elementwise(reference=np.right_shift, kinds="ui")
def _bitwise_right_shift(x1: Scalar, x2: Scalar) -> Scalar:
    last = 8 * x1.dtype.itemsize - 1
    return k.where((x2 & last) == x2, x1 >> (x2 & last), x1 >> last if kind(x1.dtype) == "i" else 0)


@_bitwise_right_shift.function
def bitwise_right_shift(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 >> x2`, which is an arithmetic shift for signed integers.

    A count that is negative or at least the bit width shifts out every bit, which gives -1 for a
    negative `x1` and 0 otherwise.
    """
    return apply_promoted(_bitwise_right_shift, (x1, x2), {}, None)


def _as_bools(*operands: ArrayLike) -> list[Tensor]:
    return [x.astype(bool_) for x in as_tensors(*operands)]


def logical_and(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the elementwise logical AND. Every nonzero number counts as true."""
    return bitwise_and(*_as_bools(x1, x2))


def logical_or(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the elementwise logical OR. Every nonzero number counts as true."""
    return bitwise_or(*_as_bools(x1, x2))


def logical_xor(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the elementwise logical XOR. Every nonzero number counts as true."""
    return bitwise_xor(*_as_bools(x1, x2))


def logical_not(x: ArrayLike, /) -> Tensor:
    """Return the elementwise logical NOT. Every nonzero number counts as true."""
    return bitwise_invert(*_as_bools(x))
