"""Loops for a CPU, where a workgroup is one thread that works on the lanes of a wide vector."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from polytape._base.dtypes import int32
from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel import ir
from polytape._kernel.builder import current, literal
from polytape._kernel.index import Index
from polytape._tape.graph import Graph

WIDTH = 16  # A cache line of floats: one register of AVX-512, two of AVX2 or four of NEON.
BLOCK = 4096  # The elements of a map that one workgroup takes.
# Below this, a kernel takes about as long as its launch, and the plain one is quicker to build.
FROM_ELEMENTS = 1 << 14


def has_vectors(limits: Limits) -> bool:
    """Not a device that bounds loops: it is a GPU's emulator, with threads in its lanes."""
    return limits.cpu and limits.iterations >= 2**31


def suits_vectors(body: Graph, size: int) -> bool:
    return size >= FROM_ELEMENTS and all(spec.dtype.itemsize <= 4 for spec in body.values)


@contextmanager
def lanes() -> Iterator[Index]:
    """Run the block for each lane. No lane may read what another one writes."""
    builder = current()
    counter, outer = builder.name(int32), builder.trips
    with builder.block(ir.Lanes(counter, literal(WIDTH, int32), [])):
        builder.trips *= WIDTH + 1
        builder.routine.iterations += builder.trips
        yield Index.symbol(counter, WIDTH)
    builder.trips = outer


@contextmanager
def block_of(size: int, block: Index, count: int) -> Iterator[tuple[Index, Index]]:
    """Run for each position below `size` in a block of `count`: its offset there, and itself."""
    with k.loop((size - block * count).clamp(count + 1)) as offset:
        position = block * count + offset
        yield offset, position if position.high < size else position._assume_below(size)


def across(size: int, block: Index, count: int) -> Iterator[tuple[Index, Index]]:
    """As `block_of`, in vectors, for a `count` of whole ones. What is left is taken singly."""
    if size >= WIDTH:
        with block_of(size // WIDTH, block, count // WIDTH) as (offset, vector), lanes() as lane:
            yield offset * WIDTH + lane, vector * WIDTH + lane
    yield from leftover(size, block, count)


def leftover(size: int, block: Index, count: int) -> Iterator[tuple[Index, Index]]:
    """The positions after the last whole vector, if they are in this block."""
    whole, rest = divmod(size, WIDTH)
    if rest:
        last, offset = divmod(whole * WIDTH, count)
        with k.within(block - last, 1), k.loop(rest) as i:
            yield i + offset, i + whole * WIDTH
