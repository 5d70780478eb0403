"""Tiled GEMM with register blocking and double buffering, optionally split-K or sliced-K.

    for each step along K:
        stage tiles of A and B in workgroup memory; each thread accumulates a block in registers
    apply the epilogue to the accumulators, and store them

The prologue is applied to each element of A and B as it is staged.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from polytape._base.dtypes import widened
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant, fma
from polytape._templates.candidate import Candidate, Part, ceil_div, modest_local_bytes
from polytape._templates.fused import Element, Fused
from polytape._templates.gemm.problem import Matmul, Operand
from polytape._templates.reduce.kernel import combine_partials

Vec4 = list[Scalar]

# A kernel's compile time grows with its text, so loops replace part of the unrolling in a block of
# at least this many accumulators.
_LARGE_BLOCK = 64
# The loop in a step can cost a tenth of the speed. A GEMM of so many multiply-adds repays the time
# to compile it unrolled, if a thread's step has at most so many.
_LONG_GEMM, _MAX_UNROLLED_STEP = 1 << 34, 2048
_UNROLLED_POSITIONS = 8  # The K positions in one iteration of a step.
_EPILOGUE_ITERATIONS = 4  # The rows are stored in this many groups: 1, 2 or 4.


@dataclass(frozen=True)
class Tiling:
    """The block sizes of a GEMM kernel.

    Attributes:
        m: The rows of a workgroup's output tile.
        n: The columns of that tile.
        k: How far one step advances along K.
        rows: The rows of the block that one team accumulates in registers.
        cols: The columns of that block.
        slices: The sliced-K factor. This many sets of threads divide each step's K positions,
            which keeps the workgroups of a small matmul full without a second launch.
        splits: The split-K factor. This many workgroups divide the steps, and a second launch
            adds up their partial sums.
        team: The threads that share a block: one, or those of a matrix unit.
    """

    m: int
    n: int
    k: int
    rows: int = 4
    cols: int = 4
    slices: int = 1
    splits: int = 1
    team: int = 1

    @property
    def threads(self) -> int:
        return self.m // self.rows * (self.n // self.cols) * self.slices * self.team

    def tiles(self, matmul: Matmul) -> int:
        """Return the number of output tiles."""
        return matmul.batch * ceil_div(matmul.m, self.m) * ceil_div(matmul.n, self.n)

    def __str__(self) -> str:
        kind = "tiled" if self.team == 1 else "tensor"
        name = f"{kind}-{self.m}x{self.n}x{self.k}-{self.rows}x{self.cols}"
        return f"{name}-split" if self.splits > 1 else name


class TileCopy(NamedTuple):
    """The elements of an operand that a thread copies into one vec4 of a tile."""

    elements: list[Element]
    in_range: list[Scalar | None]  # An element beyond K is replaced by zero.
    address: Index
    active: Scalar | None  # False for a thread that only repeats another thread's copy.


class Tile:
    """An operand's tile in workgroup memory: for each K position, vec4s along the outer axis.

    If the operand is contiguous along K, a thread loads a 4 by 4 block and transposes it in
    registers, so that both its loads and its stores are vec4s.
    """

    def __init__(self, operand: Operand, outer: int, tiling: Tiling, start: int) -> None:
        self.operand, self.vec4s, self.tiling, self.start = operand, outer // 4, tiling, start
        self.transposed = operand.inner_contiguous
        # Pad after every fourth row, to avoid bank conflicts when transposed blocks are stored.
        self.padding = max(1, 32 // tiling.k) if self.transposed else 0
        self.end = start + tiling.k * self.vec4s + tiling.k // 4 * self.padding
        self.items = self.vec4s * (tiling.k // 4 if self.transposed else tiling.k)

    def address(self, row: Index, vec4: Index) -> Index:
        """Return a position in workgroup memory, counted in vec4s."""
        return row * self.vec4s + row // 4 * self.padding + vec4 + self.start

    def copies(self, batch: Index, tile: Index, step: Index) -> Iterator[TileCopy]:
        """Yield this thread's share of the copies that stage the tile for a step."""
        depth, operand = self.tiling.k, self.operand
        for first in range(0, self.items, self.tiling.threads):
            active = k.is_below(k.thread() + first, self.items)
            item = (k.thread() + first) % self.items
            if self.transposed:
                vec4, block = divmod(item, depth // 4)
                rows = [block * 4 + lane for lane in range(4)]
                inners = k.clamped_run(step * (depth // 4) + block, 4, operand.inner)
            else:
                row, vec4 = divmod(item, self.vec4s)
                rows, inner = [row], step * depth + row
                inners = [(inner.clamp(operand.inner), k.is_below(inner, operand.inner))]
            outers = [
                outer for outer, _ in k.clamped_run(tile * self.vec4s + vec4, 4, operand.outer)
            ]
            for row, (inner, in_range) in zip(rows, inners, strict=True):
                elements = [operand.element(batch, outer, inner) for outer in outers]
                yield TileCopy(elements, [in_range] * 4, self.address(row, vec4), active)

    def vec4(self, fused: Fused, copy: TileCopy) -> Vec4:
        """Compute the value that a copy stores, with the prologue applied."""
        pairs = zip(copy.elements, copy.in_range, strict=True)
        return [k.masked(in_range, fused.at(*element), 0) for element, in_range in pairs]


class TiledGemm:
    """The kernel for one matmul and one tiling."""

    def __init__(self, matmul: Matmul, tiling: Tiling, spec: DeviceSpec) -> None:
        self.matmul, self.tiling, self.spec = matmul, tiling, spec
        self.steps, self.splits = matmul.k_steps(tiling.k, tiling.splits)
        self.a = self._tile(matmul.a, tiling.m, 0)
        self.b = self._tile(matmul.b, tiling.n, self.a.end)

    @property
    def fits(self) -> bool:
        """Whether the device has the threads, and the workgroup memory for one pair of tiles."""
        local_bytes = max(4 * self.b.end, self._partial_sums) * widened(self.matmul.dtype).itemsize
        return self.tiling.threads <= self.spec.threads and local_bytes <= modest_local_bytes(
            self.spec
        )

    @property
    def _partial_sums(self) -> int:
        """The elements that sliced-K passes through workgroup memory."""
        tiling = self.tiling
        return tiling.m * tiling.n * tiling.slices if tiling.slices > 1 else 0

    def candidate(self) -> Candidate:
        matmul, tiling = self.matmul, self.tiling
        part = Part(tiling.threads, self.splits * tiling.tiles(matmul), self._emit)
        if tiling.splits == 1:
            return Candidate(str(tiling), (part,))
        reduction = matmul.as_reduction(contiguous_rows=False)
        combine, scratch = combine_partials(reduction, self.splits, self.spec)
        return Candidate(str(tiling), (part, combine), scratch)

    def _tile(self, operand: Operand, outer: int, start: int) -> Tile:
        return Tile(operand, outer, self.tiling, start)

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        matmul, tiling, fused = self.matmul, self.tiling, Fused(self.matmul.body, memory)
        split, tile = divmod(workgroup, tiling.tiles(matmul))
        tile, tile_n = divmod(tile, ceil_div(matmul.n, tiling.n))
        batch, tile_m = divmod(tile, ceil_div(matmul.m, tiling.m))
        slice_, rows, vec4s = self._thread_block()
        size = self.b.end  # Of both tiles together, in vec4s.

        # Double buffering stages the next step while this one is read, which saves a barrier.
        fits_twice = 2 * size * 4 * widened(matmul.dtype).itemsize <= modest_local_bytes(self.spec)
        buffers = 2 if fits_twice and self.steps != 1 else 1
        shared = local(matmul.dtype, max(4 * size * buffers, self._partial_sums), width=4)

        def prefetch(step: Index) -> list[tuple[Tile, TileCopy]]:
            sides = (self.a, tile_m), (self.b, tile_n)
            step += split * self.steps
            copies = [(side, copy) for side, i in sides for copy in side.copies(batch, i, step)]
            fused.prefetch(element for _, copy in copies for element in copy.elements)
            return copies

        def stage(copies: list[tuple[Tile, TileCopy]], step: Index) -> None:
            for side, copy in copies:
                vec4 = side.vec4(fused, copy)
                with k.when(copy.active):
                    shared.store4(step % buffers * size + copy.address, vec4)

        copies = prefetch(Index())
        accumulators = k.Registers([[constant(0, matmul.dtype)] * 4 * len(vec4s)] * len(rows))
        stage(copies, Index())
        with k.loop(self.steps) as step:
            # Issue these loads before the barrier. Otherwise compilers move them down to their
            # use, where nothing hides their latency.
            copies = prefetch((step + 1).clamp(self.steps)) if self.steps != 1 else []
            k.barrier()
            self._step(shared, step % buffers * size, accumulators)
            if buffers == 1 and copies:
                k.barrier()
            stage(copies, step + 1)
        if self._partial_sums:
            k.barrier()

        def store(rows: Sequence[Index], sums: Sequence[list[Scalar]]) -> None:
            results = [
                (row, vec4, totals[4 * j : 4 * j + 4])
                for row, totals in zip(rows, sums, strict=True)
                for j, vec4 in enumerate(vec4s)
            ]
            for row, vec4, totals in self._reduce_slices(results, shared, slice_):
                with k.below(tile_m * tiling.m + row, matmul.m) as i:
                    start = (batch * matmul.m + i) * matmul.n
                    self._store(fused, split, start, tile_n * (tiling.n // 4) + vec4, totals)

        if not self._has_long_epilogue:
            store(rows, accumulators.get())
            return
        # Registers cannot be indexed, so each iteration stores the first rows and rotates the rest.
        count = tiling.rows // _EPILOGUE_ITERATIONS
        with k.loop(_EPILOGUE_ITERATIONS, unroll=False) as group:
            sums = accumulators.get()
            store([self._row(rows[0], group * count + i) for i in range(count)], sums[:count])
            accumulators.set([*sums[count:], *sums[-count:]])

    @property
    def _has_large_block(self) -> bool:
        return self.tiling.team == 1 and self.tiling.rows * self.tiling.cols >= _LARGE_BLOCK

    @property
    def _repays_unrolling(self) -> bool:
        matmul, tiling = self.matmul.example, self.tiling
        is_long = matmul.batch * matmul.m * matmul.n * matmul.k >= _LONG_GEMM
        step = tiling.rows * tiling.cols * tiling.k // tiling.slices
        return is_long and step <= _MAX_UNROLLED_STEP

    @property
    def _has_long_epilogue(self) -> bool:
        """Whether a thread rounds or transforms many accumulators straight from its registers."""
        matmul, tiling = self.matmul, self.tiling
        if not self._has_large_block or tiling.slices > 1 or tiling.splits > 1:
            return False
        is_rounded = matmul.dtype != widened(matmul.dtype)
        return is_rounded or any(matmul.result in c.operands for c in matmul.body.commands)

    def _step(self, shared: Memory, start: Index, accumulators: k.Registers) -> None:
        """Accumulate one step, fully unrolled unless that would take too long to compile."""
        depth = self.tiling.k // self.tiling.slices
        unrolled = depth
        if self.spec.slow_compiler and self.tiling.team == 1:
            unrolled = 1
        elif self._has_large_block and not self._repays_unrolling:
            unrolled = math.gcd(depth, _UNROLLED_POSITIONS)
        with k.loop(depth // unrolled) as run:
            sums = accumulators.get()
            if unrolled == depth:
                self._accumulate(shared, start, sums)
            else:
                positions = [run * unrolled + i for i in range(unrolled)]
                self._multiply_add(shared, start, sums, positions)
            accumulators.set(sums)

    def _accumulate(self, shared: Memory, start: Index, sums: list[list[Scalar]]) -> None:
        """Add one step's products to `sums`. The step's tiles begin at `start`."""
        self._multiply_add(shared, start, sums, range(self.tiling.k // self.tiling.slices))

    def _multiply_add(
        self, shared: Memory, start: Index, sums: list[list[Scalar]], at: Sequence[Index | int]
    ) -> None:
        """Add the products at these K positions of the thread's slice."""
        slice_, rows, vec4s = self._thread_block()
        depth = self.tiling.k // self.tiling.slices
        for inner in (slice_ * depth + i for i in at):
            a_addresses = [start + self.a.address(inner, row // 4) for row in rows[::4]]
            b_addresses = [start + self.b.address(inner, vec4) for vec4 in vec4s]
            left = [x for address in a_addresses for x in shared.load4(address)]
            right = [y for address in b_addresses for y in shared.load4(address)]
            for x, row in zip(left, sums, strict=True):
                row[:] = [fma(x, y, total) for y, total in zip(right, row, strict=True)]

    def _thread_block(self) -> tuple[Index, list[Index], list[Index]]:
        """Return this thread's K slice, and its rows and vec4s of columns in the output tile."""
        tiling = self.tiling
        down, across = tiling.m // tiling.rows, tiling.n // tiling.cols
        slice_, position = divmod(k.thread(), down * across)
        y, x = divmod(position, across)
        if across > 8 and down % 4 == 0:
            # Warp tiling: 32 threads read fewer distinct vec4s as a 4 by 8 patch than as a line.
            patch, lane = divmod(position, 32)
            y, x = patch // (across // 8) * 4 + lane // 8, patch % (across // 8) * 8 + lane % 8
        rows = [self._row(y * 4, Index(i)) for i in range(tiling.rows)]
        return slice_, rows, [x + j * across for j in range(tiling.cols // 4)]

    def _row(self, first: Index, number: Index) -> Index:
        """Return a row of a thread's block. The threads' runs of four rows are interleaved."""
        run, lane = divmod(number, 4)
        return first + run * (self.tiling.m // self.tiling.rows * 4) + lane

    def _reduce_slices(
        self, results: list[tuple[Index, Index, Vec4]], shared: Memory, slice_: Index
    ) -> Iterator[tuple[Index, Index, Vec4]]:
        """Add up the partial sums of sliced-K, and distribute the results among the threads."""
        tiling, across = self.tiling, self.tiling.n // 4
        if tiling.slices == 1:
            yield from results
            return
        count = tiling.m * across
        for row, vec4, totals in results:
            shared.store4(slice_ * count + row * across + vec4, totals)
        k.barrier()
        for first in range(0, count, tiling.threads):
            with k.below(k.thread() + first, count) as item:
                partials = [shared.load4(item + s * count) for s in range(tiling.slices)]
                lanes = zip(*partials, strict=True)
                totals = [functools.reduce(operator.add, lane) for lane in lanes]
                yield item // across, item % across, totals

    def _store(self, fused: Fused, split: Index, start: Index, vec4: Index, totals: Vec4) -> None:
        """Store four results in the row that begins at `start`, skipping any beyond its end."""
        if self.matmul.n % 4 == 0:
            with k.below(vec4, self.matmul.n // 4) as j:
                self._epilogue(fused, split, [start + j * 4 + lane for lane in range(4)], totals)
            return
        for lane, total in enumerate(totals):
            with k.below(vec4 * 4 + lane, self.matmul.n) as j:
                self._epilogue(fused, split, [start + j], [total])

    def _epilogue(self, fused: Fused, split: Index, flats: list[Index], totals: Vec4) -> None:
        """Write the outputs or, with split-K, leave partial sums for the second launch."""
        matmul, body = self.matmul, self.matmul.body
        if self.tiling.splits > 1:
            offset = split * body.values[matmul.result].size
            fused.store(len(body.values), [offset + flat for flat in flats], totals)
        else:
            fused.write(body.outputs, flats, {matmul.result: totals})
