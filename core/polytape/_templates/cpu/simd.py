"""SIMD loops for a CPU, where a workgroup is a single thread that works on wide vectors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from polytape._base.dtypes import int32
from polytape._base.symbolic.bounds import always_less
from polytape._base.symbolic.sizes import hint
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel import ir
from polytape._kernel.builder import current, literal
from polytape._kernel.index import Index
from polytape._tape.graph import Graph

WIDTH = 16  # A cache line of floats: one register of 512 bits, two of 256 or four of 128.
BLOCK = 4096  # The elements that one workgroup of an elementwise kernel computes.
# A smaller kernel takes about as long as its launch, and the scalar version compiles faster.
MIN_ELEMENTS = 1 << 14


def has_simd(spec: DeviceSpec) -> bool:
    """Return whether SIMD loops suit the device.

    A CPU device that limits loop iterations emulates a GPU, and already maps threads to its lanes.
    """
    return spec.cpu and spec.iterations >= 2**31


def benefits_from_simd(body: Graph, size: int) -> bool:
    return hint(size) >= MIN_ELEMENTS and all(spec.dtype.itemsize <= 4 for spec in body.values)


@contextmanager
def simd_lanes() -> Iterator[Index]:
    """Run the block for each SIMD lane. No lane may read what another lane writes."""
    builder = current()
    counter, outer = builder.name(int32), builder.trips
    with builder.block(ir.SimdLoop(counter, literal(WIDTH, int32), [])):
        builder.trips *= WIDTH + 1
        builder.body.iterations += builder.trips
        yield Index.symbol(counter, WIDTH)
    builder.trips = outer


@contextmanager
def block_range(size: int, block: Index, count: int) -> Iterator[tuple[Index, Index]]:
    """Loop over block number `block` of `range(size)`, where a block has `count` positions.

    It yields the offset within the block, and the position itself.
    """
    with k.loop((size - block * count).clamp(count + 1)) as offset:
        position = block * count + offset
        yield offset, position if always_less(position.high, size) else position.assume_below(size)


def simd_range(size: int, block: Index, count: int) -> Iterator[tuple[Index, Index]]:
    """Like `block_range`, but in SIMD vectors and then a scalar remainder loop.

    `count` must be a multiple of the vector width.
    """
    if not always_less(size, WIDTH):
        with (
            block_range(size // WIDTH, block, count // WIDTH) as (offset, vector),
            simd_lanes() as lane,
        ):
            yield offset * WIDTH + lane, vector * WIDTH + lane
    yield from remainder_range(size, block, count)


def remainder_range(size: int, block: Index, count: int) -> Iterator[tuple[Index, Index]]:
    """Loop over the positions after the last whole vector, if they are in this block."""
    whole, rest = divmod(size, WIDTH)
    if rest:
        last, offset = divmod(whole * WIDTH, count)
        with k.within(block - last, 1), k.loop(rest) as i:
            yield i + offset, i + whole * WIDTH
