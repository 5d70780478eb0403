"""Conversion and validation of shapes, axes and numbers.

The `as_*` functions normalize what users pass. The `check_*` functions validate attributes during
shape inference, where the values may come from an untrusted tape. In both, `what` and `name`
describe the argument or the calling function in the error message.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import MAX_RANK, Shape
from polytape._base.errors import ArgumentError, AxisError, DTypeError, ShapeError
from polytape._base.symbolic.sizes import Size, as_index, is_size
from polytape._tensor.context import recording
from polytape._tensor.number import Number
from polytape._tensor.tensor import Axes, Tensor

Integers = tuple[int, ...]
MAX_ELEMENTS = 2**59 - 1  # The size in bytes then fits in an int64 for every dtype.


def as_integers(given: int | Sequence[int], what: str) -> tuple[int, ...]:
    """Convert an integer or a sequence of integers to a tuple."""
    try:
        is_one = isinstance(given, int) or not (isinstance(given, Sequence) or _ndim(given))
        items: Any = [given] if is_one else given
        return tuple(map(as_index, items))
    except TypeError:
        raise DTypeError(f"{what} must be an integer or integers, not {given!r}") from None


def _ndim(given: Any) -> int:
    return given.ndim if isinstance(given, Tensor) else np.ndim(given)


def as_axes(axis: Axes, shape: Shape, name: str) -> tuple[int, ...]:
    """Convert axes to non-negative numbers, keeping their order. None means all axes."""
    if axis is None:
        return tuple(range(len(shape)))
    axes = tuple(map(operator.index, as_integers(axis, f"{name}: the axis")))
    if not all(-len(shape) <= a < len(shape) for a in axes):
        raise AxisError(f"{name}: the axis {axis} is out of range for the shape {shape}")
    normalized = tuple(a % len(shape) for a in axes)
    if len(set(normalized)) < len(normalized):
        raise ShapeError(f"{name}: the axes {axis} are not distinct")
    return normalized


def as_integer(given: int, what: str, least: int | None = None) -> int:
    try:
        number = as_index(given)
    except TypeError:
        raise DTypeError(f"{what} must be an integer, not {given!r}") from None
    if least is not None and number < least:
        raise ArgumentError(f"{what} must be at least {least}, not {number}")
    return number


def unwrap_scalar(given: Any) -> Any:
    """Convert a NumPy scalar or 0-d array to a Python number, which promotes no tensor's dtype."""
    return given.item() if isinstance(given, np.generic | np.ndarray) and not given.ndim else given


def as_number(given: Any, what: str) -> Any:
    """Convert an option that is a compile-time constant to a Python number."""
    if type(given) is Number:
        return given.item()
    if isinstance(given, Tensor) and (recording.get() is not None or given.requires_grad):
        raise ArgumentError(
            f"{what} is a compile-time constant, so it can have no gradient and cannot be a tensor "
            "inside a jit function: give a Python number"
        )
    is_scalar = isinstance(given, np.generic | np.ndarray | Tensor) and given.size == 1
    number = given.item() if is_scalar else given
    if not isinstance(number, int | float | complex):
        raise DTypeError(f"{what} must be a number, not {given!r}")
    return number


def as_float(given: Any, what: str) -> float:
    number = as_number(given, what)
    if isinstance(number, complex):
        raise DTypeError(f"{what} must be a real number, not {given!r}")
    return float(number)


def as_axis(axis: int | None, shape: Shape, name: str) -> int:
    """Convert one axis to a non-negative number. None is allowed only for a vector."""
    if axis is None and len(shape) != 1:
        raise ShapeError(f"{name}: the shape {shape} needs an axis to be named")
    return as_axes(0 if axis is None else as_integer(axis, f"{name}: the axis"), shape, name)[0]


def check_choice(given: Any, choices: Sequence[Any], what: str) -> None:
    if not any(type(given) is type(choice) and given == choice for choice in choices):
        raise ArgumentError(f"{what} must be one of {', '.join(map(repr, choices))}, not {given!r}")


def check_integers(*attributes: Any) -> None:
    for attribute in attributes:
        if not isinstance(attribute, tuple) or any(type(x) not in (int, Size) for x in attribute):
            raise DTypeError(f"{attribute!r} is not a tuple of integers")


def check_shape(shape: Shape) -> None:
    check_integers(shape)
    if len(shape) > MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} axes")
    if any(size < 0 for size in shape):
        raise ShapeError(f"sizes cannot be negative, but the shape is {shape}")
    # NumPy cannot make even an empty array whose other sizes are too large.
    if math.prod(size for size in shape if is_size(size) or size) > MAX_ELEMENTS:
        raise ShapeError(f"the shape {shape} is too large: a tensor has fewer than 2**59 elements")


def check_axes(axes: tuple[int, ...], shape: Shape) -> None:
    check_integers(axes)
    if list(axes) != sorted(set(axes) & set(range(len(shape)))):
        raise ShapeError(f"{axes} are not distinct axes of the shape {shape}")


def check_type(attribute: Any, *types: type) -> None:
    if not isinstance(attribute, types) or (type(attribute) is bool and bool not in types):
        raise DTypeError(f"{attribute!r} is not of the type {types[0].__name__}")
