"""Symbolic index arithmetic, which tracks its bounds and simplifies itself.

An index is a constant plus integer multiples of atoms. With the bounds, a transpose of a transpose
cancels, and the compiler can tell which loads can be vec4s and which part of a tensor a launch
accesses.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from polytape._base.symbolic import polynomials as poly
from polytape._base.symbolic.bounds import always_at_most, always_less, gcd, minimum
from polytape._base.symbolic.sizes import hint, is_size, size_of, terms_of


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


class _Linear:
    """An index without its constant, with memoized arithmetic.

    Unrolled code repeats each computation for indices that differ only in their constants, and
    those share one of these. The collector is paused during compilation, so `memo` avoids
    reference cycles: it does not hold its owner, and its keys name another operand by `token`.
    """

    __slots__ = ("hash", "high", "low", "memo", "terms", "token")

    def __init__(self, terms: dict[Atom, int]) -> None:
        if 0 in terms.values():
            terms = {atom: factor for atom, factor in terms.items() if factor}
        low = high = 0
        for atom, factor in terms.items():
            if factor > 0:
                low, high = low + factor * atom.low, high + factor * atom.high
            else:
                low, high = low + factor * atom.high, high + factor * atom.low
        self.terms, self.low, self.high, self.hash, self.token = terms, low, high, 0, object()
        self.memo: dict[Hashable, Any] = {}

    def plus(self, other: _Linear) -> _Linear:
        if not (self.terms and other.terms):
            return self if self.terms else other
        if (total := self.memo.get(other.token)) is None:
            terms = self.terms | other.terms
            if len(terms) < len(self.terms) + len(other.terms):
                for atom, factor in other.terms.items():
                    terms[atom] = self.terms.get(atom, 0) + factor
            total = self.memo[other.token] = _Linear(terms)
        return total

    def times(self, n: int) -> _Linear:
        if not self.terms:
            return self
        if (product := self.memo.get(n)) is None:
            product = self.memo[n] = _Linear({atom: f * n for atom, f in self.terms.items()})
        return product

    def split(self, n: int) -> tuple[_Linear, _Linear]:
        """Return the terms that are multiples of `n`, divided by it, and the other terms."""
        if (parts := self.memo.get(("split", n))) is None:
            whole = {atom: f // n for atom, f in self.terms.items() if f % n == 0}
            parts = ()
            if whole:
                rest = {atom: f for atom, f in self.terms.items() if f % n}
                parts = _Linear(whole), _Linear(rest) if rest else _ZERO
            self.memo["split", n] = parts
        return parts or (_ZERO, self)


_ZERO = _Linear({})


class Index:
    """An integer expression with known bounds, used to address memory in a kernel.

    It supports `+` and `-`, and `*`, `//`, `%` and `divmod` by positive sizes. A memory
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

    __slots__ = ("_linear", "constant", "high", "low", "terms")

    def __init__(self, constant: int = 0, terms: dict[Atom, int] | None = None) -> None:
        """Make a constant. `terms` is for internal use; it is not copied and must not change."""
        linear = _Linear(terms) if terms else _ZERO
        self.constant, self._linear, self.terms = constant, linear, linear.terms
        self.low, self.high = linear.low + constant, linear.high + constant

    @staticmethod
    def symbol(key: Hashable, count: int) -> Index:
        """Return an unknown integer in `range(count)`."""
        return Index(0, {Symbol(key, 0, count - 1): 1})

    def __hash__(self) -> int:
        linear = self._linear
        if not linear.hash:
            linear.hash = hash(frozenset(self.terms.items()))
        return linear.hash ^ hash(self.constant)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Index)
            and self.constant == other.constant
            and (self.terms is other.terms or self.terms == other.terms)
        )

    def __repr__(self) -> str:
        return " + ".join([*(f"{f}*{atom}" for atom, f in self.terms.items()), str(self.constant)])

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return _index(self.constant + other.constant, self._linear.plus(other._linear))
        return _index(self.constant + other, self._linear) if other else self

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, n: int) -> Index:
        if n == 1 or not (self.terms or self.constant):
            return self
        return _index(self.constant * n, self._linear.times(n))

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
        if always_less(rest.high, n):
            return whole, rest
        memo, key = rest._linear.memo, ("divmod", rest.constant, n)
        if key not in memo:
            memo[key] = Index(rest.constant, rest.terms)._divide(n)  # A copy, to avoid a cycle.
        quotient, remainder = memo[key]
        return whole + quotient, remainder

    def _divide(self, n: int) -> tuple[Index, Index]:
        """Return the quotient and the remainder of a `rest` from `_split` that can reach `n`."""
        steps = dict.fromkeys(gcd(n, f) for f in self.terms.values())
        steps.pop(1, None)
        # For example, to divide 4a + b by 12, where b < 4, it is enough to divide a by 3.
        for step in sorted(steps, key=hint, reverse=True):
            coarse, fine = self._split(step)
            if always_less(fine.high, step):
                quotient, remainder = divmod(coarse, n // step)
                return quotient, remainder * step + fine
        base, divisor, modulus = self, 1, 0
        match list(self.terms.items()):
            case [(Digit() as digit, 1)] if not self.constant and digit.modulus % n == 0:
                base, divisor, modulus = digit.base, digit.divisor, digit.modulus
        quotient = Index(0, {Digit(base, divisor * n, modulus // n): 1})
        return quotient, Index(0, {Digit(base, divisor, n): 1})

    def _split(self, n: int) -> tuple[Index, Index]:
        """Return `whole` and `rest` with `self == whole * n + rest` and `0 <= rest.low < n`."""
        whole, rest = self._linear.split(n)
        least = self.constant + rest.low
        carry = least // n if type(least) is int is type(n) else _carry(least, n)
        return _index(carry, whole), _index(self.constant - carry * n, rest)

    def clamp(self, count: int) -> Index:
        """Return the index clamped into `range(count)`."""
        is_above, is_below = always_at_most(0, self.low), always_less(self.high, count)
        if is_above and is_below:
            return self
        if any(map(is_size, (self.low, self.high, count))):
            high = self.high if is_below and always_at_most(0, self.high) else count - 1
            return Index() if high == 0 else Index(0, {Bounded(self, 0, high, True): 1})
        low, high = (min(max(end, 0), count - 1) for end in (self.low, self.high))
        return Index(low) if low == high else Index(0, {Bounded(self, low, high, True): 1})

    def assume_below(self, count: int) -> Index:
        """Return the index with a tighter bound, for code that a branch keeps below `count`.

        Nothing checks the assumption. `below` emits the branch and applies the bound together.
        """
        high = self.high if always_less(self.high, count) else count - 1
        low = self.low
        if not always_at_most(low, high):
            low = high if type(low) is int is type(high) else minimum(low, 0)
        return Index(0, {Bounded(self, low, high, False): 1})

    def stride(self, symbol: Index) -> int:
        """Return the coefficient of a symbol, or 0 if it does not appear as a linear term."""
        return self.terms.get(next(iter(symbol.terms)), 0)


def _carry(least: int, n: int) -> int:
    """Return a q with `least - q * n >= 0`, which for dynamic sizes needs no division if it can."""
    quotient, rest = map(size_of, poly.divide(terms_of(least), terms_of(n)))
    carry = poly.constant_term(terms_of(rest)) // n if type(n) is int else 0
    for extra in (carry, 0, -1):
        if always_at_most(extra * n, rest):
            return quotient + extra
    return least // n


def _index(constant: int, linear: _Linear) -> Index:
    index = Index.__new__(Index)
    index.constant, index._linear, index.terms = constant, linear, linear.terms
    index.low, index.high = linear.low + constant, linear.high + constant
    return index


def unflatten(flat: Index, shape: Sequence[int]) -> list[Index]:
    """Return the position on each axis of the element at `flat` in row-major order."""
    index = []
    for size in reversed(shape[1:]):
        flat, position = divmod(flat, size)
        index.append(position)
    if shape:
        index.append(Index() if always_at_most(shape[0], 1) else flat)
    return index[::-1]


def flatten(index: Sequence[Index | int], shape: Sequence[int]) -> Index:
    """Return the row-major position of an element. This is the inverse of `unflatten`."""
    constant, linear = 0, _ZERO
    for position, size in zip(index, shape, strict=True):
        is_dynamic = is_size(size)
        if is_dynamic or size != 1:
            constant, linear = constant * size, linear.times(size)
        if not is_dynamic and size <= 1:
            continue
        if isinstance(position, Index):
            constant, linear = constant + position.constant, linear.plus(position._linear)
        else:
            constant += position
    while len(linear.terms) > 1:
        if "joined" not in linear.memo:
            linear.memo["joined"] = _join_digits(linear.terms)
        if (joined := linear.memo["joined"]) is None:
            break
        constant, linear = constant + joined.constant, joined._linear
    return _index(constant, linear)


def _join_digits(terms: dict[Atom, int]) -> Index | None:
    """Simplify one `x // 3 * 3 + x % 3` back to `x`, or return None if there is none."""
    digits = [(atom, f) for atom, f in terms.items() if isinstance(atom, Digit)]
    for minor, factor in digits:
        for major, major_factor in digits:
            if (
                major.divisor == minor.divisor * minor.modulus
                and major_factor == factor * minor.modulus
                and major is not minor
                and major.base == minor.base
            ):
                joined = minor.base // minor.divisor
                if major.modulus:
                    joined %= minor.modulus * major.modulus
                others = {atom: f for atom, f in terms.items() if atom not in (minor, major)}
                return Index(0, others) + joined * factor
    return None


def any_index(name: str, size: int) -> Index:
    """Return a symbol for any index into `size` elements, or 0 if there is only one."""
    return Index() if always_at_most(size, 1) else Index.symbol(name, size)
