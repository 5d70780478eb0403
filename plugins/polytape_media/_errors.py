"""The exception class for media files, and argument checks."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from fractions import Fraction
from typing import Any

import numpy as np

import polytape as pt


class MediaError(pt.PolytapeError, ValueError):
    """A video or audio file is corrupt, or cannot be written as requested."""


def check_integer(value: Any, what: str, minimum: int, maximum: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise pt.DTypeError(f"{what} must be an integer, not {value!r:.60}") from None
    if number < minimum or (maximum is not None and number > maximum):
        bounds = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
        raise pt.ArgumentError(f"{what} must be {bounds}, not {number}")
    return number


def check_aspect(value: Any) -> Fraction:
    try:
        aspect = Fraction(math.fsum([value])).limit_denominator(1 << 16)
    except (TypeError, ValueError, OverflowError):
        aspect = Fraction(0)
    if aspect <= 0:
        raise pt.ArgumentError(f"pixel_aspect must be a positive number, not {value!r:.60}")
    return aspect


def to_array(value: Any, what: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except pt.PolytapeError:
        raise
    except ValueError:
        raise pt.ShapeError(f"the rows of {what} must have the same length") from None


def check_choice(value: Any, choices: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise pt.ArgumentError(f"{what} must be one of {', '.join(choices)}, not {value!r:.60}")
    return value
