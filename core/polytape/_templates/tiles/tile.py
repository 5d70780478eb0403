"""Swizzled tiles of 16-bit elements in workgroup memory, and the copies that fill them.

A tile is a series of *panels* of up to 64 columns. In each row of a panel, the 16-byte chunks are
permuted by an XOR with the row's number, so that eight rows of one chunk lie in different banks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from polytape._base.dtypes import uint32
from polytape._base.symbolic.bounds import gcd
from polytape._kernel import control as k
from polytape._kernel import instructions as op
from polytape._kernel import ir
from polytape._kernel.index import Index
from polytape._kernel.instructions import WIDE
from polytape._kernel.memory import Memory, Pointer, aligned_local
from polytape._kernel.scalar import Scalar, scalar
from polytape._templates.fused import Fused
from polytape._templates.tiles.matrix import Block, Matrix

_SWIZZLE_BYTES = 1024  # The pattern repeats after so many.


def tile_memory(nbytes: int) -> Memory:
    """Allocate the array of words that holds a kernel's tiles."""
    return aligned_local(uint32, nbytes // 4, 1, _SWIZZLE_BYTES)


@dataclass(frozen=True)
class Tile:
    """A tile that begins at the chunk `start`. Its sizes are multiples of 16."""

    memory: Memory
    start: Index
    rows: int
    columns: int

    @property
    def row_chunks(self) -> int:
        """The chunks in one row of a panel."""
        return panel_columns(self.columns) // WIDE

    @property
    def panels(self) -> int:
        return self.columns // panel_columns(self.columns)

    @property
    def end(self) -> Index:
        return self.start + self.rows * self.columns // WIDE

    def chunk(self, row: Index, chunk: Index) -> Index:
        """Return where a chunk of a row is in `memory`."""
        count = self.row_chunks
        panel, position = divmod(chunk, count)
        swizzled = scalar(position) ^ scalar(row // (8 // count) % count)
        return self.start + (panel * self.rows + row) * count + Index.symbol(swizzled.term, count)

    def pointer(self, row: Index, panel: Index) -> Pointer:
        """Return a pointer to a panel's row, which is a multiple of eight."""
        return self.memory.pointer(
            (self.start + (panel * self.rows + row) * self.row_chunks) * 4, 4
        )


def panel_columns(columns: int) -> int:
    return min(columns & -columns, 64)


class Threads(NamedTuple):
    """The threads that share a copy: this one's number, and how many there are."""

    own: Index
    total: int


class _Run(NamedTuple):
    """A chunk that this thread copies. Its row and columns in the matrix are clamped."""

    target: Index
    row: Index
    columns: list[tuple[Index, Scalar | None]]
    in_rows: Scalar | None
    active: Scalar | None


def _own_runs(block: Block, tile: Tile, threads: Threads) -> Iterator[_Run]:
    matrix, count = block.matrix, tile.row_chunks
    # Of quantized weights, a thread takes the adjacent chunks that it can load at once.
    adjacent = 16 // matrix.bits if matrix.is_quantized else 1
    adjacent = (
        gcd(adjacent, count // 2, matrix.columns // WIDE) if matrix.columns % WIDE == 0 else 1
    )
    first_row, position = divmod(threads.own, count // adjacent)
    offsets = range(0, tile.rows, threads.total * adjacent // count)
    for panel, offset in itertools.product(range(tile.panels), offsets):
        row, first = first_row + offset, position * adjacent + panel * count
        active, row = k.is_below(row, tile.rows), row.clamp(tile.rows)
        source_row, run = block.row + row, (block.column // WIDE + first) // adjacent
        columns = k.clamped_run(run, WIDE * adjacent, matrix.columns)
        for i in range(adjacent):
            own = columns[i * WIDE : (i + 1) * WIDE]
            in_rows = k.is_below(source_row, matrix.rows)
            yield _Run(
                tile.chunk(row, first + i), source_row.clamp(matrix.rows), own, in_rows, active
            )


def copy_async(fused: Fused, block: Block, tile: Tile, threads: Threads) -> None:
    """Start to copy a block of a matrix that `is_copyable`."""
    for run in _own_runs(block, tile, threads):
        column, in_columns = run.columns[0]
        view = block.matrix.masked_view(block.batch, run.row, column)
        assert view is not None
        masks = [fused.at(*x) if truth else ~fused.at(*x) for x, truth in view.conditions]
        inside = k.all_of(run.in_rows, in_columns, *masks)
        source, chunk = fused.memory[view.value], view.flat // WIDE
        with k.when(run.active):
            op.copy_async(tile.memory, run.target, source, chunk, inside)


def copy_through_registers(
    fused: Fused, block: Block, tile: Tile, threads: Threads
) -> Callable[[], None]:
    """Start the loads for a block of any matrix. The returned function computes and stores it."""
    matrix, runs = block.matrix, list(_own_runs(block, tile, threads))
    fused.prefetch(
        matrix.element(block.batch, x.row, column) for x in runs for column, _ in x.columns
    )

    def finish() -> None:
        for run in runs:
            values = [matrix.read(fused, block.batch, run.row, x) for x, _ in run.columns]
            masks = [k.all_of(run.in_rows, inside) for _, inside in run.columns]
            if matrix.columns % WIDE:
                values = [k.masked(mask, x, 0) for mask, x in zip(masks, values, strict=True)]
                words = fused.words(values, matrix.dtype)
            else:
                words = [k.masked(masks[0], x, 0) for x in fused.words(values, matrix.dtype)]
            with k.when(run.active):
                op.store_local_words(tile.memory, run.target, words)

    return finish


def tensor_map(matrix: Matrix, rows: int, columns: int) -> ir.TensorMap:
    """Return the tensor map whose box is one panel of such a tile, for a `strided` matrix."""
    assert matrix.strided is not None
    view, digits = matrix.strided
    return view._replace(box=(panel_columns(columns), rows, *(1 for _ in digits)))


def copy_bulk(fused: Fused, block: Block, tile: Tile, barrier: Pointer) -> None:
    """Start to copy a block of a matrix that is `strided`. One thread does so for all."""
    assert block.matrix.strided is not None
    view = tensor_map(block.matrix, tile.rows, tile.columns)
    outer: Sequence[Index] = [
        block.batch // divisor % modulus for divisor, modulus in block.matrix.strided.batch_digits
    ]
    fused.memory[view.memory].mark_read()
    for panel in range(tile.panels):
        coordinates = [block.column + panel * view.box[0], block.row, *outer]
        op.copy_bulk(tile.pointer(Index(), Index(panel)), barrier, view, coordinates)
