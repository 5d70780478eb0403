"""The error for files, and checks of arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection
from fractions import Fraction
from typing import Any

import numpy as np

import polytape as pt


class MediaError(pt.PolytapeError, ValueError):
    """A video or audio file is damaged, or cannot be written as asked."""


def whole(given: Any, what: str, least: int, most: int | None = None) -> int:
    try:
        number = operator.index(given)
    except TypeError:
        raise pt.DTypeError(f"{what} must be an integer, not {given!r:.60}") from None
    if number < least or (most is not None and number > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise pt.ArgumentError(f"{what} must be {bounds}, and is {number}")
    return number


def checked_aspect(given: Any) -> Fraction:
    try:
        aspect = Fraction(math.fsum([given])).limit_denominator(1 << 16)
    except (TypeError, ValueError, OverflowError):
        aspect = Fraction(0)
    if aspect <= 0:
        raise pt.ArgumentError(f"pixel_aspect must be a positive number, not {given!r:.60}")
    return aspect


def array_of(given: Any, what: str) -> np.ndarray:
    try:
        return np.asarray(given)
    except pt.PolytapeError:
        raise
    except ValueError:
        raise pt.ShapeError(f"the rows of {what} must be of one length") from None


def choice(given: Any, choices: Collection[str], what: str) -> str:
    if not isinstance(given, str) or given not in choices:
        raise pt.ArgumentError(f"{what} is one of {', '.join(choices)}, not {given!r:.60}")
    return given
