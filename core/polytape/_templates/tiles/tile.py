"""Swizzled tiles of 16-bit elements in workgroup memory, and the copies that fill them.

A tile is a series of *panels* of up to 64 columns. In each row of a panel, the 16-byte chunks are
permuted by an XOR with the row's number, so that eight rows of one chunk lie in different banks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from polytape._base.dtypes import uint32
from polytape._kernel import control as k
from polytape._kernel import instructions as op
from polytape._kernel import ir
from polytape._kernel.index import Index
from polytape._kernel.instructions import WIDE
from polytape._kernel.memory import Memory, Pointer, aligned_local
from polytape._kernel.scalar import Scalar, scalar
from polytape._templates.fused import Fused, packed_words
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
    """A chunk that this thread copies. Its row in the matrix is clamped."""

    target: Index
    row: Index
    chunk: Index
    in_rows: Scalar | None
    active: Scalar | None


def _own_runs(block: Block, tile: Tile, threads: Threads) -> Iterator[_Run]:
    first_row, position = divmod(threads.own, tile.row_chunks)
    for panel in range(tile.panels):
        for offset in range(0, tile.rows, threads.total // tile.row_chunks):
            row, chunk = first_row + offset, position + panel * tile.row_chunks
            active, row = k.is_below(row, tile.rows), row.clamp(tile.rows)
            source_row, rows = block.row + row, block.matrix.rows
            yield _Run(
                tile.chunk(row, chunk),
                source_row.clamp(rows),
                block.column // WIDE + chunk,
                k.is_below(source_row, rows),
                active,
            )


def copy_async(fused: Fused, block: Block, tile: Tile, threads: Threads) -> None:
    """Start to copy a block of a matrix that `is_copyable`."""
    chunks = block.matrix.columns // WIDE
    for run in _own_runs(block, tile, threads):
        view = block.matrix.masked_view(block.batch, run.row, run.chunk.clamp(chunks) * WIDE)
        assert view is not None
        masks = [fused.at(*x) if truth else ~fused.at(*x) for x, truth in view.conditions]
        inside = k.all_of(run.in_rows, k.is_below(run.chunk, chunks), *masks)
        source, chunk = fused.memory[view.value], view.flat // WIDE
        with k.when(run.active):
            op.copy_async(tile.memory, run.target, source, chunk, inside)


def copy_through_registers(
    fused: Fused, block: Block, tile: Tile, threads: Threads
) -> Callable[[], None]:
    """Start the loads for a block of any matrix. The returned function computes and stores it."""
    matrix, runs = block.matrix, list(_own_runs(block, tile, threads))
    columns = [k.clamped_run(run.chunk, WIDE, matrix.columns) for run in runs]
    elements = [
        [matrix.element(block.batch, run.row, column) for column, _ in own]
        for run, own in zip(runs, columns, strict=True)
    ]
    fused.prefetch(element for own in elements for element in own)

    def finish() -> None:
        for run, own_columns in zip(runs, columns, strict=True):
            values = [matrix.read(fused, block.batch, run.row, x) for x, _ in own_columns]
            masks = [k.all_of(run.in_rows, inside) for _, inside in own_columns]
            if matrix.columns % WIDE:
                values = [k.masked(mask, x, 0) for mask, x in zip(masks, values, strict=True)]
                words = packed_words(values, matrix.dtype)
            else:
                words = [k.masked(masks[0], word, 0) for word in packed_words(values, matrix.dtype)]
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
