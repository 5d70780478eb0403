"""Parses the declarations of a WGSL module, since wgpu has no reflection.

wgpu validates the source. For an invalid source this module may give any answer, but must not hang.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from polytape import CompileError
from polytape_webgpu import _arithmetic, _wgsl_types
from polytape_webgpu._arithmetic import Unknown
from polytape_webgpu._wgsl_types import Type
from polytape_webgpu.reflection import without_comments

MAX_DEPTH = 100  # The nesting of types, and the length of a chain of aliases or constants.
MAX_PARTS = 16384  # The members and element types of all variables, counting each occurrence.

_ATTRIBUTE = r"@\s*+(\w++)\s*+(?:\(((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+)\))?\s*+"
_DECLARATION = re.compile(
    rf"\s*+(?P<attributes>(?:{_ATTRIBUTE})*)(?P<head>(?P<keyword>\w++)\s*+(?:<(?P<space>[^>]*)>)?)"
    r"\s*+(?P<name>\w++)\s*+(?P<rest>.*)",
    re.DOTALL,
)
# This also matches attributes with no member after them, so that they are not scanned again.
_MEMBER = re.compile(rf"(?P<attributes>(?:{_ATTRIBUTE})*)(?:\b(?P<name>\w++)\s*+:)?")
_TOKEN = re.compile(r"\b(?:let|const|var)\b\s*+(?:<[^>]*>)?\s*(\w+)|\.\s*\w+|\w+|\S")
_SUFFIXES = {"f": "f32", "h": "f16", "i": "i32", "u": "u32"}


class Member(NamedTuple):
    """A member of a struct, or a parameter of a function."""

    name: str
    attributes: dict[str, str]
    type: str


class Declaration(NamedTuple):
    """A top-level declaration.

    `head` is the span of the keyword and its address space, and `rest` is the text after the name.
    """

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


class ResolvedType(NamedTuple):
    """A type with aliases resolved: its name, and its template arguments or its members."""

    text: str
    name: str
    element: str
    length: str
    members: list[Member]


class Module:
    """The declarations of a source. `constants` are the values of its overrides."""

    def __init__(self, source: str, constants: Mapping[str, Any]) -> None:
        self.declarations = {found.name: found for found in _declarations(source)}
        self._constants, self._parts = constants, 0
        self._values: dict[str, _arithmetic.Number] = {}
        self._resolved: dict[str, ResolvedType] = {}
        self._integers: dict[str, int] = {}

    def of(self, keyword: str, attribute: str | None = None) -> list[Declaration]:
        """Return the declarations with this keyword and, if it is given, this attribute."""
        found = (d for d in self.declarations.values() if d.keyword == keyword)
        return [d for d in found if attribute is None or attribute in d.attributes]

    def reached(self, entry: str) -> set[str]:
        """Return the names that a function uses, directly or through other functions."""
        found, pending = {entry}, [entry]
        while pending:
            function = self.declarations[pending.pop()]
            if function.keyword == "fn":
                new = _free_names(function.rest) & self.declarations.keys() - found
                found |= new
                pending += new
        return found

    def integers(self, expressions: str) -> list[int] | None:
        """Evaluate a comma-separated list, or return None if that is not possible."""
        try:
            return [int(x) for x in _arithmetic.values(expressions, self._value, MAX_DEPTH)]
        except Unknown:
            return None

    def resolve(self, type: str, depth: int = 0) -> ResolvedType:
        """Resolve a type. Every traversal calls this for each part, which enforces the limits."""
        self._parts += 1
        if depth > MAX_DEPTH:
            raise CompileError(f"the shader's types are nested more than {MAX_DEPTH} deep")
        if self._parts > MAX_PARTS:
            raise CompileError(f"the shader's variables have more than {MAX_PARTS} parts in all")
        if type not in self._resolved:
            self._resolved[type] = self._resolve_uncached("".join(type.split()), depth)
        return self._resolved[type]

    def layout(self, type: str) -> Type | None:
        """Return a type's memory layout, or None if it is unknown."""
        try:
            return self._layout(type, 0)
        except Unknown:
            return None

    def _resolve_uncached(self, type: str, depth: int) -> ResolvedType:
        found = self.declarations.get(type)
        if found and found.keyword == "alias":
            return self.resolve(found.rest.lstrip("="), depth + 1)
        name, _, inner = type.removesuffix(">").partition("<")
        return ResolvedType(type, name, *_split(inner), members(found.rest) if found else [])

    def _layout(self, type: str, depth: int) -> Type:
        _, name, element, length, struct_members = self.resolve(type, depth)
        if struct_members:
            fields = []
            for member, given, type in struct_members:
                alignment, size = (self._size(given.get(key, "")) for key in ("align", "size"))
                fields.append((member, self._layout(type, depth + 1), alignment, size))
            return _wgsl_types.struct(fields)
        if name == "atomic":
            return self._layout(element, depth + 1)
        if name == "array":
            return _wgsl_types.array(self._layout(element, depth + 1), self._size(length))
        if shape := re.fullmatch(r"(?:vec|mat([234])x)([234])([fhiu]?)", name):
            scalar = self._layout(element or _SUFFIXES.get(shape[3], ""), depth + 1)
            column = _wgsl_types.vector(scalar, int(shape[2]))
            return _wgsl_types.matrix(column, int(shape[1])) if shape[1] else column
        if name not in _wgsl_types.SCALARS:
            raise Unknown
        return _wgsl_types.scalar(name)

    def _size(self, expression: str) -> int | None:
        if expression and expression not in self._integers:
            self._integers[expression] = (self.integers(expression) or [0])[0]
        if expression and self._integers[expression] < 1:
            raise Unknown
        return self._integers.get(expression)

    def _value(self, name: str, depth_left: int) -> _arithmetic.Number:
        """Evaluate a constant or an override. Its declared type decides how it is divided."""
        if name not in self._values:
            if (found := self.declarations.get(name)) is None:
                raise Unknown
            try:
                value = _arithmetic.values(found.rest.partition("=")[2], self._value, depth_left)[0]
            except Unknown:
                if name not in self._constants:
                    raise
                value = self._constants[name]
            declared = self.resolve(found.type).name
            is_float = declared.startswith("f") if declared else isinstance(value, float)
            self._values[name] = (float if is_float else int)(self._constants.get(name, value))
        return self._values[name]


def members(text: str) -> list[Member]:
    """Parse the body of a struct, or the parameters of a function."""
    starts = [found for found in _MEMBER.finditer(text) if found["name"]]
    ends = [*(member.start() for member in starts[1:]), None]
    return [
        Member(x["name"], _attributes(x["attributes"]), text[x.end() : end].strip("}, \t\r\n"))
        for x, end in zip(starts, ends, strict=False)
    ]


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
    """Return the names in a function that are not its parameters, variables or members."""
    signature, _, body = re.sub(_ATTRIBUTE, " ", function).partition("{")
    scopes, found = [set(re.findall(r"\b(\w++)\s*+:", signature))], set()
    declared, parentheses = None, 0
    for token in _TOKEN.finditer(body):
        text = token[0]
        parentheses += {"(": 1, ")": -1}.get(text, 0)
        if token[1]:  # A `for` variable has its own scope. It is safe to treat it as free.
            declared = None if parentheses else token[1]
        elif text == ";" and declared:
            scopes[-1].add(declared)
            declared = None
        elif text == "{":
            scopes.append(set())
        elif text == "}" and len(scopes) > 1:
            scopes.pop()
        elif not any(text in scope for scope in scopes):
            found.add(text)
    return found


def _split(arguments: str) -> tuple[str, str]:
    """Split template arguments into the element type and the rest, such as an array's length."""
    depth = 0
    for position, character in enumerate(arguments):
        depth += {"<": 1, ">": -1}.get(character, 0)
        if character == "," and not depth:
            return arguments[:position], arguments[position + 1 :].removesuffix(",")
    return arguments, ""
