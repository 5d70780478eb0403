"""The instructions of pipelined kernels, which a dialect prints through `Dialect.INSTRUCTIONS`.

Those of the first part come with `DeviceSpec.async_copies`, those of the second with an
asynchronous `MatrixUnit`, and those of the third with `DeviceSpec.bulk_copies`. Each has the name
of the function that emits it. A *word* is a uint32 that holds two 16-bit floats, the first in its
low half, and a *chunk* is an aligned run of 16 bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from polytape._base.dtypes import DType, float32, int32, uint32
from polytape._kernel import ir
from polytape._kernel.builder import current, literal
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, Pointer
from polytape._kernel.scalar import Scalar, constant, scalar, where

WIDE = 8  # The 16-bit elements in a chunk.
Argument = Pointer | Scalar | Index | int


def _emit(
    op: str,
    *arguments: Argument,
    results: Sequence[DType] = (),
    updates: Sequence[ir.Name] = (),
) -> list[Scalar]:
    """Add an instruction. Its pointers come first."""

    def term(argument: Argument) -> ir.Term:
        if isinstance(argument, Pointer):
            return argument.position
        if isinstance(argument, Index):
            return scalar(argument).term
        return argument.term if isinstance(argument, Scalar) else literal(argument, int32)

    builder, terms = current(), tuple(map(term, arguments))
    memory = tuple(x.memory for x in arguments if isinstance(x, Pointer))
    targets = tuple(map(builder.name, results))
    builder.add(ir.Instruction(tuple(updates) or targets, op, terms, memory, bool(updates)))
    return list(map(Scalar, targets))


# With `async_copies`.


def load_words(memory: Memory, chunk: Index, *, once: bool = False) -> list[Scalar]:
    """Load a chunk of an operand. With `once` it is `stream_words`, which caches evict first."""
    count, op = 16 // memory.dtype.itemsize, "stream_words" if once else "load_words"
    return _emit(op, memory.pointer(chunk * count, count), results=[uint32] * 4)


def store_words(memory: Memory, chunk: Index, words: Sequence[Scalar]) -> None:
    count = 16 // memory.dtype.itemsize
    _emit("store_words", memory.pointer(chunk * count, count, write=True), *words)


def load_local_words(memory: Memory, chunk: Index) -> list[Scalar]:
    """Load a chunk of an array of words in workgroup memory."""
    return _emit("load_local_words", memory.pointer(chunk * 4, 4), results=[uint32] * 4)


def store_local_words(memory: Memory, chunk: Index, words: Sequence[Scalar]) -> None:
    _emit("store_local_words", memory.pointer(chunk * 4, 4), *words)


def copy_async(
    target: Memory, target_chunk: Index, source: Memory, chunk: Index, condition: Scalar | None
) -> None:
    """Start to copy a chunk into workgroup memory, or zeros where the condition is false."""
    size, count = constant(16, int32), 16 // source.dtype.itemsize
    pointers = target.pointer(target_chunk * 4, 4), source.pointer(chunk * count, count)
    _emit("copy_async", *pointers, size if condition is None else where(condition, size, 0))


def commit_copies() -> None:
    """Make a group of the copies that this thread has started since the last group."""
    _emit("commit_copies")


def wait_copies(pending: int) -> None:
    """Wait until at most so many of this thread's latest groups are unfinished."""
    _emit("wait_copies", pending)


def load_fragments(memory: Memory, chunk: Index, *, transposed: bool) -> list[Scalar]:
    """Load four 8 by 8 matrices. Lane `8 * i + r` of the subgroup points to row `r` of matrix `i`.

    Of each matrix, or of its transpose, lane `4 * g + t` gets word `t` of row `g`.
    """
    op = "load_transposed_fragments" if transposed else "load_fragments"
    return _emit(op, memory.pointer(chunk * 4, 4), results=[uint32] * 4)


def pack(low: Scalar, high: Scalar, dtype: DType) -> Scalar:
    """Round two float32 values to one word. The instruction is `pack_` and the dtype's name."""
    return _emit(f"pack_{dtype.name}", low, high, results=[uint32])[0]


def fma_words(a: Scalar, b: Scalar, c: Scalar, dtype: DType) -> Scalar:
    """Return `a * b + c` for each half of three words. The instruction is `fma_` and the dtype."""
    return _emit(f"fma_{dtype.name}", a, b, c, results=[uint32])[0]


def max_number(a: Scalar, b: Scalar) -> Scalar:
    """Return the larger value. If one is NaN, return the other."""
    return _emit("max_number", a, b, results=[float32])[0]


def subgroup_barrier() -> None:
    """Wait for the subgroup, and make its writes to workgroup memory visible to it."""
    _emit("subgroup_barrier")


def subgroup_uniform(index: Index) -> Index:
    """Return an index that is equal throughout a subgroup, and tell the compiler that it is."""
    if not index.terms:
        return index
    return Index.symbol(_emit("subgroup_uniform", index, results=[int32])[0].term, index.high + 1)


# With an asynchronous matrix unit.


class TileOperand(NamedTuple):
    """A block of a swizzled tile, as an asynchronous matrix unit reads it.

    Attributes:
        start: A word at the start of a group of eight rows.
        offset: The bytes from there to the block.
        panel_bytes: The distance between the tile's panels.
        row_bytes: The length of a panel's rows.
        transposed: Whether the rows run along M or N, and not along K.
    """

    start: Pointer
    offset: int
    panel_bytes: int
    row_bytes: int
    transposed: int


def publish_tiles() -> None:
    """Order ordinary and `copy_async` accesses to tiles with the unit's and bulk copies'."""
    _emit("publish_tiles")


def begin_mma(sums: Sequence[ir.Name], words: Sequence[Scalar] = ()) -> None:
    """Hand the accumulators, and the words of A, over to the unit."""
    _emit("begin_mma", *words, updates=sums)


def multiply_async(
    op: str, sums: Sequence[ir.Name], a: TileOperand | Sequence[Scalar], b: TileOperand
) -> None:
    """Start `sums += a @ b`. The arguments are B's pointer, all of A, and the rest of B."""
    _emit(op, b.start, *a, *b[1:], updates=sums)


def commit_mma() -> None:
    _emit("commit_mma")


def wait_mma(pending: int, sums: Sequence[ir.Name] = (), words: Sequence[Scalar] = ()) -> None:
    """Wait until at most so many committed groups are unfinished, and take these registers back."""
    _emit("wait_mma", pending, *words, updates=sums)


# With `bulk_copies`. A barrier is two words of workgroup memory. Its phase ends when its count of
# threads has arrived, and the bytes that they have announced have been copied.


def init_barrier(barrier: Pointer, count: int) -> None:
    _emit("init_barrier", barrier, count)


def arrive(barrier: Pointer) -> None:
    _emit("arrive", barrier)


def arrive_after_copies(barrier: Pointer) -> None:
    """Arrive in the background, once this thread's earlier `copy_async`s have finished."""
    _emit("arrive_after_copies", barrier)


def arrive_and_expect(barrier: Pointer, nbytes: int) -> None:
    """Arrive, and announce the bytes of this phase's bulk copies."""
    _emit("arrive_and_expect", barrier, nbytes)


def wait_barrier(barrier: Pointer, parity: Index) -> None:
    """Wait for the end of a phase of this parity. A new barrier has just ended an odd one."""
    _emit("wait_barrier", barrier, parity)


def prefetch_tensor_map(view: ir.TensorMap) -> None:
    _emit("prefetch_tensor_map", Pointer(view, literal(0, int32)))


def copy_bulk(
    target: Pointer, barrier: Pointer, view: ir.TensorMap, coordinates: Sequence[Index]
) -> None:
    """Start to copy a box of a tensor into workgroup memory. The barrier counts its bytes."""
    _emit("copy_bulk", target, barrier, Pointer(view, literal(0, int32)), *coordinates)


def release_registers(count: int) -> None:
    """Lower the registers of each thread of this unit's team to `count`."""
    _emit("release_registers", count)


def claim_registers(count: int) -> None:
    """Raise them to `count`, waiting for another team to release enough."""
    _emit("claim_registers", count)


def exit() -> None:
    """End this thread."""
    _emit("exit")
