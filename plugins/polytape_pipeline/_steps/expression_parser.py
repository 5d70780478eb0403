"""Parses an expression into postfix order. The text is never evaluated as Python."""

from __future__ import annotations

import re
from typing import NamedTuple, NoReturn

from polytape_pipeline._errors import ExpressionError, suggestion

MAX_DEPTH = 64
MAX_LENGTH = 20_000  # Characters.
_LEVELS = (("||",), ("&&",), ("==", "!="), ("<", "<=", ">", ">="), ("+", "-"), ("*", "/", "%"))
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols}
FUNCTIONS = {
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "sqrt", "exp", "log"), 1),
    **dict.fromkeys(("abs", "floor", "ceil", "round", "sign", "fract"), 1),
    **dict.fromkeys(("atan2", "pow", "min", "max"), 2),
    "clamp": 3,
}
_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<name>[A-Za-z_][A-Za-z0-9_]*)|(?P<symbol>\|\||&&|[=!<>]=|\*\*|\S)"
)


class Apply(NamedTuple):
    """An operator or a function, applied to the top `operands` values of the stack."""

    name: str
    operands: int


Postfix = list[float | str | Apply]


def parse(text: str) -> Postfix:
    """Return the expression's numbers, names and operators in postfix order."""
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"an expression may have at most {MAX_LENGTH:,} characters")
    parser = _Parser(text)
    parser.conditional()
    parser.expect("", "an operator")
    return parser.found


def names_in(postfix: Postfix) -> list[str]:
    return list(dict.fromkeys(item for item in postfix if isinstance(item, str)))


class _Parser:
    def __init__(self, text: str) -> None:
        self.found: Postfix = []
        self._text, self._tokens, self._depth = text, _TOKEN.finditer(text), 0
        self._advance()

    def conditional(self) -> None:
        """Parse a conditional. The right-associative `a ? b : c ? d : e` needs no recursion."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            self._fail(f"the expression nests deeper than {MAX_DEPTH} levels")
        conditionals = 0
        self._binary()
        while self._take("?"):
            self.conditional()
            self.expect(":", "':'")
            self._binary()
            conditionals += 1
        self.found += [Apply("?", 3)] * conditionals
        self._depth -= 1

    def expect(self, symbol: str, expected: str) -> None:
        if not self._take(symbol):
            self._unexpected(expected)

    def _binary(self) -> None:
        """Parse binary operators by shunting-yard, which recurses less than a call per level."""
        operators: list[Apply] = []
        while True:
            self._unary()
            level = _PRECEDENCE.get(self._token, -1)
            while operators and _PRECEDENCE[operators[-1].name] >= level:
                self.found.append(operators.pop())
            if level < 0:
                return
            operators.append(Apply(self._token, 2))
            self._advance()

    def _unary(self) -> None:
        prefixes = []
        while self._token in ("-", "!"):
            prefixes.append(Apply("negative" if self._token == "-" else "!", 1))
            self._advance()
        self._operand()
        self.found += reversed(prefixes)

    def _operand(self) -> None:
        kind, token, start = self._kind, self._token, self._start
        if self._take("("):
            self.conditional()
            return self.expect(")", "')'")
        if kind not in ("number", "name"):
            self._unexpected("a number, a name or '('")
        self._advance()
        if kind == "name" and self._take("("):
            return self._call(token, start)
        self.found.append(float(token) if kind == "number" else token)

    def _call(self, name: str, start: int) -> None:
        if name not in FUNCTIONS:
            self._fail(f"unknown function {name!r:.60} ({suggestion(name, FUNCTIONS)})", start)
        operands = 0
        while self._take(",") if operands else self._token != ")":
            self.conditional()
            operands += 1
        self.expect(")", "',' or ')'")
        if operands != FUNCTIONS[name]:
            self._fail(f"{name} takes {FUNCTIONS[name]} arguments, not {operands}", start)
        self.found.append(Apply(name, operands))

    def _advance(self) -> None:
        match = next(self._tokens, None)
        self._kind, self._token = (match.lastgroup, match[0]) if match else (None, "")
        self._start = match.start() if match else len(self._text)

    def _take(self, symbol: str) -> bool:
        is_next = self._token == symbol
        if is_next:
            self._advance()
        return is_next

    def _unexpected(self, expected: str) -> NoReturn:
        advice = ": use pow(a, b)" if self._token in ("**", "^") else ""
        found = f"found {self._token!r:.60}" if self._token else "the expression ends"
        self._fail(f"expected {expected}, but {found}{advice}")

    def _fail(self, reason: str, start: int | None = None) -> NoReturn:
        column = 1 + (self._start if start is None else start)
        raise ExpressionError(f"at column {column} of {self._text[:80]!r:.80}, {reason}")
