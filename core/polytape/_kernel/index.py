"""Symbolic index arithmetic, which tracks its bounds and simplifies itself.

An index is a constant plus integer multiples of atoms. With the bounds, a transpose of a transpose
cancels, and the compiler can tell which loads can be vec4s and which part of a tensor a launch
accesses.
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
    """`base // divisor % modulus`, for a base that is never negative. A modulus of 0 is omitted."""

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
    """`base` with tighter bounds, from a clamp or, if not `clamped`, from an enclosing branch."""

    base: Index
    low: int
    high: int
    clamped: bool


Atom = Symbol | Digit | Bounded


class Index:
    """An integer expression with known bounds, used to address memory in a kernel.

    It supports `+` and `-`, and `*`, `//`, `%` and `divmod` by positive Python integers. A memory
    access is accepted only if the bounds prove that it is in range.

    Attributes:
        low: The smallest value that it can have.
        high: The largest value that it can have.

    Example:
        >>> from polytape.kernel import Index
        >>> row, column = Index.symbol("row", 10), Index.symbol("column", 4)
        >>> flat = row * 4 + column
        >>> flat.low, flat.high
        (0, 39)
        >>> divmod(flat, 4) == (row, column)
        True
    """

    __slots__ = ("_hash", "constant", "high", "low", "terms")

    def __init__(self, constant: int = 0, terms: dict[Atom, int] | None = None) -> None:
        """Make a constant. `terms` is for internal use; it is not copied and must not change."""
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
        """Return an unknown integer in `range(count)`."""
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
            return _with_bounds(
                self.constant + other, self.terms, self.low + other, self.high + other
            )
        if not (self.terms and other.terms):
            return self + other.constant if self.terms else other + self.constant
        constant, terms = self.constant + other.constant, self.terms | other.terms
        if len(terms) == len(self.terms) + len(other.terms):
            return _with_bounds(constant, terms, self.low + other.low, self.high + other.high)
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
            return _with_bounds(self.constant * n, terms, self.low * n, self.high * n)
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
        # For example, to divide 4a + b by 12, where b < 4, it is enough to divide a by 3.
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
        """Return `whole` and `rest` with `self == whole * n + rest` and `0 <= rest.low < n`."""
        divisible: dict[Atom, int] = {}
        indivisible: dict[Atom, int] = {}
        for atom, factor in self.terms.items():
            if factor % n:
                indivisible[atom] = factor
            else:
                divisible[atom] = factor // n
        rest = Index(self.constant, indivisible)
        carry = rest.low // n
        return Index(carry, divisible), rest + -carry * n

    def clamp(self, count: int) -> Index:
        """Return the index clamped into `range(count)`."""
        if self.low >= 0 and self.high < count:
            return self
        low, high = (min(max(end, 0), count - 1) for end in (self.low, self.high))
        return Index(low) if low == high else Index(0, {Bounded(self, low, high, True): 1})

    def assume_below(self, count: int) -> Index:
        """Return the index with a tighter bound, for code that a branch keeps below `count`.

        Nothing checks the assumption. `below` emits the branch and applies the bound together.
        """
        high = min(self.high, count - 1)
        return Index(0, {Bounded(self, min(self.low, high), high, False): 1})

    def stride(self, symbol: Index) -> int:
        """Return the coefficient of a symbol, or 0 if it does not appear as a linear term."""
        return self.terms.get(next(iter(symbol.terms)), 0)


def _with_bounds(constant: int, terms: dict[Atom, int], low: int, high: int) -> Index:
    """Make an index quickly, when its bounds are known and no coefficient is 0."""
    index = Index.__new__(Index)
    index.constant, index.terms, index.low, index.high, index._hash = constant, terms, low, high, 0
    return index


def unflatten(flat: Index, shape: Sequence[int]) -> list[Index]:
    """Return the position on each axis of the element at `flat` in row-major order."""
    index = []
    for size in reversed(shape[1:]):
        flat, position = divmod(flat, size)
        index.append(position)
    if shape:
        index.append(flat if shape[0] > 1 else Index())
    return index[::-1]


def flatten(index: Sequence[Index | int], shape: Sequence[int]) -> Index:
    """Return the row-major position of an element. This is the inverse of `unflatten`."""
    flat = Index()
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + (position if size > 1 else 0)
    while len(flat.terms) > 1 and (joined := _join_digits(flat)) is not None:
        flat = joined
    return flat


def _join_digits(flat: Index) -> Index | None:
    """Simplify one `x // 3 * 3 + x % 3` back to `x`, or return None if there is none."""
    digits = [(atom, f) for atom, f in flat.terms.items() if isinstance(atom, Digit)]
    for minor, factor in digits:
        for major, major_factor in digits:
            if (
                major is not minor
                and major.base == minor.base
                and major.divisor == minor.divisor * minor.modulus
                and major_factor == factor * minor.modulus
            ):
                joined = minor.base // minor.divisor
                if major.modulus:
                    joined %= minor.modulus * major.modulus
                return flat - Index(0, {minor: factor, major: major_factor}) + joined * factor
    return None


def any_index(name: str, size: int) -> Index:
    """Return a symbol for any index into `size` elements, or 0 if there is only one."""
    return Index.symbol(name, size) if size > 1 else Index()
