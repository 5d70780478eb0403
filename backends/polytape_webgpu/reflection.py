"""Reads the declarations of a WGSL module, of which wgpu tells nothing. wgpu has validated it."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from polytape_webgpu import _wgsl_types as types
from polytape_webgpu._wgsl_types import Type

_ATTRIBUTE = r"@\s*(\w+)\s*(?:\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\))?\s*"
_DECLARATION = re.compile(
    rf"\s*(?P<attributes>(?:{_ATTRIBUTE})*)(?P<head>(?P<keyword>\w+)\s*(?:<(?P<space>[^>]*)>)?)"
    r"\s*(?P<name>\w+)\s*(?P<rest>.*)",
    re.DOTALL,
)
_MEMBER = re.compile(rf"(?P<attributes>(?:{_ATTRIBUTE})*)(?P<name>\w+)\s*:")
_SUFFIXES = {"f": "f32", "h": "f16", "i": "i32", "u": "u32"}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: a // b if isinstance(a + b, int) else a / b,
    ast.Mod: operator.mod,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Any] = {"u32": int, "i32": int, "f32": float, "min": min, "max": max}


class Declaration(NamedTuple):
    """`head` is where the keyword and its address space are. `rest` follows the name."""

    keyword: str
    name: str
    attributes: dict[str, str]
    space: tuple[str, ...]
    head: tuple[int, int]
    rest: str
    rest_start: int

    @property
    def type(self) -> str:
        return self.rest.partition("=")[0].strip(": \t\r\n")


class _Unknown(Exception):
    """A constant expression has more in it than plain arithmetic."""


class Module:
    """`constants` are the values of its overrides."""

    def __init__(self, source: str, constants: Mapping[str, Any]) -> None:
        self.declarations = {found.name: found for found in _declarations(source)}
        self._constants = constants

    def of(self, keyword: str, attribute: str | None = None) -> list[Declaration]:
        found = (d for d in self.declarations.values() if d.keyword == keyword)
        return [d for d in found if attribute is None or attribute in d.attributes]

    def reached(self, entry: str) -> set[str]:
        """The names that a function uses, itself or through others."""
        found, pending = {entry}, [entry]
        while pending:
            function = self.declarations[pending.pop()]
            if function.keyword == "fn":
                new = _free_names(function.rest) & self.declarations.keys() - found
                found |= new
                pending += new
        return found

    def integers(self, expressions: str) -> list[int] | None:
        """The values of a list with commas, or None if they cannot be worked out."""
        try:
            return [int(self._value(node)) for node in _parsed(expressions)]
        except _Unknown:
            return None

    def resolved(self, type: str) -> str:
        """A type without white space, and not by an alias."""
        found = self.declarations.get(type := "".join(type.split()))
        return self.resolved(found.rest.lstrip("=")) if found and found.keyword == "alias" else type

    def layout(self, type: str) -> Type | None:
        try:
            return self._layout(type)
        except _Unknown:
            return None

    def _layout(self, type: str) -> Type:
        name, _, inner = self.resolved(type).removesuffix(">").partition("<")
        if name in self.declarations:
            return self._struct(self.declarations[name].rest)
        if name == "atomic":
            return self._layout(inner.removesuffix(","))
        if name == "array":
            element, count = split_array(inner)
            return types.array(self._layout(element), self._integer(count))
        if shape := re.fullmatch(r"(?:vec|mat(\d)x)(\d)(\w?)", name):
            column = types.vector(
                self._layout(inner.removesuffix(",") or _SUFFIXES[shape[3]]), int(shape[2])
            )
            return types.matrix(column, int(shape[1])) if shape[1] else column
        if name not in types.SCALARS:
            raise _Unknown
        return types.scalar(name)

    def members(self, text: str) -> list[tuple[str, dict[str, str], str]]:
        """The name, attributes and type of a struct's members or a function's parameters."""
        starts = list(_MEMBER.finditer(text))
        ends = [*(member.start() for member in starts[1:]), None]
        return [
            (x["name"], _attributes(x["attributes"]), text[x.end() : end].strip("}, \t\r\n"))
            for x, end in zip(starts, ends, strict=False)
        ]

    def _struct(self, body: str) -> Type:
        fields = []
        for name, given, type in self.members(body):
            alignment, size = (self._integer(given.get(key, "")) for key in ("align", "size"))
            fields.append((name, self._layout(type), alignment, size))
        return types.struct(fields)

    def _integer(self, expression: str) -> int | None:
        return int(self._value(_parsed(expression)[0])) if expression else None

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as value):
                return value
            case ast.Name(id=name) if name in self._constants:
                return self._constants[name]
            case ast.Name(id=name) if name in self.declarations:
                return self._value(_parsed(self.declarations[name].rest.partition("=")[2])[0])
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(left), self._value(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(operand))
            case ast.Call(ast.Name(id=name), arguments) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(self._value, arguments))
        raise _Unknown


def without_comments(source: str) -> str:
    """Everything else stays where it is. WGSL's block comments nest."""
    pieces, position, depth = [], 0, 0
    while found := re.compile(r"/\*|\*/" if depth else r"/\*|//[^\n\r]*").search(source, position):
        text = source[position : found.start()]
        pieces += [_blank(text) if depth else text, _blank(found[0])]
        position, depth = found.end(), depth + {"/*": 1, "*/": -1}.get(found[0], 0)
    return "".join(pieces) + source[position:]


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _declarations(source: str) -> Iterator[Declaration]:
    text, start, depth = without_comments(source), 0, 0
    for mark in re.finditer(r"[{};]", text):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if not depth:
            found, start = _DECLARATION.fullmatch(text, start, mark.start()), mark.end()
            if found and found["keyword"] in ("var", "fn", "struct", "alias", "const", "override"):
                space = tuple(re.findall(r"\w+", found["space"] or ""))
                named = found["keyword"], found["name"], _attributes(found["attributes"])
                yield Declaration(
                    *named, space, found.span("head"), found["rest"], found.start("rest")
                )


def _attributes(text: str) -> dict[str, str]:
    return dict(re.findall(_ATTRIBUTE, text))


def _free_names(function: str) -> set[str]:
    """The names in a function's text that are not its parameters, variables or members."""
    signature, _, body = re.sub(_ATTRIBUTE, " ", function).partition("{")
    scopes, found = [set(re.findall(r"(\w+)\s*:", signature))], set()
    declared, parentheses = None, 0
    for token in re.finditer(r"\b(?:let|const|var)\b\s*(?:<[^>]*>)?\s*(\w+)|\.\s*\w+|\w+|\S", body):
        text = token[0]
        parentheses += {"(": 1, ")": -1}.get(text, 0)
        if token[1]:  # The variable of a `for` has a scope of its own, and is left to count.
            declared = None if parentheses else token[1]
        elif text == ";" and declared:
            scopes[-1].add(declared)
            declared = None
        elif text == "{":
            scopes.append(set())
        elif text == "}":
            scopes.pop()
        elif not any(text in scope for scope in scopes):
            found.add(text)
    return found


def split_array(arguments: str) -> tuple[str, str]:
    """An array's element type, and its count if it has one."""
    depth = 0
    for position, character in enumerate(arguments):
        depth += {"<": 1, ">": -1}.get(character, 0)
        if character == "," and not depth:
            return arguments[:position], arguments[position + 1 :].removesuffix(",")
    return arguments, ""


def _parsed(expressions: str) -> list[ast.expr]:
    plain = re.sub(r"\b(0[xX][0-9a-fA-F]+|[\d.]+)[uif]?\b", r"\1", expressions)
    try:
        found = ast.parse(f"[{plain}]", mode="eval").body
    except SyntaxError:
        raise _Unknown from None
    if not (isinstance(found, ast.List) and found.elts):
        raise _Unknown
    return found.elts
