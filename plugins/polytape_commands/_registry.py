"""The table of opcodes, which drives encoding, parsing and lowering.

An opcode is defined by one function on tensors. The function's name is the opcode's name. Its
parameters are the operands in wire order, each annotated with a `Field`. Its docstring is the
opcode's entry in docs/reference/opcodes.md.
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
    """How an operand is encoded, and what the opcode's function receives for it.

    A `runtime` scalar is an input of the compiled program, unless it has one of the `specialized`
    values. Any other scalar is compiled in, as part of the buffer's structure.
    """

    wire: Literal["name", "names", "int", "float", "bool"]
    written: bool = False
    optional: bool = False
    runtime: bool = False
    bounded: bool = False
    specialized: tuple[float, ...] = ()


In = Annotated[Tensor, Field("name")]
MaybeIn = Annotated[Tensor | None, Field("name", optional=True)]
Ins = Annotated[list[Tensor], Field("names")]
Out = Annotated[Target, Field("name", written=True)]
MaybeOut = Annotated[Target | None, Field("name", written=True, optional=True)]
Outs = Annotated[list[Target], Field("names", written=True)]
Size = Annotated[int, Field("int")]
Flag = Annotated[bool, Field("bool")]
Float = Annotated[Tensor, Field("float", runtime=True)]
SpecializedFloat = Annotated[Tensor | float, Field("float", runtime=True, specialized=(0.0, 1.0))]
BoundedFloat = Annotated[Bounded, Field("float", runtime=True, bounded=True)]
Seed = Annotated[Tensor, Field("int", runtime=True)]
BoundedInt = Annotated[Bounded, Field("int", runtime=True, bounded=True)]


@dataclass(frozen=True, eq=False)
class Opcode:
    """An entry of the table. All tensors of an `elementwise` opcode have the same shape."""

    name: str
    code: int
    fields: dict[str, Field]
    function: Callable[..., None]
    elementwise: bool


OPCODES: dict[int, Opcode] = {}


def opcode(code: int, *, elementwise: bool = False) -> Callable[[F], F]:
    """Register a function as an opcode. Its module must not postpone annotations."""

    def register(function: F) -> F:
        hints = function.__annotations__
        fields = {name: hint.__metadata__[0] for name, hint in hints.items() if name != "return"}
        name = function.__name__.rstrip("_").upper()
        OPCODES[code] = Opcode(name, code, fields, function, elementwise)
        return function

    return register


def elementwise(code: int) -> Callable[[F], F]:
    return opcode(code, elementwise=True)
