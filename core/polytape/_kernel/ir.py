"""The statements that kernels are made of, and the kernel as a device receives it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from polytape._base.dtypes import DType


# Nothing changes a Name or a Let, but there are thousands, and frozen ones are slow to make.
@dataclass(eq=False, slots=True)
class Name:
    """A value that a statement or the launch has defined."""

    text: str
    dtype: DType


class Literal(NamedTuple):
    """A constant, as its bits, so that NaN equals itself and the two zeros differ."""

    bits: bytes
    dtype: DType


@dataclass(frozen=True, slots=True)
class Argument:
    """A routine's own run-time int32, by position."""

    position: int
    dtype: DType


Term = Name | Literal | Argument


@dataclass(frozen=True)
class Local:
    """Workgroup memory, in elements or vectors of `width`. Routines side by side share it."""

    number: int
    dtype: DType
    width: int


@dataclass(unsafe_hash=True, slots=True)
class Let:
    """Defines `target` as an op of a dialect's `OPS` on these arguments."""

    target: Name
    op: str
    arguments: tuple[Term, ...]


@dataclass(frozen=True, slots=True)
class Instruction:
    """An op with several results."""

    targets: tuple[Name, ...]
    op: str
    arguments: tuple[Term, ...]


@dataclass(frozen=True, slots=True)
class Assign:
    """Set a variable; the first assignment declares it."""

    target: Name
    value: Term
    declare: bool


@dataclass(frozen=True, slots=True)
class Load:
    """Read one element, or four, in which case `index` counts in fours. Narrow ones are widened."""

    targets: tuple[Name, ...]
    memory: int | Local
    index: Term


@dataclass(frozen=True, slots=True)
class Store:
    """The counterpart of `Load`."""

    values: tuple[Term, ...]
    memory: int | Local
    index: Term


@dataclass(frozen=True, slots=True)
class Loop:
    counter: Name
    count: Term
    body: list[Any]


class Lanes(Loop):
    """A loop of 2, 4, 8 or 16 rounds that do not depend on each other, and can be one vector."""


@dataclass(frozen=True, slots=True)
class Branch:
    condition: Term
    body: list[Any]


@dataclass(frozen=True, slots=True)
class Barrier:
    pass


@dataclass(frozen=True, slots=True)
class Wait:
    """Up to here, a kernel may run while the launches before it still do."""


Statement = Let | Instruction | Assign | Load | Store | Loop | Branch | Barrier | Wait


@dataclass
class Access:
    """How a routine uses an operand: the range of elements, and the widths it reads and writes.

    The elements are those that a dialect sees: a half's bits, or a complex number's parts.
    """

    dtype: DType
    low: int
    high: int
    reads: set[int] = field(default_factory=set)
    writes: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Routine:
    """The code that a run of workgroups executes, with what it needs from the device."""

    threads: int
    workgroups: int
    body: list[Statement] = field(default_factory=list)
    accesses: dict[int, Access] = field(default_factory=dict)
    locals: dict[Local, int] = field(default_factory=dict)
    arguments: list[int] = field(default_factory=list)
    iterations: int = 0


@dataclass(frozen=True)
class Slot:
    """One binding of a kernel, with the widths at which it is read and written.

    It is `settled` if neither this launch nor one before it in the replay writes to it.
    """

    dtype: DType
    reads: frozenset[int]
    writes: frozenset[int]
    settled: bool = False


@dataclass(frozen=True)
class Binding:
    """Where an operand is: a slot and, if it is not at its start, the scalar with its offset."""

    slot: int
    offset: int | None = None


@dataclass(frozen=True, eq=False)
class Section:
    """A routine inside a kernel. Its arguments are the kernel's scalars from `first_scalar` on."""

    routine: Routine
    bindings: Mapping[int, Binding]
    first_scalar: int


@dataclass(frozen=True, eq=False)
class Kernel:
    """Independent routines side by side, each on its own run of workgroups.

    A launch passes a window for each slot, then `scalars` int32 values. If `extent` is set, the
    grid has a second axis, and that scalar holds the number of workgroups with work to do.

    A chain has `starts`, the positions at which its sections are cut into stages. A stage waits
    for the one before it.
    """

    name: str
    threads: int
    slots: tuple[Slot, ...]
    scalars: int
    locals: Mapping[Local, int]
    sections: tuple[Section, ...]
    extent: int | None = None
    starts: tuple[int, ...] = ()


def local_bytes(locals_: Mapping[Local, int]) -> int:
    """The workgroup memory that these arrays take. A bool takes a word there."""
    return sum(
        -(-length * local.width * max(local.dtype.itemsize, 4) // 16) * 16
        for local, length in locals_.items()
    )
