"""The registry of op converters. The importer reads all it needs from a converter's signature.

The positional parameters are the node's inputs. Their annotations select what they receive:

| Annotation              | Argument                                              |
|-------------------------|-------------------------------------------------------|
| Tensor, list[Tensor]    | The tensor, or the tensors of a sequence              |
| Operand                 | An array for a small constant, otherwise the tensor   |
| Spec, list[Spec]        | Only the shape and dtype                              |
| Ints, int               | The integers, which may be dynamic sizes              |
| Scalar                  | One number of any dtype, which may be a dynamic size  |
| np.ndarray              | The value, which must be known while recording        |
| Value, list[Value]      | The value or sequence unchanged, to pass through      |

Attributes are passed by name, so an attribute that became an input in a later opset needs no second
converter. Loading rejects a node with an attribute that the converter lacks, or with a value
outside its `Literal`. An attribute annotated `np.dtype` is converted to a dtype, and a parameter
called `outputs` receives the node's number of outputs. Several results are returned as a tuple.
"""

from __future__ import annotations

import enum
import functools
import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from polytape import Tensor
from polytape.op import Spec
from polytape_onnx._values import Item, Value

F = TypeVar("F", bound=Callable[..., Any])
Ints: TypeAlias = tuple[int, ...]
Operand: TypeAlias = Tensor | np.ndarray

OLDEST_OPSET, NEWEST_OPSET = 11, 29


class Scalar(NamedTuple):
    number: Any
    dtype: np.dtype


class Role(enum.Enum):
    """The form in which a converter receives an input."""

    TENSOR = enum.auto()
    OPERAND = enum.auto()
    SPEC = enum.auto()
    INTS = enum.auto()
    INT = enum.auto()
    SCALAR = enum.auto()
    ARRAY = enum.auto()
    ITEM = enum.auto()


STATIC_ROLES = (Role.INTS, Role.INT, Role.SCALAR, Role.ARRAY)
# The roles whose elements flow into the results.
DATA_ROLES = (Role.TENSOR, Role.OPERAND, Role.ITEM)


def _choices(hint: Any) -> frozenset[Any]:
    """Return the members of a union, without None."""
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return frozenset(typing.get_args(hint) if union else [hint]) - {type(None)}


_ROLES = {
    _choices(hint): role
    for hint, role in (
        *((Tensor, Role.TENSOR), (Operand, Role.OPERAND), (Spec, Role.SPEC)),
        *((Ints, Role.INTS), (int, Role.INT), (Scalar, Role.SCALAR), (np.ndarray, Role.ARRAY)),
        *((list[Tensor], Role.TENSOR), (list[Spec], Role.SPEC)),
        *((Value, Role.ITEM), (list[Value], Role.ITEM), (Item, Role.ITEM)),
    )
}


@dataclass(frozen=True)
class Converter:
    """Converts one op, from opset `since` on."""

    op: str
    function: Callable[..., Any]
    since: int
    max_outputs: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a registry lookup, because many of the functions are closures."""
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
        """Return an input's role. The last parameter may be variadic."""
        return self._roles[min(position, len(self._roles) - 1)]

    def accepts(self, attribute: str, value: object) -> bool:
        literals = [h for h in self.hints[attribute] if typing.get_origin(h) is typing.Literal]
        return not literals or any(value in typing.get_args(hint) for hint in literals)


@dataclass(frozen=True)
class Expansion:
    """An op that is expanded into its schema's function. The inputs at `known` must be static."""

    known: Ints = ()
    since: int = 1

    def role(self, position: int) -> Role:
        return Role.ARRAY if position in self.known else Role.ITEM


CONVERTERS: dict[str, list[Converter | Expansion]] = {}


def converts(name: str, *, since: int = 1, max_outputs: int | None = None) -> Callable[[F], F]:
    def register(function: F) -> F:
        converter = Converter(name, function, since, max_outputs)
        CONVERTERS.setdefault(name, []).append(converter)
        return function

    return register


def expands(name: str, *, known: Ints = ()) -> None:
    CONVERTERS[name] = [Expansion(known)]


def lookup(name: str, opset: int) -> Converter | Expansion | None:
    candidates = [entry for entry in CONVERTERS.get(name, ()) if entry.since <= opset]
    return max(candidates, key=lambda entry: entry.since, default=None)
