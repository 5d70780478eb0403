"""Compares and bounds sizes by what holds for all dimensions, in place of a guard on the example.

These all take plain integers too.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from polytape._base.symbolic import polynomials as poly
from polytape._base.symbolic.sizes import (
    Size,
    current_guards,
    hint,
    is_size,
    require,
    size_of,
    terms_of,
)

_CEILINGS = (2**16, 2**24, 2**31 - 1)


def identical(a: Any, b: Any) -> bool:
    """Return whether two sizes, or tuples of them, are equal whatever the dimensions are."""
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(identical, a, b))
    if type(a) is not Size and type(b) is not Size:
        return bool(a == b)
    return not current_guards().simplify(poly.subtract(terms_of(a), terms_of(b)))


def always_at_most(a: int, b: int) -> bool:
    """Return whether `a <= b` can be proved for all sizes."""
    if not (is_size(a) or is_size(b)):
        return a <= b
    return poly.is_nonnegative(current_guards().simplify(poly.subtract(terms_of(b), terms_of(a))))


def always_less(a: int, b: int) -> bool:
    return a < b if type(a) is int is type(b) else always_at_most(a + 1, b)


def is_empty(shape: tuple[int, ...]) -> bool:
    """Return whether a shape has no elements, whatever the dimensions are."""
    return any(identical(size, 0) for size in shape)


def _extremum(kind: str, values: tuple[int, ...]) -> int:
    if Size not in map(type, values):
        return min(values) if kind == "min" else max(values)
    terms = (current_guards().simplify(terms_of(x)) for x in values)
    return size_of(functools.reduce(functools.partial(poly.extremum, kind), terms))


def minimum(*values: int) -> int:
    """Like `min`, but with no guard."""
    return _extremum("min", values)


def maximum(*values: int) -> int:
    """Like `max`, but with no guard."""
    return _extremum("max", values)


def gcd(*values: int) -> int:
    """Like `math.gcd`. For sizes, it is a divisor that they have whatever the dimensions are."""
    if Size not in map(type, values):
        return math.gcd(*values)
    terms = [p for p in map(terms_of, values) if p]
    for p in terms:
        if poly.lower_bound(p) > 0 and not any(poly.divide(other, p)[1] for other in terms):
            return size_of(p)
    return size_of(poly.common_factor(terms))


def largest(size: int) -> float:
    """Return a number that the size never exceeds, which may be infinite."""
    return poly.upper_bound(terms_of(size)) if is_size(size) else size


def smallest(size: int) -> float:
    return -largest(-size)


def ceiling(size: int) -> int:
    """Return a plain integer that is at least the size, for code whose work grows with its bits.

    The guard leaves room for much larger sizes than the example.
    """
    if not is_size(size):
        return size
    bound = next((n for n in _CEILINGS if hint(size) * 4 <= n), max(_CEILINGS[-1], hint(size)))
    bound = int(min(bound, largest(size)))
    require(size <= bound)
    return bound
