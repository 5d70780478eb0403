"""Control flow in the kernel language: threads, loops, branches and variables."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from polytape._base.dtypes import bool_, int32
from polytape._base.errors import CompileError
from polytape._base.symbolic.bounds import always_at_most, always_less
from polytape._kernel import ir
from polytape._kernel.builder import THREAD, current, literal
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, compute, from_parts, scalar, where


def thread() -> Index:
    """Return this thread's position in its workgroup."""
    return Index.symbol(THREAD, current().body.threads)


def index(value: Scalar, count: int) -> Index:
    """Convert a run-time integer, such as a position in a KV cache, to an `Index`.

    The value is clamped into `range(count)`, which gives the index its bounds.
    """
    clamped = compute("minimum", "uif", compute("maximum", "uif", value, 0), count - 1)
    return Index.symbol(clamped.astype(int32).term, count)


@contextmanager
def loop(count: int | Index, *, unroll: bool = True) -> Iterator[Index]:
    """Run the `with` block for each index in `range(count)`, as in `with loop(8) as i:`.

    The Python block runs once, and becomes the body of a loop in the kernel. Use a `Variable` to
    carry a value from one iteration to the next. Without `unroll`, the driver's compiler is asked
    to keep it a loop.
    """
    builder, count = current(), Index() + count
    if count == Index(1):
        yield Index()
        return
    counter, outer = builder.name(int32), builder.trips
    kind = ir.Loop if unroll else ir.RolledLoop
    with builder.block(kind(counter, builder.index(count), [])):
        builder.trips *= count.high + 1
        builder.body.iterations += builder.trips
        yield Index.symbol(counter, 1 if always_at_most(count.high, 1) else count.high)
    builder.trips = outer


@contextmanager
def when(condition: Scalar | None) -> Iterator[None]:
    """Run the `with` block only in the threads where the condition holds. None means all."""
    branch = None if condition is None else ir.Branch(condition.astype(bool_).term, [])
    with current().block(branch) if branch else nullcontext():
        yield


def is_below(position: Index, count: int) -> Scalar | None:
    """Return whether `position < count`, or None if its bounds prove that it is."""
    builder = current()
    if always_less(position.high, count) and not builder.any_size:
        return None
    return scalar(position) < Scalar(builder.size(count))


@contextmanager
def below(position: Index, count: int) -> Iterator[Index]:
    """Run the `with` block only where `position < count`.

    It yields the position with that tighter bound, so that accesses through it are provably in
    range: `with below(workgroup * 64 + thread(), size) as i:`.
    """
    condition = is_below(position, count)
    with when(condition):
        yield position if condition is None else position.assume_below(count)


def clamped_run(run: Index, width: int, size: int) -> list[tuple[Index, Scalar | None]]:
    """Return `width` positions from `width * run` on, clamped below `size`, each with its mask."""
    if size % width == 0:
        in_range = is_below(run, size // width)
        return [(run.clamp(size // width) * width + lane, in_range) for lane in range(width)]
    positions = [run * width + lane for lane in range(width)]
    return [(position.clamp(size), is_below(position, size)) for position in positions]


def all_of(*conditions: Scalar | None) -> Scalar | None:
    """Return the conjunction of the conditions, in which None stands for true."""
    known = [condition for condition in conditions if condition is not None]
    return functools.reduce(operator.and_, known) if known else None


def masked(condition: Scalar | None, value: Scalar, otherwise: Scalar | float) -> Scalar:
    """Return `where(condition, value, otherwise)` for a condition from `is_below`."""
    return value if condition is None else where(condition, value, otherwise)


@contextmanager
def within(position: Index, count: int) -> Iterator[Index]:
    """Like `below`, except that the position may also be negative."""
    with (
        when(None if always_at_most(0, position.low) else scalar(position) >= 0),
        below(position, count),
    ):
        yield position.clamp(count)


def barrier() -> None:
    """Wait for the whole workgroup, and make its writes to workgroup memory visible."""
    current().add(ir.Barrier())


def shuffle_xor(value: Scalar, mask: int) -> Scalar:
    """Return the value of thread `thread() ^ mask`. The mask must be below the subgroup size."""
    return Scalar(current().emit("shuffle_xor", value.dtype, value.term, literal(mask, int32)))


def matrix_multiply(
    op: str, a: Sequence[Scalar], b: Sequence[Scalar], totals: Sequence[Scalar]
) -> list[Scalar]:
    """Return this thread's share of `a @ b + totals`, computed by the `MatrixUnit` with this op."""
    builder, terms = current(), tuple(x.term for x in (*a, *b, *totals))
    targets = tuple(builder.name(total.dtype) for total in totals)
    builder.add(ir.Instruction(targets, op, terms))
    return [Scalar(target) for target in targets]


def force_evaluation(values: Sequence[Scalar]) -> None:
    """Force these float32 values to be computed here. A compiler would sink them to their use."""
    word = functools.reduce(operator.xor, (value.bits() for value in values))
    current().add(ir.Instruction((), "force_evaluation", (word.term,)))


class Variable:
    """A mutable scalar, which carries a value out of a loop or a branch.

    Args:
        initial: Its first value, which also fixes its dtype.
    """

    def __init__(self, initial: Scalar) -> None:
        self._names = [current().name(part.dtype) for part in initial.parts]
        self._assign(initial, declare=True)

    def get(self) -> Scalar:
        """Return its value at this point of the kernel."""
        return from_parts([Scalar(current().emit("copy", x.dtype, x)) for x in self._names])

    def set(self, value: Scalar) -> None:
        """Assign a new value.

        Raises:
            CompileError: The value's dtype is not that of the initial value.
        """
        self._assign(value, declare=False)

    def _assign(self, value: Scalar, *, declare: bool) -> None:
        if [part.dtype for part in value.parts] != [name.dtype for name in self._names]:
            raise CompileError(
                f"a variable of another dtype is set to {value.dtype}: convert it with astype"
            )
        for name, part in zip(self._names, value.parts, strict=True):
            current().add(ir.Assign(name, part.term, declare))


class Registers:
    """A matrix of variables, such as the accumulators of a GEMM."""

    def __init__(self, initial: Sequence[Sequence[Scalar]]) -> None:
        self._variables = [[Variable(value) for value in row] for row in initial]

    @property
    def names(self) -> list[list[ir.Name]]:
        """The names of real variables, for an instruction that updates them in place."""
        return [[variable._names[0] for variable in row] for row in self._variables]

    def get(self) -> list[list[Scalar]]:
        return [[variable.get() for variable in row] for row in self._variables]

    def set(self, values: Sequence[Sequence[Scalar]]) -> None:
        for variables, row in zip(self._variables, values, strict=True):
            for variable, value in zip(variables, row, strict=True):
                variable.set(value)
