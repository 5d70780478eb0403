"""Integer polynomials over named variables, floor divisions, minima and maxima.

Polynomials are tuples in a canonical form, and atoms are interned, so equal expressions usually
compare equal. A remainder is written `x - n * (x // n)`. The prover is sound but incomplete.
"""

from __future__ import annotations

import functools
import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from polytape._base.errors import ShapeError

MAX_TERMS, MAX_DEGREE, MAX_ATOMS, MAX_BITS = 128, 32, 256, 512
_MAX_SHIFTED_DEGREE = 6  # Shifting a product of n atoms gives 2**n terms.
_MAX_ELIMINATIONS = 6
_PLAIN_NAME = re.compile(r"[A-Za-z_][\w.\[\]]*", re.ASCII)

Monomial = tuple["Atom", ...]
Polynomial = tuple[tuple[Monomial, int], ...]  # The leading term comes first, the constant last.

_memoized = functools.lru_cache(maxsize=8192)


class Variable(NamedTuple):
    """The unknown `(size - offset) // step`, where `size` is the dimension called `name`.

    Attributes:
        low: The dimension's smallest size.
        high: Its largest size, or None.
        example: A size within these limits, at which comparisons are decided.
        step: The dimension's size is `offset` more than a multiple of this.
        recording: A token for the recording that the variable belongs to. Elsewhere, such a
            variable stands for its example. Those in finished graphs have none.
    """

    name: str
    low: int
    high: int | None
    example: int
    step: int = 1
    offset: int = 0
    recording: object = None

    def admits(self, size: int) -> bool:
        is_bounded = self.low <= size and (self.high is None or size <= self.high)
        return is_bounded and size % self.step == self.offset


class Atom:
    """A variable, or `kind` ("//", "min" or "max") applied to two polynomials."""

    __slots__ = ("__weakref__", "example", "high", "kind", "low", "operands", "order", "variable")
    kind: str
    operands: tuple[Polynomial, ...]
    variable: Variable
    example: int
    low: float
    high: float
    order: tuple[int, str]  # The number of nested atoms, and a text that no other atom has.


_atoms: weakref.WeakValueDictionary[object, Atom] = weakref.WeakValueDictionary()
FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "//": lambda a, b: a // b if b else 0,  # A guard fails before a divisor of 0 matters.
    "min": min,
    "max": max,
}


def constant(value: int) -> Polynomial:
    return (((), value),) if value else ()


def as_constant(p: Polynomial) -> int | None:
    return None if p and p[0][0] else constant_term(p)


def constant_term(p: Polynomial) -> int:
    return p[-1][1] if p and not p[-1][0] else 0


def dimension(variable: Variable) -> Polynomial:
    """Return the size of the dimension that a variable describes."""
    name, low, high, example, step, offset, _ = variable
    if (atom := _atoms.get(variable)) is None:
        atom = Atom()
        atom.kind, atom.operands, atom.variable = "variable", (), variable
        atom.low = -((offset - low) // step)
        atom.high = math.inf if high is None else (high - offset) // step
        atom.example, atom.order = (example - offset) // step, (1, f"{name!r}{variable[1:]}")
        atom = _atoms.setdefault(variable, atom)
    return add((((atom,), step),), constant(offset))


def unknown(variable: Variable) -> Polynomial:
    """Return the variable itself, which differs from its dimension if it has a step."""
    return ((dimension(variable)[0][0], 1),)


def _compound(kind: str, a: Polynomial, b: Polynomial, low: float, high: float) -> Polynomial:
    if (atom := _atoms.get((kind, a, b))) is None:
        inner = [x.order for p in (a, b) for monomial, _ in p for x in monomial]
        if (count := 1 + sum(n for n, _ in inner)) > MAX_ATOMS:
            raise ShapeError(f"a dynamic size is an expression of at most {MAX_ATOMS} parts")
        atom = Atom()
        atom.kind, atom.operands, atom.low, atom.high = kind, (a, b), low, high
        atom.example = FUNCTIONS[kind](example(a), example(b))
        texts = ([([x.order[1] for x in m], c) for m, c in p] for p in (a, b))
        atom.order = count, f"{kind}({', '.join(_order_text(x) for x in texts)})"
        atom = _atoms.setdefault((kind, a, b), atom)
    return (((atom,), 1),)


def _order_text(terms: list[tuple[list[str], int]]) -> str:
    return "+".join("*".join([*factors, str(c)]) for factors, c in terms)


def _atom_order(atom: Atom) -> tuple[int, str]:
    return atom.order


def _canonical(terms: Mapping[Monomial, int]) -> Polynomial:
    """Sort the terms in graded lexicographic order."""
    kept = [(monomial, c) for monomial, c in terms.items() if c]
    if len(kept) > MAX_TERMS or any(
        len(m) > MAX_DEGREE or c.bit_length() > MAX_BITS for m, c in kept if m
    ):
        raise ShapeError(
            f"a dynamic size has at most {MAX_TERMS} terms of {MAX_DEGREE} factors and "
            f"{MAX_BITS} bits"
        )
    kept.sort(key=lambda term: (len(term[0]), [x.order for x in term[0]]), reverse=True)
    return tuple(kept)


@_memoized
def add(a: Polynomial, b: Polynomial) -> Polynomial:
    if not (a and b):
        return a or b
    terms = dict(a)
    for monomial, c in b:
        terms[monomial] = terms.get(monomial, 0) + c
    return _canonical(terms)


def scale(p: Polynomial, n: int) -> Polynomial:
    return tuple([(monomial, c * n) for monomial, c in p]) if n else ()


def subtract(a: Polynomial, b: Polynomial) -> Polynomial:
    return add(a, scale(b, -1))


@_memoized
def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    terms: dict[Monomial, int] = {}
    for left, c in a:
        for right, d in b:
            monomial = tuple(sorted(left + right, key=_atom_order, reverse=True))
            terms[monomial] = terms.get(monomial, 0) + c * d
    return _canonical(terms)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@_memoized
def divide(a: Polynomial, b: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Long division: return q and r with `a = q * b + r`. The remainder may have any value."""
    (lead, factor), quotient, rest = b[0], constant(0), constant(0)
    while a:
        monomial, c = a[0]
        if c % factor == 0 and (reduced := _without(monomial, lead)) is not None:
            term = ((reduced, c // factor),)
            quotient, a = add(quotient, term), subtract(a, multiply(term, b))
        else:
            rest, a = add(rest, a[:1]), a[1:]
    return quotient, rest


def common_factor(polynomials: Iterable[Polynomial]) -> Polynomial:
    """Return the largest positive single term that divides all of the polynomials."""
    terms = [term for p in polynomials for term in p]
    shared = functools.reduce(Counter.__and__, (Counter(monomial) for monomial, _ in terms))
    factors = sorted((x for x in shared.elements() if x.low > 0), key=_atom_order, reverse=True)
    return ((tuple(factors), math.gcd(*(c for _, c in terms))),)


@_memoized
def floor_divide(a: Polynomial, b: Polynomial) -> Polynomial:
    """Return `a // b`, for a divisor that is positive wherever the result is used."""
    whole, rest = divide(a, b)
    if not rest:
        return whole
    if (n := as_constant(b)) is not None:
        return add(whole, _divide_by_integer(rest, n))
    for carry in (0, -1):
        shifted = subtract(rest, scale(b, carry))
        if is_nonnegative(shifted) and is_nonnegative(add(subtract(b, shifted), constant(-1))):
            return add(whole, constant(carry))
    common = common_factor((a, b))
    if common != constant(1):
        return floor_divide(divide(a, common)[0], divide(b, common)[0])
    return _compound("//", a, b, min(lower_bound(a), 0), max(upper_bound(a), 0))


def _divide_by_integer(p: Polynomial, n: int) -> Polynomial:
    """Divide a polynomial that has no multiple of `n` among its coefficients."""
    carry, offset = divmod(constant_term(p), n)
    varying = tuple(term for term in p if term[0])
    if not varying:
        return constant(carry)
    if varying[0][1] < 0:  # This gives both spellings of a ceiling division one form.
        return scale(floor_divide(subtract(constant(n - 1), p), constant(n)), -1)
    common = math.gcd(n, *(c for _, c in varying))
    n, p = n // common, add(divide(varying, constant(common))[0], constant(offset // common))
    for monomial, c in p:
        if c == 1 and len(monomial) == 1 and monomial[0].kind == "//":
            inner, divisor = monomial[0].operands
            if (m := as_constant(divisor)) is not None:  # (x // m + y) // n
                others = scale(subtract(p, ((monomial, 1),)), m)
                return add(constant(carry), floor_divide(add(inner, others), constant(m * n)))
    low, high = (x if math.isinf(x) else x // n for x in (lower_bound(p), upper_bound(p)))
    quotient = constant(int(low)) if low == high else _compound("//", p, constant(n), low, high)
    return add(constant(carry), quotient)


@_memoized
def extremum(kind: str, a: Polynomial, b: Polynomial) -> Polynomial:
    """Return the "min" or the "max" of two polynomials."""
    for larger, smaller in ((a, b), (b, a)):
        if is_nonnegative(subtract(larger, smaller)):
            return larger if kind == "max" else smaller
    a, b = sorted((a, b), key=text, reverse=True)
    choose = max if kind == "max" else min
    low, high = (choose(bound(a), bound(b)) for bound in (lower_bound, upper_bound))
    return _compound(kind, a, b, low, high)


def apply(kind: str, a: Polynomial, b: Polynomial) -> Polynomial:
    if kind != "//":
        return extremum(kind, a, b)
    divisor = as_constant(b)
    return () if divisor is not None and divisor <= 0 else floor_divide(a, b)


def example(p: Polynomial) -> int:
    return sum(c * math.prod([atom.example for atom in monomial]) for monomial, c in p)


def evaluate(p: Polynomial, sizes: Mapping[str, int], known: dict[Any, Any]) -> int:
    """Return the value for these sizes of the dimensions. `known` caches those of the atoms."""
    total = 0
    for monomial, c in p:
        for atom in monomial:
            if (value := known.get(atom)) is None:
                if atom.operands:
                    value = FUNCTIONS[atom.kind](
                        *[evaluate(x, sizes, known) for x in atom.operands]
                    )
                else:
                    value = (sizes[atom.variable.name] - atom.variable.offset) // atom.variable.step
                known[atom] = value
            c *= value
        total += c
    return total


def substitute(p: Polynomial, replacement: Callable[[Atom], Polynomial | None]) -> Polynomial:
    """Replace each atom for which the function returns a polynomial, at any depth."""
    total = constant(0)
    for monomial, c in p:
        term = constant(c)
        for atom in monomial:
            factor = replacement(atom)
            if factor is None and atom.operands:
                operands = tuple(substitute(x, replacement) for x in atom.operands)
                if operands != atom.operands:
                    factor = apply(atom.kind, *operands)
            term = multiply(term, (((atom,), 1),) if factor is None else factor)
        total = add(total, term)
    return total


def atoms(p: Polynomial) -> Iterator[Atom]:
    """Yield the atoms at every depth, each before those inside it."""
    for monomial, _ in p:
        for atom in monomial:
            yield atom
            for operand in atom.operands:
                yield from atoms(operand)


@_memoized
def variables(p: Polynomial) -> tuple[Variable, ...]:
    return tuple(dict.fromkeys(atom.variable for atom in atoms(p) if not atom.operands))


def linear_in(p: Polynomial, atom: Atom) -> tuple[Polynomial, Polynomial] | None:
    """Return a and b with `p = a * atom + b`, if neither of them contains the atom."""
    slope, rest = divide(p, (((atom,), 1),))
    return None if atom in (*atoms(slope), *atoms(rest)) else (slope, rest)


@_memoized
def lower_bound(p: Polynomial) -> float:
    """Bound from below by interval arithmetic, after shifting each atom to start at 0."""
    if p and (len(p[0][0]) > _MAX_SHIFTED_DEGREE or any(math.isinf(x.low) for x in atoms(p))):
        return sum(_interval(monomial, c)[0] for monomial, c in p)
    shifted: dict[Monomial, int] = Counter()
    for monomial, c in p:
        terms: list[tuple[Monomial, int]] = [((), c)]
        for atom in monomial:
            kept = [((*m, atom), d) for m, d in terms]
            terms = kept + [(m, d * int(atom.low)) for m, d in terms if atom.low]
        for m, d in terms:
            shifted[m] += d
    total = shifted[()]
    for monomial, c in shifted.items():
        if monomial and c < 0:
            if any(math.isinf(x.high) for x in monomial):
                return -math.inf
            total += c * math.prod([int(x.high - x.low) for x in monomial])
    return total


def _interval(monomial: Monomial, c: int) -> tuple[float, float]:
    low: float = c
    high: float = c
    for atom in monomial:
        corners = [a and b and a * b for a in (low, high) for b in (atom.low, atom.high)]
        low, high = min(corners), max(corners)
        low, high = -math.inf if low < -(2**MAX_BITS) else low, high
        high = math.inf if high > 2**MAX_BITS else high
    return low, high


def upper_bound(p: Polynomial) -> float:
    return -lower_bound(scale(p, -1))


@_memoized
def is_nonnegative(p: Polynomial, eliminations: int = _MAX_ELIMINATIONS) -> bool:
    """Return True only if `p >= 0` for all sizes within the bounds.

    Where intervals do not show it, the outermost atom is replaced by what bounds it.
    """
    if example(p) < 0:
        return False
    if lower_bound(p) >= 0:
        return True
    candidates = [x for m, _ in p for x in m if x.operands or not math.isinf(x.high)]
    if not (eliminations and candidates):
        return False
    atom = max(candidates, key=_atom_order)
    proves = functools.partial(is_nonnegative, eliminations=eliminations - 1)
    if atom.kind in ("min", "max"):
        cases = [substitute(p, {atom: x}.get) for x in atom.operands]
        if all(map(proves, cases)):
            return True
    if (parts := linear_in(p, atom)) is None:
        return False
    slope, rest = parts
    rises = proves(slope)
    if not (rises or proves(scale(slope, -1))):
        return False
    if atom.kind == "variable":
        return proves(add(scale(slope, int(atom.low if rises else atom.high)), rest))
    if atom.kind != "//":
        return rises == (atom.kind == "max") and any(map(proves, cases))
    numerator, divisor = atom.operands
    slack = add(divisor, constant(-1))
    least = subtract(numerator, slack) if rises else numerator  # Of divisor * atom.
    return proves(slack) and proves(
        add(add(multiply(slope, least), multiply(rest, divisor)), slack)
    )


def quoted(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else repr(name)


@_memoized
def text(p: Polynomial) -> str:
    """Write the polynomial as a Python expression in the names of the dimensions."""
    parts = []
    for monomial, c in p:
        factors = []
        for atom in reversed(monomial):
            is_whole = not atom.operands and not atom.variable.offset
            if is_whole and c % atom.variable.step == 0:
                c //= atom.variable.step
                factors.append(quoted(atom.variable.name))
            elif atom.kind in ("min", "max"):
                factors.append(f"{atom.kind}({', '.join(map(text, atom.operands))})")
            else:
                quotient = _quotient_text(atom)
                factors.append(quotient if len(monomial) == c == 1 else f"({quotient})")
        if abs(c) != 1 or not factors:
            factors.insert(0, str(abs(c)))
        parts += ["-" if c < 0 else "+", " * ".join(factors)]
    if not parts:
        return "0"
    return ("-" if parts[0] == "-" else "") + " ".join(parts[1:])


def _quotient_text(atom: Atom) -> str:
    if not atom.operands:
        return f"{quoted(atom.variable.name)} // {atom.variable.step}"
    return " // ".join(f"({x})" if " " in x else x for x in map(text, atom.operands))
