"""What a template offers: steps over numbered operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from polytape._base.dtypes import DType, Spec
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._tape.graph import Graph


@dataclass(frozen=True, eq=False)
class Part:
    """Kernel code for `workgroups` groups of `threads` threads.

    `emit(memory, workgroup)` writes it in the kernel language, where `memory[value]` is an operand.
    A part is `pointwise` if each thread reads all that it needs before it writes, and writes
    its outputs at the same positions, so that an output can take an input's place. One that
    works `by_rows` does so too for the elements of a reduction's rows.
    """

    threads: int
    workgroups: int
    emit: Callable[[Sequence[Memory], Index], None]
    pointwise: bool = False
    by_rows: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    """A library call. The device gets `handle` with the windows of `reads`, then of `writes`.

    A handle that is a `Source` is compiled and launched like any kernel, on so many `workgroups`.
    """

    name: str
    handle: Any
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    workgroups: int = 1


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to compute a group.

    Steps can pass on any value of the body, and `scratch` tensors, which are numbered after those.
    A plugin's candidate that is `preferred` goes before the portable ones, even with no tuning.
    """

    name: str
    steps: tuple[Part | Call, ...]
    scratch: tuple[Spec, ...] = ()
    preferred: bool = False


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Scratch(list[Spec]):
    """Numbers the tensors that a candidate's steps pass on."""

    def __init__(self, body: Graph) -> None:
        self._first = len(body.values)

    def new(self, size: int, dtype: DType) -> int:
        self.append(Spec((size,), dtype))
        return self._first + len(self) - 1
