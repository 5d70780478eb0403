"""The WGSL preprocessor: `#if` and `#for` directives, `${NAME}`, and parameters as constants.

A parameter reaches the source only as a literal formatted here, never as its own text, so it cannot
inject code.
"""

from __future__ import annotations

import enum
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from polytape_pipeline._errors import (
    ExpressionError,
    is_integer,
    is_number,
    to_python,
    unknown_name,
)
from polytape_webgpu.reflection import without_comments

MAX_DEPTH = 32
MAX_LENGTH = 1 << 20  # The limit in characters, both before and after expansion.
_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,40}(\.[0-9]*)?|(\.[0-9]+))([eE][-+]?[0-9]+)?")
_DIRECTIVE = re.compile(r"\s*#\s*(\w*)(.*)")
_LOOP = re.compile(r"((?!\d)\w+)\s+in\s+range\(\s*(-?\w+)\s*\)")
_CONDITION = re.compile(r"([-+\w.]+)\s*(?:(==|!=|>=|<=|>|<)\s*([-+\w.]+|'[^']*'|\"[^\"]*\"))?")
_PLACEHOLDER = re.compile(r"\$\{([^{}]*)\}")
_USE = re.compile(r"(?<![\w.@])[A-Za-z_]\w*\b(?!\s*[(:])|(?<=case )\w+")
_DECLARED = re.compile(r"\b(?:const|override|fn|struct|alias|var\s*<[^<>]*>|var)\s*\b(\w+)")
_LOCAL = re.compile(r"\b(?:let|var|const)\s+(\w+)|\b(\w+)\s*:")
_WORD = re.compile(r"(?<![\w.])\w+")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
}
_ENDS = {"endif": "if", "endfor": "for"}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(slots=True)
class _Line:
    """A line of text, or a directive with its body. `others` holds `#elif` and `#else` branches."""

    number: int
    word: str | None
    text: str
    body: list[_Line] = field(default_factory=list)
    others: list[_Line] = field(default_factory=list)

    def fail(self, reason: str) -> NoReturn:
        raise ExpressionError(f"line {self.number} of the shader: {reason}")


class Template:
    """A shader source, parsed into a tree of directives."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_LENGTH:
            raise ExpressionError(f"a shader may have at most {MAX_LENGTH:,} characters")
        self._lines = _parse_lines(source.removeprefix("\ufeff").splitlines())

    def expanded(self, values: Mapping[str, Any]) -> str:
        """Expand the directives. Line numbers are kept up to the first loop, for error messages."""
        expansion = _Expansion({name: to_python(value) for name, value in values.items()})
        expansion.add(self._lines, {})
        return "\n".join(expansion.found)


def referenced_parameters(source: str, parameters: Collection[str]) -> list[str]:
    """Return the parameters that the source may use, erring on the side of too many.

    A name in a condition or in `${}` need not be an identifier, and a placeholder can complete a
    name, as in `weight${i}`.
    """
    placeholders = map(str.strip, _PLACEHOLDER.findall(source))
    names = {*re.findall(r"\w+", source), *re.findall(r"[-+\w.]+", source), *placeholders}
    starts = tuple(set(re.findall(r"(?<!\w)\w+(?=\$\{)", source)))
    return [name for name in parameters if name in names or name.startswith(starts)]


def with_constants(source: str, values: Mapping[str, Any]) -> str:
    """Append a `const` declaration for each value that the source uses but does not declare."""
    code = without_comments(source)
    names = set(_USE.findall(code)) - set(_DECLARED.findall(_module_scope(code)))
    lines, local = [source], {name for found in _LOCAL.findall(code) for name in found}
    for name in sorted(names & values.keys()):
        try:
            lines.append("const {}: {} = {};".format(name, *wgsl_literal(name, values[name])))
        except ExpressionError:
            if name not in local:
                raise
    return "\n".join(lines)


def wgsl_literal(name: str, value: Any) -> tuple[str, str]:
    """Return a value's WGSL type and literal. A negative one starts with a space, to avoid `--`."""
    value = to_python(value)
    if isinstance(value, enum.Enum):
        value = list(type(value)).index(value)
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, bool):
        return "bool", str(value).lower()
    if is_integer(value) and -(2**31) <= value < 2**32:
        return "i32" if value < 2**31 else "u32", f" {int(value)}" if value < 0 else str(int(value))
    if is_number(value) and abs(value) <= _FLOAT32_MAX:
        text = repr(float(value))
        return "f32", f" {text}" if text.startswith("-") else text
    if isinstance(value, list | tuple) and value and all(map(is_number, value)):
        parts = [wgsl_literal(name, x if abs(x) > _FLOAT32_MAX else float(x))[1] for x in value]
        kind = f"vec{len(parts)}<f32>" if 2 <= len(parts) <= 4 else f"array<f32, {len(parts)}>"
        return kind, f"{kind}({', '.join(parts)})"
    raise ExpressionError(f"the parameter {name!r} is {value!r:.60}, for which WGSL has no literal")


def _module_scope(code: str) -> str:
    depth, kept = 0, []
    for piece in re.split(r"([{}])", code):
        depth += (piece == "{") - (piece == "}")
        kept.append(" " if depth else piece)
    return "".join(kept)


def _parse_lines(lines: Sequence[str]) -> list[_Line]:
    stack = [_Line(0, None, "")]
    for number, text in enumerate(lines, 1):
        directive, opened = _DIRECTIVE.fullmatch(text), stack[-1]
        word = directive and directive[1]
        line = _Line(number, word, directive[2].partition("//")[0].strip() if directive else text)
        last = (opened.others or [opened])[-1]
        if word in ("elif", "else"):
            if opened.word != "if" or last.word == "else":
                line.fail(f"#{word} has no matching #if or #elif")
            if word == "else" and without_comments(line.text).strip():
                line.fail("#else takes no condition: write #elif")
            opened.others.append(line)
        elif word in _ENDS:
            if stack.pop().word != _ENDS[word]:
                line.fail(f"#{word} has no matching #{_ENDS[word]}")
        elif word in ("if", "for"):
            last.body.append(line)
            stack.append(line)
            if len(stack) > MAX_DEPTH + 1:
                line.fail(f"directives nest deeper than {MAX_DEPTH}")
        else:
            # Any other `#` line is in a comment, or is left for the compiler.
            line.word, line.text = None, text
            last.body.append(line)
    if len(stack) > 1:
        stack[-1].fail(f"#{stack[-1].word} has no #end{stack[-1].word}")
    return stack[0].body


class _Expansion:
    """One expansion of a template.

    Every character read or written counts toward the size limit, which therefore bounds the running
    time too.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.found: list[str] = []
        self._values, self._left = values, MAX_LENGTH + 1  # The last line has no newline.
        self._literals: dict[str, str] = {}

    def add(self, lines: Sequence[_Line], counters: dict[str, int]) -> None:
        for line in lines:
            if line.word is None:
                self.found += [""] * (line.number - 1 - len(self.found))
                self.found.append(self._substitute(line, counters))
            elif line.word == "for":
                name, iterations = self._loop(line, counters)
                for iteration in range(iterations):
                    self._spend(line, len(line.text))
                    self.add(line.body, counters | {name: iteration})
            else:
                for branch in (line, *line.others):
                    if branch.word == "else" or self._evaluate_condition(branch, counters):
                        self.add(branch.body, counters)
                        break

    def _spend(self, line: _Line, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            line.fail(f"the expanded shader is longer than {MAX_LENGTH:,} characters")

    def _substitute(self, line: _Line, counters: Mapping[str, int]) -> str:
        def replacement(match: re.Match[str], text: str) -> str:
            self._spend(line, max(len(text) - len(match[0]), 0))
            return text

        def literal(match: re.Match[str]) -> str:
            name = match[1].strip()
            text = str(counters[name]) if name in counters else self._literal(line, name)
            return replacement(match, text)

        self._spend(line, len(line.text) + 1)
        code, slashes, comment = line.text.partition("//")
        code = _PLACEHOLDER.sub(literal, code)
        if counters and line.word != "for":
            code = _WORD.sub(lambda x: replacement(x, str(counters.get(x[0], x[0]))), code)
        return code + slashes + comment

    def _literal(self, line: _Line, name: str) -> str:
        if name not in self._values:
            line.fail(unknown_name("parameter", name, self._values))
        if name not in self._literals:
            self._literals[name] = wgsl_literal(name, self._values[name])[1]
        return self._literals[name]

    def _loop(self, line: _Line, counters: Mapping[str, int]) -> tuple[str, int]:
        loop = _LOOP.fullmatch(self._substitute(line, counters))
        if loop is None:
            line.fail("a loop must have the form '#for NAME in range(PARAMETER)'")
        iterations = counters.get(loop[2], self._values.get(loop[2], _parse_literal(loop[2])))
        if not is_integer(iterations):
            line.fail(f"{loop[2]:.60} is not an integer parameter")
        return loop[1], iterations

    def _evaluate_condition(self, line: _Line, counters: Mapping[str, int]) -> bool:
        """Evaluate a condition. A name that is not a parameter is false, and equals nothing."""
        condition = _CONDITION.fullmatch(self._substitute(line, counters).strip())
        if condition is None:
            line.fail("a condition must be NAME, or a comparison of NAME with a value")
        name, symbol, text = condition.groups()
        written = _parse_literal(name)
        left = self._values.get(name, None if isinstance(written, str) else written)
        if symbol is None:
            return isinstance(left, bool | int | float) and bool(left)
        right = _parse_literal(text)
        if isinstance(left, enum.Enum):
            left = left.name
        if is_number(left) and isinstance(right, str):
            right = self._values.get(text, right)
        if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
            return symbol == "!="
        if symbol not in ("==", "!=") and not (is_number(left) and is_number(right)):
            return False
        return _COMPARISONS[symbol](left, right)


def _parse_literal(text: str) -> Any:
    if number := _NUMBER.fullmatch(text):
        return float(text) if any(number.groups()) else int(text)
    return {"true": True, "false": False}.get(text, text.strip("\"'"))
