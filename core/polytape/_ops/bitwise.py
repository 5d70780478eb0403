"""Logic on bits and on truth values."""

from __future__ import annotations

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import bool_, kind
from polytape._tensor.dispatch import together
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Scalar


@op.elementwise(reference=np.bitwise_and, kinds="bui")
def bitwise_and(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 & x2`."""
    return x1 & x2


@op.elementwise(reference=np.bitwise_or, kinds="bui")
def bitwise_or(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 | x2`."""
    return x1 | x2


@op.elementwise(reference=np.bitwise_xor, kinds="bui")
def bitwise_xor(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 ^ x2`."""
    return x1 ^ x2


@op.elementwise(reference=np.invert, kinds="bui")
def bitwise_invert(x: Scalar) -> Scalar:
    """`~x`."""
    return ~x


@op.elementwise(reference=np.left_shift, kinds="ui")
def bitwise_left_shift(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 << x2`. A count that is negative or beyond the width shifts all bits out."""
    count = x2 & (8 * x1.dtype.itemsize - 1)
    return k.where(count == x2, x1 << count, 0)


@op.elementwise(reference=np.right_shift, kinds="ui")
def bitwise_right_shift(x1: Scalar, x2: Scalar) -> Scalar:
    """`x1 >> x2`. A count that is negative or beyond the width leaves only the sign."""
    last = 8 * x1.dtype.itemsize - 1
    return k.where((x2 & last) == x2, x1 >> (x2 & last), x1 >> last if kind(x1.dtype) == "i" else 0)


def _truths(*operands: ArrayLike) -> list[Tensor]:
    return [x.astype(bool_) for x in together(*operands)]


def logical_and(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Whether both are true, which any number but 0 is."""
    return bitwise_and(*_truths(x1, x2))


def logical_or(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Whether either is true."""
    return bitwise_or(*_truths(x1, x2))


def logical_xor(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Whether just one is true."""
    return bitwise_xor(*_truths(x1, x2))


def logical_not(x: ArrayLike, /) -> Tensor:
    """Whether it is false."""
    return bitwise_invert(*_truths(x))
