"""The kernel IR: statements, kernel bodies, and the whole kernel as a dialect receives it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from polytape._base.dtypes import DType


# Name and Let are never modified. They are not frozen because that makes them slow to create.
@dataclass(eq=False, slots=True)
class Name:
    """A value that a statement or the launch defines."""

    text: str
    dtype: DType


class Literal(NamedTuple):
    """A constant. It is stored as bits, so that NaN equals itself and the two zeros differ."""

    bits: bytes
    dtype: DType


@dataclass(frozen=True, slots=True)
class Argument:
    """A run-time int32 of a kernel body, identified by its position."""

    position: int
    dtype: DType


Term = Name | Literal | Argument


@dataclass(frozen=True)
class Local:
    """An array in workgroup memory, of single elements or of vectors of `width`.

    The bodies of one kernel share their arrays, since a workgroup runs only one body. Only the
    tiles of a device with `DeviceSpec.async_copies` have an `alignment` of more than 16 bytes.
    """

    number: int
    dtype: DType
    width: int
    alignment: int = 16


class TensorMap(NamedTuple):
    """A strided view of 16-bit elements, from which a bulk copy takes a box at given coordinates.

    The innermost axis comes first, and has a stride of 1. Elements outside `shape` read as zero.
    The box's rows are swizzled as those of a tile are.

    Attributes:
        memory: The operand's number in a kernel body, and its slot in a `Source`.
        offset: The position of the view's first element.
    """

    memory: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


@dataclass(unsafe_hash=True, slots=True)
class Let:
    """Defines `target` as the result of an op from `Dialect.OPS`."""

    target: Name
    op: str
    arguments: tuple[Term, ...]


@dataclass(frozen=True, slots=True)
class Instruction:
    """An op with side effects, several results or none, which is printed as a statement.

    Attributes:
        memory: The arrays that it takes pointers into. The first arguments are their indices.
        in_place: The targets are variables, which it reads and updates.
    """

    targets: tuple[Name, ...]
    op: str
    arguments: tuple[Term, ...]
    memory: tuple[int | Local | TensorMap, ...] = ()
    in_place: bool = False


@dataclass(frozen=True, slots=True)
class Assign:
    """Sets a variable. The first assignment also declares it."""

    target: Name
    value: Term
    declare: bool


@dataclass(frozen=True, slots=True)
class Load:
    """Reads one element or a vec4. For a vec4, `index` counts vec4s.

    Elements of 8 and 16 bits are widened to 32.
    """

    targets: tuple[Name, ...]
    memory: int | Local
    index: Term


@dataclass(frozen=True, slots=True)
class Store:
    """Writes one element or a vec4, addressed as in `Load`."""

    values: tuple[Term, ...]
    memory: int | Local
    index: Term


@dataclass(frozen=True, slots=True)
class Loop:
    counter: Name
    count: Term
    body: list[Any]


class RolledLoop(Loop):
    """A loop that the driver's compiler should not unroll."""


class SimdLoop(Loop):
    """A loop of 2, 4, 8 or 16 independent iterations, which can run as one SIMD vector."""


@dataclass(frozen=True, slots=True)
class Branch:
    condition: Term
    body: list[Any]


@dataclass(frozen=True, slots=True)
class Barrier:
    pass


@dataclass(frozen=True, slots=True)
class Wait:
    """Waits for the earlier launches. The code before it may run while they are still running."""


Statement = Let | Instruction | Assign | Load | Store | Loop | Branch | Barrier | Wait


@dataclass
class Access:
    """How a kernel body uses an operand: the range of elements, and the widths of its accesses.

    The elements are those that a dialect sees: the bits of an fp16 or bf16 number, or the real and
    imaginary parts of a complex one.
    """

    dtype: DType
    low: int
    high: int
    reads: set[int] = field(default_factory=set)
    writes: set[int] = field(default_factory=set)


@dataclass(eq=False)
class KernelBody:
    """The code that a range of workgroups executes, and the resources that it needs.

    Attributes:
        threads: The size of a workgroup.
        workgroups: The number of workgroups.
        statements: The code.
        accesses: How each operand is used, by its number in the fusion group.
        locals: The length of each array in workgroup memory.
        arguments: The values of its run-time integers.
        iterations: An upper bound on the loop iterations of one thread.
        occupancy: If it is not 0, the compiler should use so few registers that this many
            workgroups fit on a core.
        registers: If it is not 0, a thread should use at most so many, unless it would spill.
            This leaves room on the core for the dependent launches before and after it.
    """

    threads: int
    workgroups: int
    statements: list[Statement] = field(default_factory=list)
    accesses: dict[int, Access] = field(default_factory=dict)
    locals: dict[Local, int] = field(default_factory=dict)
    arguments: list[int] = field(default_factory=list)
    iterations: int = 0
    occupancy: int = 0
    registers: int = 0


@dataclass(frozen=True)
class Slot:
    """A buffer parameter of a kernel.

    Attributes:
        dtype: The type of its elements in memory.
        reads: The widths of its loads, 1 or 4.
        writes: The widths of its stores. It is empty if the kernel only reads.
        read_only: Whether no launch of the replay, up to and including this one, writes to it.
            Such a slot can be read before the earlier launches have finished.
    """

    dtype: DType
    reads: frozenset[int]
    writes: frozenset[int]
    read_only: bool = False


@dataclass(frozen=True)
class Binding:
    """Where an operand is: its slot and, unless it starts there, the scalar with its offset."""

    slot: int
    offset: int | None = None


@dataclass(frozen=True, eq=False)
class Section:
    """A body's place in a kernel. Its arguments are the scalars from `first_scalar` on."""

    body: KernelBody
    bindings: Mapping[int, Binding]
    first_scalar: int


@dataclass(frozen=True, eq=False)
class Kernel:
    """One or more bodies in a single launch, each on its own range of workgroups.

    A launch passes a window for each slot, and then `scalars` int32 values.

    Attributes:
        name: A readable name, to which the printer adds a hash.
        threads: The size of a workgroup.
        slots: The buffer parameters.
        scalars: The number of run-time integers.
        locals: The length of each array in workgroup memory.
        sections: The bodies, in the order of their workgroups.
        extent: If it is not None, the grid has a second axis, and the scalar at this position
            holds the number of workgroups that have work to do.
        stage_starts: For a persistent kernel, the positions in `sections` at which a new stage
            begins. Each stage waits for the one before it. In other kernels it is empty, and the
            bodies are independent.
        first_workgroup: If it is not None, the kernel has one body, and a launch runs a range of
            its workgroups. The scalar at this position holds the first of them.
        late_trigger: Whether the next dependent launch starts only once this one has waited. Its
            loads would otherwise slow down the launch that this one waits for.
    """

    name: str
    threads: int
    slots: tuple[Slot, ...]
    scalars: int
    locals: Mapping[Local, int]
    sections: tuple[Section, ...]
    extent: int | None = None
    stage_starts: tuple[int, ...] = ()
    first_workgroup: int | None = None
    late_trigger: bool = False


def local_bytes(locals_: Mapping[Local, int]) -> int:
    """Return the workgroup memory that these arrays take. A bool takes four bytes there."""
    total = 0
    for local, length in locals_.items():
        size = length * local.width * max(local.dtype.itemsize, 4)
        total += size + -size % local.alignment
    return total
