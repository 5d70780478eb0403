"""Multiplies tiles on a matrix unit, into accumulators in registers.

    sums = unit.accumulator(64, 128)
    unit.multiply(sums, a, b, depth=64);  unit.wait(sums)
    unit.drain(sums.get(), ...)        # passes runs of eight results to an epilogue

Templates see an accumulator only as each thread's rows and columns, so they do not depend on the
unit's layout. A unit with an opaque layout can give the same view through workgroup memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from polytape._base.dtypes import DType, float32, named
from polytape._device_spec import DeviceSpec, FragmentLayout, MatrixUnit
from polytape._kernel import control as k
from polytape._kernel import instructions as op
from polytape._kernel import ir
from polytape._kernel.index import Index
from polytape._kernel.instructions import WIDE
from polytape._kernel.scalar import Scalar, constant, scalar, where
from polytape._templates.fused import unpacked
from polytape._templates.tiles.rows import Epilogue, Values
from polytape._templates.tiles.tile import Tile, panel_columns

SUBGROUP = 32
STEP = 16  # The K of one instruction, and the rows that a subgroup holds of it.
# Lane `4 * g + t` holds word `t` of row `g` of each 8 by 8 block, as `load_fragments` gives it.
_LANES = ((0, 2), (0, 4), (1, 0), (2, 0), (4, 0))
_LAYOUTS = (
    FragmentLayout(_LANES, ((0, 1), (8, 0), (0, 8))),
    FragmentLayout(tuple((column, row) for row, column in _LANES), ((1, 0), (8, 0))),
    FragmentLayout(_LANES, ((0, 1), (8, 0))),
)

Words = list[list[list[Scalar]]]  # Its registers of A, by block of rows and then by step.


def tile_units(spec: DeviceSpec, dtype: DType) -> list[MatrixUnit]:
    """Return the units that can multiply tiles of this dtype, the fastest first."""
    if not spec.async_copies or spec.subgroup != SUBGROUP:
        return []
    usable = [
        unit
        for unit in spec.matrix_units
        if (unit.dtype, unit.accumulator, unit.layouts) == (dtype.name, "float32", _LAYOUTS)
        and unit.shape == (unit.threads // SUBGROUP * STEP, 8, STEP)
    ]
    return sorted(usable, key=lambda unit: not unit.asynchronous)


class Operand(NamedTuple):
    """A tile as an operand, from the position `first` along M or N on.

    Attributes:
        transposed: Whether K runs down the tile's rows, and not along them.
    """

    tile: Tile
    first: Index
    transposed: bool = False


class Accumulator:
    """A team's block of float32 sums, which starts at zero."""

    def __init__(self, blocks: int, columns: int) -> None:
        self.blocks, self.columns = blocks, columns
        self.registers = k.Registers([[constant(0, float32)] * (columns // 2)] * blocks)

    @property
    def names(self) -> list[ir.Name]:
        return [name for block in self.registers.names for name in block]

    def get(self) -> Values:
        pairs = range(0, self.columns // 2, 4)
        return [
            [block[i + 2 * half + j] for i in pairs for j in (0, 1)]
            for block in self.registers.get()
            for half in (0, 1)
        ]

    def set(self, values: Values) -> None:
        pairs = range(0, self.columns // 4, 2)
        self.registers.set(
            [
                [row[i + j] for i in pairs for row in (upper, lower) for j in (0, 1)]
                for upper, lower in zip(values[::2], values[1::2], strict=True)
            ]
        )


class Team:
    """The threads that execute a unit's instruction together, as one of them sees it."""

    def __init__(self, unit: MatrixUnit) -> None:
        self.unit, self.dtype = unit, named(unit.dtype)
        self.lane = k.thread() % SUBGROUP
        self._first_row = k.thread() % unit.threads // SUBGROUP * STEP

    def accumulator(self, rows: int, columns: int) -> Accumulator:
        return Accumulator(rows // self.unit.shape[0], columns)

    def own_rows(self, rows: int) -> list[Index]:
        """Return the rows that this thread holds of a block of so many."""
        first = self._first_row + self.lane // 4
        return [first + i + half for i in range(0, rows, self.unit.shape[0]) for half in (0, 8)]

    def own_columns(self, columns: int) -> list[Index]:
        return [self.lane % 4 * 2 + i + j for i in range(0, columns, 8) for j in (0, 1)]

    def row_reduce(self, value: Scalar, combine: Callable[[Scalar, Scalar], Scalar]) -> Scalar:
        """Combine a value among the threads that share a row. All of them get the result."""
        for mask in (1, 2):
            value = combine(value, k.shuffle_xor(value, mask))
        return value

    def vec4s(self, values: Values) -> Iterator[tuple[Index, Index, list[Scalar]]]:
        """Exchange values with the next lane. Yield each resulting vec4 with its position."""
        is_odd, rows = (
            scalar(self.lane % 2) == 1,
            self.own_rows(len(values) // 2 * self.unit.shape[0]),
        )
        for row, upper, lower in zip(rows[::2], values[::2], values[1::2], strict=True):
            for i in range(0, len(upper), 2):
                got = [k.shuffle_xor(where(is_odd, upper[j], lower[j]), 1) for j in (i, i + 1)]
                odd, even = [*got, *lower[i : i + 2]], [*upper[i : i + 2], *got]
                run = [where(is_odd, x, y) for x, y in zip(odd, even, strict=True)]
                yield row + self.lane % 2 * 8, self.lane // 2 % 2 * 4 + 4 * i, run

    def as_operand(self, values: Values) -> Words:
        """Round an accumulator's values, for use as A."""
        return [
            [
                [op.pack(row[j], row[j + 1], self.dtype) for j in (i, i + 2) for row in rows]
                for i in range(0, len(rows[0]), 4)
            ]
            for rows in zip(values[::2], values[1::2], strict=True)
        ]

    def as_values(self, words: Words) -> Values:
        """Return the elements of A in an accumulator's order, which undoes `as_operand`."""
        return [
            [unpacked(step[half::2], i, self.dtype) for step in block for i in range(4)]
            for block in words
            for half in (0, 1)
        ]

    def load(self, a: Operand, rows: int, depth: int) -> Words:
        """Load a block of A into registers."""
        blocks = range(0, rows, self.unit.shape[0])
        return [[self._load_a(a, i, step) for step in range(depth // STEP)] for i in blocks]

    def multiply(self, sums: Accumulator, a: Operand | Words, b: Operand, depth: int) -> None:
        """Start `sums += a @ b`. Call `wait` before using `sums`, or changing the tiles."""
        if self.unit.asynchronous:
            self._multiply_async(sums, a, b, depth)
            return
        totals = sums.registers.get()
        for step in range(depth // STEP):
            left = [
                self._load_a(a, i * STEP, step) if isinstance(a, Operand) else a[i][step]
                for i in range(sums.blocks)
            ]
            for column in range(0, sums.columns, STEP):
                right = self._load_b(b, column, step)
                for words, block in zip(left, totals, strict=True):
                    for half in (0, 2):
                        own = slice(column // 2 + 2 * half, column // 2 + 2 * half + 4)
                        pair = right[half : half + 2]
                        block[own] = k.matrix_multiply(self.unit.op, words, pair, block[own])
        sums.registers.set(totals)

    def wait(self, *sums: Accumulator, operands: Sequence[Words] = (), pending: int = 0) -> None:
        """Wait for all but the last `pending` multiplications, which used these registers."""
        if self.unit.asynchronous:
            names = [name for accumulator in sums for name in accumulator.names]
            op.wait_mma(pending, names, [word for a in operands for word in _flat(a)])

    def publish(self) -> None:
        """Let the unit see what has been stored in tiles. A barrier must follow or precede this."""
        if self.unit.asynchronous:
            op.publish_tiles()

    def _multiply_async(
        self, sums: Accumulator, a: Operand | Words, b: Operand, depth: int
    ) -> None:
        op.begin_mma(sums.names, [] if isinstance(a, Operand) else _flat(a))
        for step in range(depth // STEP):
            for i, names in enumerate(sums.registers.names):
                row = i * self.unit.shape[0]
                left = _in_tile(a, row, step) if isinstance(a, Operand) else a[i][step]
                op.multiply_async(self.unit.op, names, left, _in_tile(b, 0, step))
        op.commit_mma()

    def _load_a(self, a: Operand, row: int, step: int) -> list[Scalar]:
        return self._load(a, self._first_row + row, step, self.lane // 8 % 2, self.lane // 16)

    def _load_b(self, b: Operand, column: int, step: int) -> list[Scalar]:
        return self._load(b, Index(column), step, self.lane // 16, self.lane // 8 % 2)

    def _load(
        self, x: Operand, outer: Index, step: int, outer_half: Index, inner_half: Index
    ) -> list[Scalar]:
        """Load 16 by 16 elements. The halves say which 8 by 8 block this lane points into."""
        outer_block, inner_block = (x.first + outer) // 8 + outer_half, inner_half + 2 * step
        rows, chunk = (inner_block, outer_block) if x.transposed else (outer_block, inner_block)
        position = x.tile.chunk(rows * 8 + self.lane % 8, chunk)
        return op.load_fragments(x.tile.memory, position, transposed=x.transposed)

    def drain(self, values: Values, staging: Tile, subgroup: Index, epilogue: Epilogue) -> None:
        """Round the values, and pass them to the epilogue in runs of eight adjacent columns.

        They go through the subgroup's 16 rows of `staging`, a panel at a time, so that the
        epilogue's accesses are coalesced. It is a loop, so that its code is generated only once.
        """
        words, count = self.as_operand(values), staging.row_chunks
        panels, first = len(values[0]) * 4 // staging.columns, subgroup * STEP
        with k.loop(len(words) * panels, unroll=False) as piece:
            block, panel = divmod(piece, panels)
            rows = [self.lane // count + i for i in range(0, STEP, SUBGROUP // count)]
            origin, chunk = block * self.unit.shape[0] + self._first_row, self.lane % count
            finish = epilogue([origin + row for row in rows], [(panel * count + chunk) * WIDE])
            targets = [
                staging.chunk(first + self.lane // 4 + half, Index(i)) * 4 + self.lane % 4
                for i in range(count)
                for half in (0, 8)
            ]
            own = _flat(words)
            for i in range(len(words) * panels):
                with k.when(scalar(piece) == i if piece.terms else None):
                    for target, word in zip(targets, own[i * 2 * count :], strict=False):
                        staging.memory.store(target, word)
            op.subgroup_barrier()
            runs = [
                op.load_local_words(staging.memory, staging.chunk(first + x, chunk)) for x in rows
            ]
            op.subgroup_barrier()
            finish([[unpacked(run, lane, self.dtype) for lane in range(WIDE)] for run in runs])


def staging_bytes(threads: int, columns: int) -> int:
    """Return the workgroup memory that `drain` needs for blocks of so many columns."""
    return threads // SUBGROUP * STEP * panel_columns(columns) * 2


def _flat(words: Words) -> list[Scalar]:
    return [word for block in words for step in block for word in step]


def _in_tile(x: Operand, outer: int, step: int) -> op.TileOperand:
    tile, row_bytes = x.tile, x.tile.row_chunks * 16
    width, panel_bytes = row_bytes // 2, tile.rows * row_bytes
    row, column = (step * STEP, outer) if x.transposed else (outer, step * STEP)
    start = (
        tile.pointer(Index(), x.first // width) if x.transposed else tile.pointer(x.first, Index())
    )
    offset = column // width * panel_bytes + row * row_bytes + column % width * 2
    return op.TileOperand(start, offset, panel_bytes, row_bytes, int(x.transposed))
