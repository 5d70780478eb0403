"""The host counterpart of the ADD_INTO opcode."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

import polytape as pt


def add_into(dest: np.ndarray, src: ArrayLike) -> None:
    """Add one host array into another, in place.

    Args:
        dest: A writable NumPy array.
        src: An array with the same number of elements, in any shape. Its values must fit in the
            dtype of `dest`.

    Example:
        >>> from polytape_commands import add_into
        >>> dest = np.ones((2, 2))
        >>> add_into(dest, [1, 2, 3, 4])
        >>> dest.tolist()
        [[2.0, 3.0], [4.0, 5.0]]
    """
    if not isinstance(dest, np.ndarray) or not dest.flags.writeable:
        raise pt.DTypeError("add_into: dest must be a writable NumPy array")
    try:
        source = np.asarray(src)
    except ValueError as error:
        raise pt.ShapeError(f"add_into: src is not an array: {error}") from None
    if source.size != dest.size:
        raise pt.ShapeError(f"add_into: dest {dest.shape} and src {source.shape} differ in size")
    if not np.can_cast(source.dtype, dest.dtype, "same_kind"):
        raise pt.DTypeError(f"add_into: cannot add {source.dtype} into {dest.dtype}")
    with np.errstate(over="ignore"):
        narrowed = source.astype(dest.dtype)
    lost = (
        narrowed != source
        if dest.dtype.kind in "ui"
        else np.isfinite(source) > np.isfinite(narrowed)
    )
    if lost.any():
        raise pt.DTypeError(f"add_into: the value {source[lost][0]} does not fit in {dest.dtype}")
    dest += source.reshape(dest.shape)
