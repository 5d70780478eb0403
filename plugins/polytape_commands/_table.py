"""The table behind encoding, decoding and lowering.

An opcode is one function that does its work on tensors. Its name is the opcode's, and its
parameters are the operands in the order of the bytes, each annotated with its `Field`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar

from polytape import Tensor
from polytape_commands._operands import Bounded, Target

F = TypeVar("F", bound=Callable[..., None])


@dataclass(frozen=True)
class Field:
    """How an operand is stored, and what its opcode's function gets for it.

    A `live` scalar is read at run time, unless it has one of the `baked` values. Any other
    scalar is part of the buffer's structure.
    """

    wire: Literal["name", "names", "int", "float", "bool"]
    written: bool = False
    optional: bool = False
    live: bool = False
    bounded: bool = False
    baked: tuple[float, ...] = ()


In = Annotated[Tensor, Field("name")]
MaybeIn = Annotated[Tensor | None, Field("name", optional=True)]
Ins = Annotated[list[Tensor], Field("names")]
Out = Annotated[Target, Field("name", written=True)]
MaybeOut = Annotated[Target | None, Field("name", written=True, optional=True)]
Outs = Annotated[list[Target], Field("names", written=True)]
Size = Annotated[int, Field("int")]
Flag = Annotated[bool, Field("bool")]
Float = Annotated[Tensor, Field("float", live=True)]
Factor = Annotated[Tensor | float, Field("float", live=True, baked=(0.0, 1.0))]
Share = Annotated[Bounded, Field("float", live=True, bounded=True)]
Seed = Annotated[Tensor, Field("int", live=True)]
Count = Annotated[Bounded, Field("int", live=True, bounded=True)]


@dataclass(frozen=True, eq=False)
class Opcode:
    """If it is `elementwise`, all its tensors have one shape."""

    name: str
    code: int
    fields: dict[str, Field]
    function: Callable[..., None]
    elementwise: bool


OPCODES: dict[int, Opcode] = {}


def opcode(code: int, *, elementwise: bool = False) -> Callable[[F], F]:
    """Enters a function into the table. Its module must not postpone annotations."""

    def enter(function: F) -> F:
        hints = function.__annotations__
        fields = {name: hint.__metadata__[0] for name, hint in hints.items() if name != "return"}
        name = function.__name__.rstrip("_").upper()
        OPCODES[code] = Opcode(name, code, fields, function, elementwise)
        return function

    return enter


def elementwise(code: int) -> Callable[[F], F]:
    return opcode(code, elementwise=True)
