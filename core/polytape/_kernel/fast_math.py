"""Guards against fast math: hides how an operand was computed, so that no rewrite spans two ops.

    before:  a + (1 - m) * -1e9         which a compiler may turn into (a - 1e9) + m * 1e9
    after:   a + keep(1 - m) * -1e9

A guard also stops a compiler from assuming that a computed value is no NaN. It costs an
instruction, so the rewrites that every device is allowed get none: fusing a product with an
addition, and reordering the terms of a reduction.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto

from polytape._kernel import ir

_MOVES = ("copy", "select", "shuffle_xor")
_ADDITIONS = ("add", "subtract")


class _Origin(Enum):
    PRODUCT = auto()
    PARTIAL_SUM = auto()  # Or a variable, or another thread's value, which may hold one.
    OTHER = auto()


class Guards:
    """Decides which operands need a guard. A loaded value, a literal and a guarded one need none.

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
        if op == "keep" or op in _MOVES:
            return arguments
        if op == "fma":  # Its last operand is an accumulator.
            return (*map(self._guarded, arguments[:2]), arguments[2])
        if op not in _ADDITIONS:
            return tuple(map(self._guarded, arguments))
        if self.any_order:
            return tuple(self._guarded(x) if self._is(x, _Origin.OTHER) else x for x in arguments)
        # One product can be fused, unless the other operand is its factor and could be taken out.
        a, b = arguments
        if self._can_fuse(b, a):
            return self._guarded(a), b
        if self._can_fuse(a, b):
            return a, self._guarded(b)
        return self._guarded(a), self._guarded(b)

    def note(self, let: ir.Let) -> None:
        """Record where a value comes from."""
        target, op, arguments = let.target, let.op, let.arguments
        if op == "keep" or target.dtype.kind != "f" or all(x.dtype.kind != "f" for x in arguments):
            return
        origin = _Origin.OTHER
        is_sum = op == "fma" or (op in _ADDITIONS and self.any_order)
        may_be_sum = op in _MOVES and not any(self._is(x, _Origin.OTHER) for x in arguments)
        if op == "multiply":
            origin, self._factors[target] = _Origin.PRODUCT, arguments
        elif is_sum or may_be_sum:
            origin = _Origin.PARTIAL_SUM
        self._origins[target] = origin

    def _can_fuse(self, product: ir.Term, addend: ir.Term) -> bool:
        if not self._is(product, _Origin.PRODUCT) or product is addend:
            return False
        return self._guarded(addend) not in self._factors[product]

    def _is(self, term: ir.Term, origin: _Origin) -> bool:
        return self._origins.get(term) is origin

    def _guarded(self, term: ir.Term) -> ir.Term:
        return self._keep(term) if term in self._origins else term
