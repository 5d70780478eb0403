"""The table of ONNX's ops. A converter's signature says all that the importer needs to know.

Its positional parameters are the node's inputs, and their annotations say what they are given:

    Tensor, list[Tensor]    the tensor, or those of a sequence
    Operand                 an array if it is a small constant, or else the tensor
    Spec, list[Spec]        only its shape and dtype, or theirs
    Ints, int, np.ndarray   its value, which must be known while recording
    Value, list[Value]      the value or the sequence as it is, to pass on

Attributes are passed by name, so one that became an input in a later opset needs no second
converter. A node is refused when it is loaded if it has an attribute that the converter lacks, or
one outside its `Literal`. An attribute annotated `np.dtype` arrives as one, and a parameter
`outputs` is given how many of those the node has. Several results are returned as a tuple.
"""

from __future__ import annotations

import enum
import functools
import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from polytape import Tensor
from polytape.op import Spec
from polytape_onnx._values import Item, Value

F = TypeVar("F", bound=Callable[..., Any])
Ints: TypeAlias = tuple[int, ...]
Operand: TypeAlias = Tensor | np.ndarray

OLDEST_OPSET, NEWEST_OPSET = 11, 29


class Role(enum.Enum):
    """What a converter is given for an input."""

    TENSOR = enum.auto()
    OPERAND = enum.auto()
    SPEC = enum.auto()
    INTS = enum.auto()
    INT = enum.auto()
    ARRAY = enum.auto()
    ITEM = enum.auto()


KNOWN_ROLES = (Role.INTS, Role.INT, Role.ARRAY)
DATA_ROLES = (Role.TENSOR, Role.OPERAND, Role.ITEM)  # Their elements reach the results.


def _choices(hint: Any) -> frozenset[Any]:
    """The members of a union, without None."""
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return frozenset(typing.get_args(hint) if union else [hint]) - {type(None)}


_ROLES = {
    _choices(hint): role
    for hint, role in (
        *((Tensor, Role.TENSOR), (Operand, Role.OPERAND), (Spec, Role.SPEC)),
        *((Ints, Role.INTS), (int, Role.INT), (np.ndarray, Role.ARRAY)),
        *((list[Tensor], Role.TENSOR), (list[Spec], Role.SPEC)),
        *((Value, Role.ITEM), (list[Value], Role.ITEM), (Item, Role.ITEM)),
    )
}


@dataclass(frozen=True)
class Converter:
    """One op from the opset `since` on. With `constants_only`, no input may be run-time data."""

    op: str
    function: Callable[..., Any]
    since: int
    most_outputs: int | None
    constants_only: bool

    def __reduce__(self) -> tuple[Any, ...]:
        """By its place in the table, since many of the functions are closures."""
        return lookup, (self.op, self.since)

    @functools.cached_property
    def hints(self) -> dict[str, frozenset[Any]]:
        found = typing.get_type_hints(self.function)
        return {name: _choices(hint) for name, hint in found.items() if name != "return"}

    @functools.cached_property
    def _roles(self) -> list[Role]:
        parameters = inspect.signature(self.function).parameters.values()
        return [_ROLES[self.hints[p.name]] for p in parameters if p.kind != p.KEYWORD_ONLY]

    def role(self, position: int) -> Role:
        """The last parameter may stand for any number of inputs."""
        return self._roles[min(position, len(self._roles) - 1)]

    def takes(self, attribute: str, value: object) -> bool:
        literals = [h for h in self.hints[attribute] if typing.get_origin(h) is typing.Literal]
        return not literals or any(value in typing.get_args(hint) for hint in literals)


@dataclass(frozen=True)
class Expansion:
    """An op that is recorded as the function in its schema. `known` are positions of inputs."""

    known: Ints = ()
    since: int = 1

    def role(self, position: int) -> Role:
        return Role.ARRAY if position in self.known else Role.ITEM


TABLE: dict[str, list[Converter | Expansion]] = {}


def converts(
    name: str, *, since: int = 1, most_outputs: int | None = None, constants_only: bool = False
) -> Callable[[F], F]:
    def register(function: F) -> F:
        converter = Converter(name, function, since, most_outputs, constants_only)
        TABLE.setdefault(name, []).append(converter)
        return function

    return register


def expands(name: str, *, known: Ints = ()) -> None:
    TABLE[name] = [Expansion(known)]


def lookup(name: str, opset: int) -> Converter | Expansion | None:
    fitting = [entry for entry in TABLE.get(name, ()) if entry.since <= opset]
    return max(fitting, key=lambda entry: entry.since, default=None)
