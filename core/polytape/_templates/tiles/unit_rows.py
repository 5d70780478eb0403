"""`RowTiles` on a matrix unit. The weights are rounded to 16 bits, and stay in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from polytape._base.symbolic.sizes import hint, is_static
from polytape._device_spec import DeviceSpec, MatrixUnit
from polytape._kernel import control as k
from polytape._kernel import instructions as op
from polytape._kernel.builder import current
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar
from polytape._templates.fused import Fused
from polytape._templates.tiles.matrix import Block
from polytape._templates.tiles.mma import STEP, SUBGROUP, Accumulator, Operand, Team, Words
from polytape._templates.tiles.pipeline import Pipeline, local_bytes_at, start_copies
from polytape._templates.tiles.rows import Epilogue, Step, Streamed, Sums, Values
from polytape._templates.tiles.tile import Threads, Tile, panel_columns, tile_memory

_ALIGNED_CHUNKS = 64  # A tile starts at a multiple of so many.
_STAGING_CHUNKS = STEP * 8  # The widest panel that a subgroup drains.


def padded(columns: int) -> int:
    """Return the columns of the tile that holds so many."""
    return columns + -columns % 32


@dataclass(frozen=True)
class UnitLayout:
    """Each of `teams` teams keeps `team_rows` rows.

    Attributes:
        in_registers: Whether the resident operands are in registers, and not in tiles.
        occupancy: The workgroups that should share a core.
    """

    unit: MatrixUnit
    spec: DeviceSpec
    teams: int
    team_rows: int
    block: int
    in_registers: bool = True
    occupancy: int = 1
    stages_bias = has_varying_steps = True

    @property
    def threads(self) -> int:
        return self.teams * self.unit.threads

    @property
    def rows(self) -> int:
        return self.teams * self.team_rows

    def open(self, fused: Fused) -> _UnitTiles:
        return _UnitTiles(self, fused)

    def __str__(self) -> str:
        return f"tensor-{self.rows}x{self.block}"


class _UnitTiles:
    lanes = 4

    def __init__(self, layout: UnitLayout, fused: Fused) -> None:
        self._layout, self._fused, self._team = layout, fused, Team(layout.unit)
        current().body.occupancy = layout.occupancy
        self._first = op.subgroup_uniform(k.thread() // layout.unit.threads) * layout.team_rows
        self.own_rows = [self._first + row for row in self._team.own_rows(layout.team_rows)]
        self.own_columns, self.lane = self._team.own_columns(layout.block), k.thread() % 4
        self._pending: list[tuple[Accumulator, Words]] = []

    def maximum(self, a: Scalar, b: Scalar) -> Scalar:
        return op.max_number(a, b)

    def row_reduce(
        self, values: Sequence[Scalar], combine: Callable[[Scalar, Scalar], Scalar]
    ) -> list[Scalar]:
        return [self._team.row_reduce(value, combine) for value in values]

    def accumulator(self, columns: int) -> Accumulator:
        return self._team.accumulator(self._layout.team_rows, padded(columns))

    def _shapes(self, streamed: Streamed) -> list[tuple[Block, int, int]]:
        """Return each block of a stage with the size of its tile."""
        rows, block = self._layout.rows, self._layout.block
        shapes = [(x, block, padded(x.matrix.columns)) for x in streamed.blocks]
        if streamed.bias is not None:
            transposed = streamed.transposed
            shapes.append(
                (streamed.bias, block, rows) if transposed else (streamed.bias, rows, block)
            )
        return shapes

    def _place(
        self, shapes: list[tuple[Block, int, int]], start: Index
    ) -> list[tuple[Block, Tile]]:
        placed = []
        for block, rows, columns in shapes:
            placed.append((block, Tile(self._memory, start, rows, columns)))
            start += _chunks(rows * columns // 8)
        return placed

    def _allocate(self, stage: int, resident: int, steps: int) -> tuple[int, int]:
        """Given sizes in chunks, return the number of stages and where the resident tiles start."""
        layout, staging = self._layout, self._layout.threads // SUBGROUP * _STAGING_CHUNKS
        room = local_bytes_at(layout.spec, layout.occupancy) // 16
        for stages in (3, 2) if steps > 2 else (2,):
            # Operands that move on to registers pass through the stage that is filled last.
            start = stage * (stages - 1 if layout.in_registers or steps == 1 else stages)
            size = max(start + resident, stage * (stages if steps > 1 else 1), staging)
            if size <= room:
                break
        self._memory = tile_memory(size * 16)
        return stages, start

    @contextmanager
    def stream(
        self, resident: Sequence[Block], steps: Index, streamed: Callable[[Index], Streamed]
    ) -> Iterator[Step]:
        layout, team, example = self._layout, self._team, streamed(Index())
        tile_chunks = sum(
            _chunks(rows * columns // 8) for _, rows, columns in self._shapes(example)
        )
        stage_chunks = tile_chunks + (_chunks(layout.block) if example.statistics else 0)
        kept = [(block, layout.rows, padded(block.matrix.columns)) for block in resident]
        kept_chunks = sum(rows * columns // 8 for _, rows, columns in kept)
        most_steps = steps.high if is_static(steps.high) else max(hint(steps.high), 2)
        stages, start = self._allocate(stage_chunks, kept_chunks, most_steps)

        def copies(stage: Index, step: Index) -> list[tuple[Block, Tile]]:
            return self._place(self._shapes(streamed(step)), stage * stage_chunks)

        def copy_statistics(stage: Index, step: Index) -> None:
            statistics = streamed(step).statistics
            if statistics is not None:
                with k.below(k.thread(), layout.block) as i:
                    source, target = statistics[0], stage * stage_chunks + tile_chunks + i
                    row = (statistics[1] + i).clamp(source.size // 4)
                    op.copy_async(self._memory, target, source, row, None)

        placed = self._place(kept, Index(start))
        finish = start_copies(self._fused, placed, Threads(k.thread(), layout.threads))
        pipeline = Pipeline(self._fused, team, steps, stages, copies, copy_statistics)
        finish()
        operands: list[Any] = [Operand(tile, self._first) for _, tile in placed]
        if layout.in_registers:
            pipeline.wait_for_first()
            operands = [team.load(x, layout.team_rows, x.tile.columns) for x in operands]
        with pipeline.loop() as (stage, step):
            tiles = [tile for _, tile in copies(stage, step)]

            def statistics() -> list[list[Scalar]]:
                first = stage * stage_chunks + tile_chunks
                words = (op.load_local_words(self._memory, first + i) for i in self.own_columns)
                return [[word.as_float() for word in vec4] for vec4 in words]

            def bias() -> Values:
                operand = Operand(tiles[-1], self._first, example.transposed)
                return team.as_values(team.load(operand, layout.team_rows, layout.block))

            yield Step(step, operands, tiles[: len(example.blocks)], bias, statistics)
        op.wait_copies(0)  # There may have been no step to wait for the resident tiles.
        k.barrier()  # `drain` reuses the stages.

    def unless_hidden(self, is_visible: Scalar | None) -> AbstractContextManager[None]:
        return k.when(is_visible)

    def product(self, resident: Any, block: Any) -> Accumulator:
        sums = self._team.accumulator(self._layout.team_rows, block.rows)
        self._team.multiply(sums, resident, Operand(block, Index()), block.columns)
        self._pending.append((sums, []))
        return sums

    def accumulate(self, *products: tuple[Sums, Values, Any]) -> None:
        operands = [self._team.as_operand(weights) for _, weights, _ in products]
        for (sums, _, block), words in zip(products, operands, strict=True):
            assert isinstance(sums, Accumulator)
            self._team.multiply(sums, words, Operand(block, Index(), transposed=True), block.rows)
            self._pending.append((sums, words))

    def wait(self) -> None:
        sums, operands = zip(*self._pending, strict=True)
        self._team.wait(*sums, operands=operands)
        self._pending.clear()

    def drain(self, values: Values, epilogue: Epilogue) -> None:
        def shifted(own: list[Index], starts: list[Index]) -> Callable[[Values], None]:
            return epilogue([self._first + row for row in own], starts)

        # A subgroup has the same place for values of any width, so no barrier separates two drains.
        start = k.thread() // SUBGROUP * _STAGING_CHUNKS
        staging = Tile(self._memory, start, STEP, panel_columns(4 * len(values[0])))
        self._team.drain(values, staging, Index(), shifted)


def _chunks(count: int) -> int:
    return count + -count % _ALIGNED_CHUNKS
