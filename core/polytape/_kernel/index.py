"""Index arithmetic that knows its bounds and simplifies itself.

An index is a constant plus integer multiples of atoms. Knowing the bounds lets a transpose of a
transpose cancel, shows which loads can be four wide, and tells what part of a tensor a launch
touches.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Symbol(NamedTuple):
    """An integer that is known only at run time."""

    key: Hashable
    low: int
    high: int


class Digit(NamedTuple):
    """`base // divisor % modulus` of a base that is never negative. A modulus of 0 is none."""

    base: Index
    divisor: int
    modulus: int

    @property
    def low(self) -> int:
        return 0 if self.modulus else self.base.low // self.divisor

    @property
    def high(self) -> int:
        return self.modulus - 1 if self.modulus else self.base.high // self.divisor


class Bounded(NamedTuple):
    """`base`, held within bounds by a clamp or, if not `clamped`, by the branch around it."""

    base: Index
    low: int
    high: int
    clamped: bool


Atom = Symbol | Digit | Bounded


class Index:
    """An integer expression that supports `+`, `-`, and `*`, `//` and `%` by constants."""

    __slots__ = ("_hash", "constant", "high", "low", "terms")

    def __init__(self, constant: int = 0, terms: dict[Atom, int] | None = None) -> None:
        """It keeps `terms`, which nothing may change afterwards."""
        low = high = constant
        if terms is None:
            terms = {}
        elif 0 in terms.values():
            terms = {atom: factor for atom, factor in terms.items() if factor}
        for atom, factor in terms.items():
            if factor > 0:
                low, high = low + factor * atom.low, high + factor * atom.high
            else:
                low, high = low + factor * atom.high, high + factor * atom.low
        self.constant, self.terms, self.low, self.high, self._hash = constant, terms, low, high, 0

    @staticmethod
    def symbol(key: Hashable, count: int) -> Index:
        """An unknown in `range(count)`."""
        return Index(0, {Symbol(key, 0, count - 1): 1})

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash((self.constant, frozenset(self.terms.items())))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Index)
            and self.constant == other.constant
            and self.terms == other.terms
        )

    def __repr__(self) -> str:
        return " + ".join([*(f"{f}*{atom}" for atom, f in self.terms.items()), str(self.constant)])

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            if not other:
                return self
            return _made(self.constant + other, self.terms, self.low + other, self.high + other)
        if not (self.terms and other.terms):
            return self + other.constant if self.terms else other + self.constant
        constant, terms = self.constant + other.constant, self.terms | other.terms
        if len(terms) == len(self.terms) + len(other.terms):
            return _made(constant, terms, self.low + other.low, self.high + other.high)
        for atom, factor in other.terms.items():
            terms[atom] = self.terms.get(atom, 0) + factor
        return Index(constant, terms)

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, n: int) -> Index:
        if n == 1 or not (self.terms or self.constant):
            return self
        terms = {atom: factor * n for atom, factor in self.terms.items()}
        if n > 0:
            return _made(self.constant * n, terms, self.low * n, self.high * n)
        return Index(self.constant * n, terms)

    __rmul__ = __mul__

    def __floordiv__(self, n: int) -> Index:
        return divmod(self, n)[0]

    def __mod__(self, n: int) -> Index:
        return divmod(self, n)[1]

    def __divmod__(self, n: int) -> tuple[Index, Index]:
        if n == 1:
            return self, Index()
        if not self.terms:
            return Index(self.constant // n), Index(self.constant % n)
        whole, rest = self._split(n)
        if rest.high < n:
            return whole, rest
        # With 4a + b, b < 4 and n = 12, only a // 3 and a % 3 are left to compute.
        for step in sorted({math.gcd(n, f) for f in rest.terms.values()} - {1}, reverse=True):
            coarse, fine = rest._split(step)
            if fine.high < step:
                quotient, remainder = divmod(coarse, n // step)
                return whole + quotient, remainder * step + fine
        base, divisor, modulus = rest, 1, 0
        match list(rest.terms.items()):
            case [(Digit() as digit, 1)] if not rest.constant and digit.modulus % n == 0:
                base, divisor, modulus = digit.base, digit.divisor, digit.modulus
        quotient = Index(0, {Digit(base, divisor * n, modulus // n): 1})
        return whole + quotient, Index(0, {Digit(base, divisor, n): 1})

    def _split(self, n: int) -> tuple[Index, Index]:
        """`whole` and `rest` with `self == whole * n + rest` and `0 <= rest.low < n`."""
        even: dict[Atom, int] = {}
        uneven: dict[Atom, int] = {}
        for atom, factor in self.terms.items():
            if factor % n:
                uneven[atom] = factor
            else:
                even[atom] = factor // n
        rest = Index(self.constant, uneven)
        carry = rest.low // n
        return Index(carry, even), rest + -carry * n

    def clamp(self, count: int) -> Index:
        """The nearest index in `range(count)`."""
        if self.low >= 0 and self.high < count:
            return self
        low, high = (min(max(end, 0), count - 1) for end in (self.low, self.high))
        return Index(low) if low == high else Index(0, {Bounded(self, low, high, True): 1})

    def _assume_below(self, count: int) -> Index:
        """The same index, for use where a branch has shown it to be below `count`."""
        high = min(self.high, count - 1)
        return Index(0, {Bounded(self, min(self.low, high), high, False): 1})

    def _stride(self, symbol: Index) -> int:
        """The factor on a symbol where it appears plainly, else 0."""
        return self.terms.get(next(iter(symbol.terms)), 0)


def _made(constant: int, terms: dict[Atom, int], low: int, high: int) -> Index:
    """An index whose bounds are already known, and which has no factor of 0."""
    index = Index.__new__(Index)
    index.constant, index.terms, index.low, index.high, index._hash = constant, terms, low, high, 0
    return index


def unflatten(flat: Index, shape: Sequence[int]) -> list[Index]:
    """The position on each axis of the element at `flat` in row-major order."""
    index = []
    for size in reversed(shape[1:]):
        flat, position = divmod(flat, size)
        index.append(position)
    if shape:
        index.append(flat if shape[0] > 1 else Index())
    return index[::-1]


def flatten(index: Sequence[Index | int], shape: Sequence[int]) -> Index:
    """The inverse of `unflatten`."""
    flat = Index()
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + (position if size > 1 else 0)
    while len(flat.terms) > 1 and (joined := _join_digits(flat)) is not None:
        flat = joined
    return flat


def _join_digits(flat: Index) -> Index | None:
    """Turn one `x // 3 * 3 + x % 3` back into `x`."""
    digits = [(atom, f) for atom, f in flat.terms.items() if isinstance(atom, Digit)]
    for minor, factor in digits:
        for major, major_factor in digits:
            if (major.base, major.divisor, major_factor) == (
                minor.base,
                minor.divisor * minor.modulus,
                factor * minor.modulus,
            ) and major is not minor:
                joined = minor.base // minor.divisor
                if major.modulus:
                    joined %= minor.modulus * major.modulus
                return flat - Index(0, {minor: factor, major: major_factor}) + joined * factor
    return None
