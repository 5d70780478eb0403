"""Guards on sizes. A comparison that cannot be proved is decided at the example sizes, and kept.

    if x.shape[0] > 8: ...      with an example of 32    ->    True, and the guard `batch >= 9`

What was derived from the answers then holds for all sizes that pass the guards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, TypeVar

from polytape._base.symbolic import polynomials as poly
from polytape._base.symbolic.polynomials import Atom, Polynomial, Variable

T = TypeVar("T")

RELATIONS: dict[str, Callable[[int], bool]] = {
    ">=": lambda value: value >= 0,
    "==": lambda value: value == 0,
    "!=": lambda value: value != 0,
}

scope: ContextVar[Guards | None] = ContextVar("size_guards", default=None)


class Guard(NamedTuple):
    """The condition that `difference` stands in this relation to 0."""

    difference: Polynomial
    relation: str

    def holds(self, sizes: Mapping[str, int], known: dict[Any, Any]) -> bool:
        return RELATIONS[self.relation](poly.evaluate(self.difference, sizes, known))

    @property
    def is_proved(self) -> bool:
        if self.relation == ">=":
            return poly.is_nonnegative(self.difference)
        return not self.difference if self.relation == "==" else is_nonzero(self.difference)

    def __str__(self) -> str:
        left = tuple(term for term in self.difference if term[1] > 0)
        right = poly.subtract(left, self.difference)
        if poly.as_constant(left) is not None:
            return f"{poly.text(right)} {self.relation.replace('>', '<')} {poly.text(left)}"
        return f"{poly.text(left)} {self.relation} {poly.text(right)}"


def is_nonzero(p: Polynomial) -> bool:
    """Return True only if the polynomial is never 0."""
    sign = 1 if poly.example(p) > 0 else -1
    if poly.is_nonnegative(poly.add(poly.scale(p, sign), poly.constant(-1))):
        return True
    return poly.constant_term(p) % (math.gcd(*(c for m, c in p if m)) or 1) != 0


def _negation(p: Polynomial) -> Polynomial:
    """Return what is at least 0 exactly where `p` is not."""
    return poly.subtract(poly.constant(-1), p)


class NeedsValue(Exception):
    """The planner needs a dynamic size as a plain integer, so these dimensions must be fixed."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)
        super().__init__(f"it needs the value of {', '.join(sorted(self.names))}")


class Guards:
    """Collects the guards of the code that runs while it is `active`.

    Attributes:
        found: Each guard, and what `locate` returned when it was first needed.
    """

    def __init__(self, locate: Callable[[], Any] = lambda: None) -> None:
        self.found: dict[Guard, Any] = {}
        self.locate = locate

    @contextmanager
    def active(self) -> Iterator[Self]:
        token = scope.set(self)
        try:
            yield self
        finally:
            scope.reset(token)

    def simplify(self, p: Polynomial) -> Polynomial:
        """Apply the equalities that have been learned."""
        return p

    def infer(self, rule: Callable[..., T], *arguments: Any) -> T:
        """Call an op's shape inference."""
        return rule(*arguments)

    def _branch(self, guard: Guard) -> None:
        self.add(guard)

    def add(self, guard: Guard) -> None:
        if guard not in self.found and not guard.is_proved:
            self.found[guard] = self.locate()

    def is_nonnegative(self, p: Polynomial) -> bool:
        p = self.simplify(p)
        holds = poly.example(p) >= 0
        self._branch(Guard(p if holds else _negation(p), ">="))
        return holds

    def is_zero(self, p: Polynomial, *, in_core: Callable[[], bool]) -> bool:
        p = self.simplify(p)
        holds = poly.example(p) == 0
        if holds:
            self.assume_zero(p)
        else:
            self._branch(Guard(p if p[0][1] > 0 else poly.scale(p, -1), "!="))
        return holds

    def assume_zero(self, p: Polynomial) -> None:
        self.add(Guard(p, "=="))

    def value(self, p: Polynomial) -> int:
        """Return the example's value, and guard that it is the only one."""
        value = poly.example(p)
        self.assume_zero(self.simplify(poly.subtract(p, poly.constant(value))))
        return value

    def strongest(self) -> dict[Guard, Any]:
        """Return the guards. Of inequalities that differ by a constant, keep the tightest."""
        kept: dict[object, tuple[Guard, Any]] = {}
        for given, place in self.found.items():
            guard = Guard(self.simplify(given.difference), given.relation)
            if guard.is_proved:
                continue
            key: object = guard
            if guard.relation == ">=":
                key = tuple(term for term in guard.difference if term[0])
            offset = poly.constant_term(guard.difference)
            if key not in kept or offset < poly.constant_term(kept[key][0].difference):
                kept[key] = guard, place
        return dict(kept.values())


class PlanGuards(Guards):
    """The guards of a plan, which serves generic sizes.

    To the core's own code, two sizes are equal only if they are the same expression. It tests for
    equality to find shortcuts, so it takes its general path, and needs no guard.
    """

    def is_zero(self, p: Polynomial, *, in_core: Callable[[], bool]) -> bool:
        return not p if in_core() else super().is_zero(p, in_core=in_core)

    def value(self, p: Polynomial) -> int:
        raise NeedsValue(variable.name for variable in poly.variables(p))


class RecordingGuards(Guards):
    """The guards of a recording. Equations are solved, so that equal sizes become one expression.

        mask.shape[1] == past + 1         ->    total := past + 1
        (height // 2) * 2 == height       ->    height := 2 * (height // 2)

    Attributes:
        dimensions: The size of each dimension as it was declared, in order.
        fixed_at: Where each dimension that has only one value left was fixed.
    """

    def __init__(self, locate: Callable[[], Any]) -> None:
        super().__init__(locate)
        self.dimensions: dict[str, Polynomial] = {}
        self.fixed_at: dict[str, Any] = {}
        self._token = object()
        self._from_data: set[str] = set()
        self._replacements: dict[Atom, Polynomial] = {}
        self._simplified: dict[Polynomial, Polynomial] = {}
        self._finished: dict[Polynomial, Polynomial] = {}
        self._of_rule: list[Guard] | None = None

    def infer(self, rule: Callable[..., T], *arguments: Any) -> T:
        """Keep the rule's guards only if it raises, since commands are checked for each size."""
        outer, self._of_rule = self._of_rule, []
        try:
            return rule(*arguments)
        except Exception:
            for guard in self._of_rule:
                self.add(guard)
            raise
        finally:
            self._of_rule = outer

    def _branch(self, guard: Guard) -> None:
        (self.add if self._of_rule is None else self._of_rule.append)(guard)

    def declare(self, variable: Variable, *, from_data: bool = False) -> Polynomial:
        """Add a dimension. One that is read `from_data` is not known until the graph has run."""
        size = poly.dimension(variable._replace(recording=self._token))
        self.dimensions[variable.name] = size
        if from_data:
            self._from_data.add(variable.name)
        return size

    def simplify(self, p: Polynomial) -> Polynomial:
        if p not in self._simplified:
            found = poly.substitute(p, self._replacement)
            self._simplified[p] = p if found == p else self.simplify(found)
        return self._simplified[p]

    def finished(self, p: Polynomial) -> Polynomial:
        """Return the polynomial for a finished graph, whose variables belong to no recording."""

        def released(atom: Atom) -> Polynomial | None:
            return None if atom.operands else poly.unknown(atom.variable._replace(recording=None))

        if p not in self._finished:
            self._finished[p] = poly.substitute(self.simplify(p), released)
        return self._finished[p]

    def _replacement(self, atom: Atom) -> Polynomial | None:
        if not atom.operands and atom.variable.recording is not self._token:
            return poly.constant(atom.example)  # It has escaped from another recording.
        return self._replacements.get(atom)

    def _replace(self, atom: Atom, p: Polynomial) -> None:
        self._replacements[atom] = p
        self._simplified, self._finished = {}, {}
        for name, size in self.dimensions.items():
            if name not in self.fixed_at and poly.as_constant(self.simplify(size)) is not None:
                self.fixed_at[name] = self.locate()

    def assume_zero(self, p: Polynomial) -> None:
        while p := self.simplify(p):
            order = list(self.dimensions)
            unknowns = [x for x in poly.atoms(p) if not x.operands]
            unknowns.sort(key=lambda atom: -order.index(atom.variable.name))
            if unknowns[0].variable.name in self._from_data:
                del unknowns[1:]  # The others are needed before this one is known.
            if not (
                self._choose_extremum(p)
                or any(self._solve_linear(p, atom) for atom in unknowns)
                or any(self._solve_congruence(p, atom) for atom in unknowns)
            ):
                self._replace(unknowns[0], poly.constant(unknowns[0].example))

    def _choose_extremum(self, p: Polynomial) -> bool:
        """Replace an innermost minimum or maximum by the operand that it equals in the example."""
        extrema = [atom for atom in poly.atoms(p) if atom.kind in ("min", "max")]
        if not extrema:
            return False
        atom = extrema[-1]
        # At a tie, `min(length, 512)` is more likely to be `length` in other calls too.
        chosen, other = sorted(
            atom.operands,
            key=lambda x: (poly.example(x) != atom.example, poly.as_constant(x) is not None),
        )
        margin = poly.subtract(chosen, other)
        self.add(Guard(margin if atom.kind == "max" else poly.scale(margin, -1), ">="))
        self._replace(atom, chosen)
        return True

    def _solve_linear(self, p: Polynomial, atom: Atom) -> bool:
        parts = poly.linear_in(p, atom)
        if parts is None:
            return False
        solution, remainder = poly.divide(poly.scale(parts[1], -1), parts[0])
        # With a slope of 0, any value would solve it, so this asks for more than is needed.
        if remainder or poly.example(solution) != atom.example:
            return False
        self.add(Guard(poly.add(solution, poly.constant(-int(atom.low))), ">="))
        if not math.isinf(atom.high):
            self.add(Guard(poly.subtract(poly.constant(int(atom.high)), solution), ">="))
        self._replace(atom, solution)
        return True

    def _solve_congruence(self, p: Polynomial, atom: Atom) -> bool:
        """Keep the example's remainder modulo the divisors in `p`, if that makes `p` vanish."""
        divisors = [poly.as_constant(x.operands[1]) or 1 for x in poly.atoms(p) if x.kind == "//"]
        variable = atom.variable
        for modulus in sorted({math.lcm(*divisors), math.prod(divisors)} - {1}):
            step = variable.step * modulus
            coarser = poly.unknown(variable._replace(step=step, offset=variable.example % step))
            solution = poly.add(poly.scale(coarser, modulus), poly.constant(atom.example % modulus))
            if not poly.substitute(p, {atom: solution}.get):
                self._replace(atom, solution)
                return True
        return False
