"""Parses an expression into postfix order. Nothing of it is ever run as Python."""

from __future__ import annotations

import re
from typing import NamedTuple, NoReturn

from polytape_pipeline._errors import ExpressionError, hint

DEEPEST = 64
LONGEST = 20_000  # Characters.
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
    """An operator or a function, on so many of the values before it."""

    name: str
    operands: int


Postfix = list[float | str | Apply]


def parse(text: str) -> Postfix:
    """Numbers, names, and what is applied to them."""
    if len(text) > LONGEST:
        raise ExpressionError(f"an expression has at most {LONGEST:,} characters")
    parser = _Parser(text)
    parser.choice()
    parser.expect("", "an operator")
    return parser.found


def names_in(postfix: Postfix) -> list[str]:
    return list(dict.fromkeys(item for item in postfix if isinstance(item, str)))


class _Parser:
    def __init__(self, text: str) -> None:
        self.found: Postfix = []
        self._text, self._tokens, self._depth = text, _TOKEN.finditer(text), 0
        self._advance()

    def choice(self) -> None:
        """`a ? b : c ? d : e` groups to the right, and is read with no recursion."""
        self._depth += 1
        if self._depth > DEEPEST:
            self._refuse(f"it nests deeper than {DEEPEST}")
        choices = 0
        self._binary()
        while self._take("?"):
            self.choice()
            self.expect(":", "':'")
            self._binary()
            choices += 1
        self.found += [Apply("?", 3)] * choices
        self._depth -= 1

    def expect(self, symbol: str, wanted: str) -> None:
        if not self._take(symbol):
            self._unexpected(wanted)

    def _binary(self) -> None:
        """With a stack and not a call for each precedence, which would triple the depth."""
        waiting: list[Apply] = []
        while True:
            self._unary()
            level = _PRECEDENCE.get(self._token, -1)
            while waiting and _PRECEDENCE[waiting[-1].name] >= level:
                self.found.append(waiting.pop())
            if level < 0:
                return
            waiting.append(Apply(self._token, 2))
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
            self.choice()
            return self.expect(")", "')'")
        if kind not in ("number", "name"):
            self._unexpected("a number, a name or '('")
        self._advance()
        if kind == "name" and self._take("("):
            return self._call(token, start)
        self.found.append(float(token) if kind == "number" else token)

    def _call(self, name: str, start: int) -> None:
        if name not in FUNCTIONS:
            self._refuse(f"no function is called {name!r:.60} ({hint(name, FUNCTIONS)})", start)
        operands = 0
        while self._take(",") if operands else self._token != ")":
            self.choice()
            operands += 1
        self.expect(")", "',' or ')'")
        if operands != FUNCTIONS[name]:
            self._refuse(f"{name} takes {FUNCTIONS[name]} arguments, not {operands}", start)
        self.found.append(Apply(name, operands))

    def _advance(self) -> None:
        match = next(self._tokens, None)
        self._kind, self._token = (match.lastgroup, match[0]) if match else (None, "")
        self._start = match.start() if match else len(self._text)

    def _take(self, symbol: str) -> bool:
        if is_next := self._token == symbol:
            self._advance()
        return is_next

    def _unexpected(self, wanted: str) -> NoReturn:
        advice = ": use pow(a, b)" * (self._token in ("**", "^"))
        found = f"has {self._token!r:.60}" if self._token else "ends"
        self._refuse(f"it needs {wanted}, and {found}{advice}")

    def _refuse(self, reason: str, start: int | None = None) -> NoReturn:
        column = 1 + (self._start if start is None else start)
        raise ExpressionError(f"at column {column} of {self._text[:80]!r:.80}, {reason}")
