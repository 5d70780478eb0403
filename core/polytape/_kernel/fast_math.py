"""Guards against fast math: hides how an operand was computed, so that no rewrite spans two ops.

    before:  a + (1 - m) * -1e9         which a compiler may turn into (a - 1e9) + m * 1e9
    after:   a + keep(1 - m) * -1e9

A guard costs an instruction, so the rewrites that every device is allowed get none: fusing a
product with an addition, and reordering the terms of a reduction. A guard also stops a compiler
from assuming that a value is no NaN. The dialect's own `isnan` has to do that for itself.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Flag, auto

from polytape._kernel import ir


class _Origin(Flag):
    """What a compiler can see of a float. It sees nothing of a loaded or a guarded one."""

    CHOICE = auto()  # One of several such values, exactly.
    PRODUCT = auto()
    FUNCTION = auto()
    PARTIAL_SUM = auto()  # Or a variable, or another thread's value, which may hold one.
    OTHER = auto()


_NONE, _ALL, _COMPUTED = _Origin(0), ~_Origin(0), ~_Origin.CHOICE
_ADDITIONS = ("add", "subtract")
_FUNCTIONS = ("exp", "log", "log1p", "log2", "log10", "sin", "cos", "tanh", "erf", "fast_exp2")
# These do not round, so their result is as visible as their operands.
_EXACT = ("select", "maximum", "minimum", "negate", "abs", "copy", "shuffle_xor")
# The origins of the operands that each op guards. Any op that is missing guards all.
_GUARDED = {
    **dict.fromkeys((*_EXACT, "isnan", "keep"), _NONE),
    **dict.fromkeys(("exp", "fast_exp2", "tanh", "erf"), _Origin.FUNCTION),
    **dict.fromkeys((*_ADDITIONS, "multiply", "fma", "less", "less_equal", "equal"), _COMPUTED),
}
# The origins with which one operand may stay visible. With two, a compiler could factorize.
_ONE_VISIBLE = {
    **dict.fromkeys(_ADDITIONS, _Origin.PRODUCT | _Origin.FUNCTION),
    **dict.fromkeys(("multiply", "fma"), _Origin.FUNCTION),
}


class Guards:
    """Decides which operands of a kernel body need a guard.

    Attributes:
        any_order: Whether additions are now those of a reduction.
    """

    def __init__(self, keep: Callable[[ir.Term], ir.Term]) -> None:
        self.any_order = False
        self._keep = keep
        self._origins: dict[ir.Term, _Origin] = {}
        self._factors: dict[ir.Term, tuple[ir.Term, ...]] = {}

    def operands(self, op: str, arguments: tuple[ir.Term, ...]) -> tuple[ir.Term, ...]:
        """Return an op's arguments, each replaced by its guarded form if it needs one."""
        # Most ops have no visible operand, apart from an accumulator.
        if self._origins.keys().isdisjoint(arguments[:2] if op == "fma" else arguments):
            return arguments
        if op in _ADDITIONS and self.any_order:
            return tuple(self._term_of_reduction(x) for x in arguments)
        origins = _GUARDED.get(op, _ALL)
        if op not in _ONE_VISIBLE:
            return tuple(self._guarded(x, origins) for x in arguments)
        a, b, *accumulator = arguments
        if self._may_stay_visible(op, b, a):
            return self._guarded(a, origins), b, *accumulator
        if self._may_stay_visible(op, a, b):
            return a, self._guarded(b, origins), *accumulator
        return self._guarded(a, origins), self._guarded(b, origins), *accumulator

    def note(self, let: ir.Let) -> None:
        """Record where a value comes from."""
        if let.op != "keep" and let.target.dtype.kind == "f":
            for x in let.arguments:
                if x.dtype.kind == "f":
                    self._origins[let.target] = self._origin_of(let)
                    break
        if let.op == "multiply":
            self._factors[let.target] = let.arguments

    def _origin_of(self, let: ir.Let) -> _Origin:
        if let.op == "multiply":
            return _Origin.PRODUCT
        if let.op in _FUNCTIONS:
            return _Origin.FUNCTION
        if let.op == "fma" or (let.op in _ADDITIONS and self.any_order):
            return _Origin.PARTIAL_SUM
        if let.op not in _EXACT or any(self._has(x, _Origin.OTHER) for x in let.arguments):
            return _Origin.OTHER
        is_computed = any(self._has(x, _COMPUTED) for x in let.arguments)
        if is_computed or let.op in ("copy", "shuffle_xor"):
            return _Origin.PARTIAL_SUM
        return _Origin.CHOICE

    def _term_of_reduction(self, term: ir.Term) -> ir.Term:
        # A constant that scales every term could be taken out of the sum, which may then overflow.
        is_scaled = any(isinstance(x, ir.Literal) for x in self._factors.get(term, ()))
        return self._guarded(term, _COMPUTED if is_scaled else _Origin.OTHER)

    def _may_stay_visible(self, op: str, term: ir.Term, other: ir.Term) -> bool:
        if term is other or not self._has(term, _ONE_VISIBLE[op]):
            return False
        # In `x * y + x`, the common factor could be taken out.
        return self._guarded(other, _COMPUTED) not in self._factors.get(term, ())

    def _has(self, term: ir.Term, origins: _Origin) -> bool:
        return term in self._origins and self._origins[term] in origins

    def _guarded(self, term: ir.Term, origins: _Origin) -> ir.Term:
        return self._keep(term) if self._has(term, origins) else term
