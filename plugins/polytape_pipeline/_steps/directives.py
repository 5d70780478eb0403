"""Fills a WGSL template in: its directives, `${NAME}`, and parameters as typed constants.

A parameter reaches the source only as a literal that is written here, and never as its own text.
"""

from __future__ import annotations

import enum
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from polytape_pipeline._errors import ExpressionError, is_integer, is_number, plain, unknown
from polytape_webgpu.reflection import without_comments

DEEPEST = 32
LONGEST = 1 << 20  # Characters of a source, and again once its loops are unrolled.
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
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(slots=True)
class _Line:
    """Text, or a directive with its argument and its body. `#elif` and `#else` are `others`."""

    number: int
    word: str | None
    text: str
    body: list[_Line] = field(default_factory=list)
    others: list[_Line] = field(default_factory=list)

    def refuse(self, reason: str) -> NoReturn:
        raise ExpressionError(f"line {self.number} of the shader: {reason}")


class Template:
    def __init__(self, source: str) -> None:
        if len(source) > LONGEST:
            raise ExpressionError(f"a shader has at most {LONGEST:,} characters")
        self._lines = _nested(source.removeprefix("\ufeff").splitlines())

    def expanded(self, values: Mapping[str, Any]) -> str:
        """Lines keep their numbers, for the compiler's errors, up to the first loop."""
        expansion = _Expansion({name: plain(value) for name, value in values.items()})
        expansion.add(self._lines, {})
        return "\n".join(expansion.found)


def named_by(source: str, parameters: Collection[str]) -> list[str]:
    """All that it may use. A name in a condition or in `${}` need be no word, and a placeholder
    can end one, as in `weight${i}`.
    """
    placeholders = map(str.strip, _PLACEHOLDER.findall(source))
    names = {*re.findall(r"\w+", source), *re.findall(r"[-+\w.]+", source), *placeholders}
    starts = tuple(set(re.findall(r"(?<!\w)\w+(?=\$\{)", source)))
    return [name for name in parameters if name in names or name.startswith(starts)]


def with_constants(source: str, values: Mapping[str, Any]) -> str:
    """A `const` for each value that the source uses and does not declare itself."""
    code = without_comments(source)
    names = set(_USE.findall(code)) - set(_DECLARED.findall(_outermost(code)))
    lines, local = [source], {name for found in _LOCAL.findall(code) for name in found}
    for name in sorted(names & values.keys()):
        try:
            lines.append("const {}: {} = {};".format(name, *typed(name, values[name])))
        except ExpressionError:
            if name not in local:
                raise
    return "\n".join(lines)


def typed(name: str, value: Any) -> tuple[str, str]:
    """WGSL's type and literal. A space keeps a minus apart from one before it."""
    if isinstance(value := plain(value), enum.Enum):
        value = list(type(value)).index(value)
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, bool):
        return "bool", str(value).lower()
    if is_integer(value) and -(2**31) <= value < 2**32:
        return "i32" if value < 2**31 else "u32", " " * (value < 0) + str(int(value))
    if is_number(value) and abs(value) <= _LARGEST:
        text = repr(float(value))
        return "f32", " " * text.startswith("-") + text
    if isinstance(value, list | tuple) and value and all(map(is_number, value)):
        parts = [typed(name, x if abs(x) > _LARGEST else float(x))[1] for x in value]
        kind = f"vec{len(parts)}<f32>" if 2 <= len(parts) <= 4 else f"array<f32, {len(parts)}>"
        return kind, f"{kind}({', '.join(parts)})"
    raise ExpressionError(f"the parameter {name!r} is {value!r:.60}, which WGSL has no literal for")


def _outermost(code: str) -> str:
    depth, kept = 0, []
    for piece in re.split(r"([{}])", code):
        depth += (piece == "{") - (piece == "}")
        kept.append(" " if depth else piece)
    return "".join(kept)


def _nested(lines: Sequence[str]) -> list[_Line]:
    stack = [_Line(0, None, "")]
    for number, text in enumerate(lines, 1):
        directive, opened = _DIRECTIVE.fullmatch(text), stack[-1]
        word = directive and directive[1]
        line = _Line(number, word, directive[2].partition("//")[0].strip() if directive else text)
        last = (opened.others or [opened])[-1]
        if word in ("elif", "else"):
            if opened.word != "if" or last.word == "else":
                line.refuse(f"#{word} follows no #if or #elif")
            if word == "else" and without_comments(line.text).strip():
                line.refuse("#else takes no condition: write #elif")
            opened.others.append(line)
        elif word in _ENDS:
            if stack.pop().word != _ENDS[word]:
                line.refuse(f"#{word} closes no #{_ENDS[word]}")
        elif word in ("if", "for"):
            last.body.append(line)
            stack.append(line)
            if len(stack) > DEEPEST + 1:
                line.refuse(f"directives nest deeper than {DEEPEST}")
        else:
            line.word, line.text = None, text  # Any other is in a comment, or is for the compiler.
            last.body.append(line)
    if len(stack) > 1:
        stack[-1].refuse(f"#{stack[-1].word} has no #end{stack[-1].word}")
    return stack[0].body


class _Expansion:
    """All that it reads or adds counts towards the limit, which so bounds its time too."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.found: list[str] = []
        self._values, self._left = values, LONGEST + 1  # The last line has no line end.
        self._literals: dict[str, str] = {}

    def add(self, lines: Sequence[_Line], counters: dict[str, int]) -> None:
        for line in lines:
            if line.word is None:
                self.found += [""] * (line.number - 1 - len(self.found))
                self.found.append(self._filled(line, counters))
            elif line.word == "for":
                name, turns = self._loop(line, counters)
                for turn in range(turns):
                    self._spend(line, len(line.text))
                    self.add(line.body, counters | {name: turn})
            else:
                for branch in (line, *line.others):
                    if branch.word == "else" or self._holds(branch, counters):
                        self.add(branch.body, counters)
                        break

    def _spend(self, line: _Line, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            line.refuse(f"loops and values make it longer than {LONGEST:,} characters")

    def _filled(self, line: _Line, counters: Mapping[str, int]) -> str:
        def in_place_of(match: re.Match[str], text: str) -> str:
            self._spend(line, max(len(text) - len(match[0]), 0))
            return text

        def literal(match: re.Match[str]) -> str:
            name = match[1].strip()
            text = str(counters[name]) if name in counters else self._literal(line, name)
            return in_place_of(match, text)

        self._spend(line, len(line.text) + 1)
        code, slashes, comment = line.text.partition("//")
        code = _PLACEHOLDER.sub(literal, code)
        if counters and line.word != "for":
            code = _WORD.sub(lambda x: in_place_of(x, str(counters.get(x[0], x[0]))), code)
        return code + slashes + comment

    def _literal(self, line: _Line, name: str) -> str:
        if name not in self._values:
            line.refuse(unknown("parameter", name, self._values))
        if name not in self._literals:
            self._literals[name] = typed(name, self._values[name])[1]
        return self._literals[name]

    def _loop(self, line: _Line, counters: Mapping[str, int]) -> tuple[str, int]:
        if (loop := _LOOP.fullmatch(self._filled(line, counters))) is None:
            line.refuse("a loop is written '#for NAME in range(PARAMETER)'")
        turns = counters.get(loop[2], self._values.get(loop[2], _read(loop[2])))
        if not is_integer(turns):
            line.refuse(f"{loop[2]:.60} is no integer parameter")
        return loop[1], turns

    def _holds(self, line: _Line, counters: Mapping[str, int]) -> bool:
        """A name that is no parameter is false, and equal to nothing."""
        if (condition := _CONDITION.fullmatch(self._filled(line, counters).strip())) is None:
            line.refuse("a condition is NAME, or NAME and a comparison with a value")
        name, symbol, text = condition.groups()
        written = _read(name)
        left = self._values.get(name, None if isinstance(written, str) else written)
        if symbol is None:
            return isinstance(left, bool | int | float) and bool(left)
        right = _read(text)
        if isinstance(left, enum.Enum):
            left = left.name
        if is_number(left) and isinstance(right, str):
            right = self._values.get(text, right)
        if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
            return symbol == "!="
        if symbol not in ("==", "!=") and not (is_number(left) and is_number(right)):
            return False
        return _COMPARISONS[symbol](left, right)


def _read(text: str) -> Any:
    if number := _NUMBER.fullmatch(text):
        return float(text) if any(number.groups()) else int(text)
    return {"true": True, "false": False}.get(text, text.strip("\"'"))
