"""Evaluates WGSL's constant expressions, as long as they are plain arithmetic."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

Number = int | float


class Unknown(Exception):
    """The expression is not plain arithmetic, so its value is unknown."""


def _quotient(a: Number, b: Number) -> Number:
    """WGSL rounds towards zero, where Python rounds down."""
    if isinstance(a + b, float):
        return a / b
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda a, b: a - b * math.trunc(_quotient(a, b)),
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Any] = {"u32": int, "i32": int, "f32": float, "min": min, "max": max}
_LITERAL = re.compile(
    r"(?<![\w.])(?:(0[xX][0-9a-fA-F]++|[0-9]++)[ui]?|(\.?[0-9][0-9.]*+)[fh]?)(?![\w.])"
)
_PLAIN = re.compile(
    r"(?:[-+*/%<>&|(),\s]|[^\W\d]\w*+|(?:0[xX][0-9a-fA-F]++|[0-9.]++(?:[eE][-+]?[0-9]++)?)(?!\w))*+"
)


def values(
    expressions: str, value_of: Callable[[str, int], Number], depth_left: int
) -> list[Number]:
    """Evaluate a comma-separated list. Expressions and names may nest `depth_left` deep."""

    def value(node: ast.expr, depth_left: int) -> Number:
        if not depth_left:
            raise Unknown
        match node:
            case ast.Constant(value=int() | float() as found):
                pass
            case ast.Name(id=name):
                found = value_of(name, depth_left - 1)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                found = _OPERATORS[type(op)](
                    value(left, depth_left - 1), value(right, depth_left - 1)
                )
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                found = _OPERATORS[type(op)](value(operand, depth_left - 1))
            case ast.Call(ast.Name(id=name), arguments) if name in _FUNCTIONS:
                found = _FUNCTIONS[name](*[value(x, depth_left - 1) for x in arguments])
            case _:
                raise Unknown
        if not abs(found) < 2**64:
            raise Unknown
        return found

    try:
        return [value(node, depth_left) for node in _parsed(expressions)]
    except (ArithmeticError, TypeError, ValueError):
        raise Unknown from None


def _python_literal(match: re.Match[str]) -> str:
    integer, real = match.groups()
    if integer:
        return integer
    return real if "." in real else f"{real}."


def _parsed(expressions: str) -> list[ast.expr]:
    """Parse with Python's parser. The syntax is the same, except for the suffixes of numbers."""
    plain = _LITERAL.sub(_python_literal, expressions)
    if not _PLAIN.fullmatch(plain):  # Python would warn about some other input, such as `1if`.
        raise Unknown
    try:
        found = ast.parse(f"[{plain}]", mode="eval").body
    except (SyntaxError, MemoryError, RecursionError):  # Deep nesting raises the last two.
        raise Unknown from None
    if not (isinstance(found, ast.List) and found.elts):
        raise Unknown
    return found.elts
