"""Threads, loops, branches and variables."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from polytape._base.dtypes import DType, bool_, int32
from polytape._base.errors import CompileError
from polytape._kernel import ir
from polytape._kernel.builder import THREAD, current, literal
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, from_parts, maximum, minimum, scalar, where


def thread() -> Index:
    """This thread's position in its workgroup."""
    return Index.symbol(THREAD, current().routine.threads)


def index(value: Scalar, count: int) -> Index:
    """A run-time integer, such as a cache's position, clamped into `range(count)`."""
    return Index.symbol(minimum(maximum(value, 0), count - 1).astype(int32).term, count)


@contextmanager
def loop(count: int | Index) -> Iterator[Index]:
    """Run the block for each index in `range(count)`."""
    builder, count = current(), Index() + count
    if count == Index(1):
        yield Index()
        return
    counter, outer = builder.name(int32), builder.trips
    with builder.block(ir.Loop(counter, builder.index(count), [])):
        builder.trips *= count.high + 1
        builder.routine.iterations += builder.trips
        yield Index.symbol(counter, max(count.high, 1))
    builder.trips = outer


@contextmanager
def when(condition: Scalar | None) -> Iterator[None]:
    """Run the block only where the condition holds. None always does."""
    branch = None if condition is None else ir.Branch(condition.astype(bool_).term, [])
    with current().block(branch) if branch else nullcontext():
        yield


def is_below(position: Index, count: int) -> Scalar | None:
    """Whether `position < count`, or None if that is certain."""
    builder = current()
    if position.high < count and not builder.any_size:
        return None
    return scalar(position) < Scalar(builder.size(count))


@contextmanager
def below(position: Index, count: int) -> Iterator[Index]:
    """Run the block only where `position < count`, and give the position with that bound."""
    condition = is_below(position, count)
    with when(condition):
        yield position if condition is None else position._assume_below(count)


def masked(condition: Scalar | None, value: Scalar, otherwise: Scalar | float) -> Scalar:
    """`where`, for a condition from `is_below`."""
    return value if condition is None else where(condition, value, otherwise)


@contextmanager
def within(position: Index, count: int) -> Iterator[Index]:
    """As `below`, for a position that may also be negative."""
    with when(scalar(position) >= 0 if position.low < 0 else None), below(position, count):
        yield position.clamp(count)


def barrier() -> None:
    """Wait for the whole workgroup, and make its writes to local memory visible."""
    current().add(ir.Barrier())


def shuffle_xor(value: Scalar, mask: int) -> Scalar:
    """The value that thread `thread() ^ mask` holds. The mask must be below `Limits.subgroup`."""
    return Scalar(current().emit("shuffle_xor", value.dtype, value.term, literal(mask, int32)))


def multiply_fragments(
    dtype: DType, a: Sequence[Scalar], b: Sequence[Scalar], totals: Sequence[Scalar]
) -> list[Scalar]:
    """`a @ b + totals` of 16 by 16, 16 by 8 and 16 by 8, which 32 neighbouring threads share.

    The thread `4 * g + t` has the terms `2 * t` and `2 * t + 1`, as halves in one word: in `a`
    those of the rows `g` and `g + 8`, and in `b` of the column `g`. Then the same follows for
    the terms 8 further on. Its totals are the columns `2 * t` and `2 * t + 1` of its two rows.
    """
    builder, terms = current(), tuple(x.term for x in (*a, *b, *totals))
    targets = tuple(builder.name(total.dtype) for total in totals)
    builder.add(ir.Instruction(targets, f"fragments_{dtype}", terms))
    return [Scalar(target) for target in targets]


def compute_now(values: Sequence[Scalar]) -> None:
    """Have these float32s worked out here. A compiler would put that off until they are used."""
    word = functools.reduce(operator.xor, (value.bits() for value in values))
    current().add(ir.Instruction((), "needed", (word.term,)))


class Variable:
    """A scalar that can change, to carry a value out of a loop or a branch."""

    def __init__(self, initial: Scalar) -> None:
        self._names = [current().name(part.dtype) for part in initial.parts]
        self._assign(initial, declare=True)

    def get(self) -> Scalar:
        """Its value at this point of the kernel."""
        return from_parts([Scalar(current().emit("copy", x.dtype, x)) for x in self._names])

    def set(self, value: Scalar) -> None:
        """Give it a value of the dtype that it began with."""
        self._assign(value, declare=False)

    def _assign(self, value: Scalar, *, declare: bool) -> None:
        if [part.dtype for part in value.parts] != [name.dtype for name in self._names]:
            raise CompileError(f"a variable of another dtype is set to {value.dtype}")
        for name, part in zip(self._names, value.parts, strict=True):
            current().add(ir.Assign(name, part.term, declare))


class Registers:
    """A matrix of variables."""

    def __init__(self, initial: Sequence[Sequence[Scalar]]) -> None:
        self._variables = [[Variable(value) for value in row] for row in initial]

    def get(self) -> list[list[Scalar]]:
        return [[variable.get() for variable in row] for row in self._variables]

    def set(self, values: Sequence[Sequence[Scalar]]) -> None:
        for variables, row in zip(self._variables, values, strict=True):
            for variable, value in zip(variables, row, strict=True):
                variable.set(value)
