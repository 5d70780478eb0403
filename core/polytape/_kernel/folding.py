"""Constant folding and algebraic identities for uint32 and bool ops of the kernel IR.

before:  h = 0 << n;  k = h | x;  c = x < 0;  y = select(c, a, k)
after:   y = x
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from polytape._base.dtypes import DType, bool_, int32, uint32
from polytape._kernel import ir
from polytape._kernel.builder import literal

_ONES = 2**32 - 1
_EVALUATE: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
}
_COMMUTATIVE = ("add", "multiply", "and", "or", "xor")
_SHIFTS = ("shift_left", "shift_right")
# The right operand that makes the result the left one, and the one that is itself the result.
_IDENTITY = {
    **dict.fromkeys(("add", "subtract", "or", "xor", *_SHIFTS), 0),
    **{"multiply": 1, "divide": 1, "and": _ONES},
}
_ABSORBING = {"multiply": 0, "and": 0, "or": _ONES}


def known(term: ir.Term) -> int | None:
    """Return a literal's bits as an unsigned integer, or None for any other term."""
    return int.from_bytes(term.bits, "little") if isinstance(term, ir.Literal) else None


def folded(op: str, dtype: DType, arguments: Sequence[ir.Term]) -> ir.Term | None:
    """Return an argument or a literal that equals the op's result, if there is one."""
    first, values = arguments[0], [known(term) for term in arguments]
    if op == "select":
        if values[0] is None and arguments[1] != arguments[2]:
            return None
        return arguments[1] if values[0] else arguments[2]
    if op == "cast" and {dtype, first.dtype} == {int32, uint32}:
        return ir.Literal(first.bits, dtype) if isinstance(first, ir.Literal) else None
    if first.dtype not in (uint32, bool_):
        return None
    mask = 1 if dtype == bool_ else _ONES
    if op in _EVALUATE and None not in values:
        return literal(_EVALUATE[op](*values) & mask, dtype)
    if len(arguments) != 2:
        return None

    (left, right), (left_value, right_value) = arguments, values
    if op in _COMMUTATIVE and left_value is not None:
        left, right, right_value = right, left, left_value
    if op in _IDENTITY and right_value == _IDENTITY[op] & mask:
        return left
    if op in _ABSORBING and right_value == _ABSORBING[op] & mask:
        return right
    if op in _SHIFTS and left_value == 0:
        return left
    if op == "less" and (right_value == 0 or left is right):
        return literal(0, bool_)
    return None
