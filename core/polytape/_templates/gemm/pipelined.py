"""Pipelined GEMM on matrix units, for fp16 and bf16 operands, with any prologue and epilogue.

    for each step along K:  copy tiles of A and B, several steps ahead;  sums += A @ B
    pass the rounded sums to the epilogue in runs of eight

A convolution is the same kernel: its A is a view of windows, whose padding the copies fill with
zeros. With bulk copies, the kernel is warp-specialized and persistent. Its two consumers then
either share each output tile, or alternate (ping-pong), so that one's epilogue overlaps the
other's multiplications.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from polytape._base.dtypes import int32
from polytape._base.symbolic.bounds import gcd, maximum, minimum
from polytape._base.symbolic.sizes import hint, is_static
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel import instructions as op
from polytape._kernel import ir
from polytape._kernel.builder import current
from polytape._kernel.index import Index
from polytape._kernel.instructions import WIDE
from polytape._kernel.memory import Memory
from polytape._kernel.scalar import Scalar, scalar, where
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.gemm.pipelined_config import Config
from polytape._templates.gemm.problem import Matmul, Operand
from polytape._templates.reduce.kernel import combine_partials
from polytape._templates.tiles import mma
from polytape._templates.tiles.matrix import Block
from polytape._templates.tiles.mma import SUBGROUP, Accumulator, Team
from polytape._templates.tiles.pipeline import Pipeline
from polytape._templates.tiles.rows import Values
from polytape._templates.tiles.specialized import CONSUMERS, Ring
from polytape._templates.tiles.tile import (
    Tile,
    panel_columns,
    tensor_map,
    tile_memory,
)

_BAND_ROWS = 2048  # Tiles are ordered in bands of so many rows, whose operands stay in the cache.


class _Position(NamedTuple):
    """An output tile: its part of split-K, its batch, and its first row and column."""

    split: Index
    batch: Index
    row: Index
    column: Index


class PipelinedGemm:
    """The kernel for one matmul and one configuration."""

    def __init__(self, matmul: Matmul, config: Config, spec: DeviceSpec) -> None:
        self.matmul, self.config, self.spec = matmul, config, spec
        self.steps = ceil_div(matmul.k, config.k * config.splits)
        self.tiles = config.tiles(matmul) * config.splits
        self.workgroups = minimum(self.tiles, spec.cores) if config.specialized else self.tiles

    def candidate(self) -> Candidate:
        config = self.config
        emit = self._emit_specialized if config.specialized else self._emit
        part = Part(config.threads, self.workgroups, emit)
        if config.splits == 1:
            return Candidate(str(config), (part,))
        reduction = self.matmul.as_reduction(contiguous_rows=False)
        combine, scratch = combine_partials(reduction, config.splits, self.spec)
        return Candidate(str(config), (part, combine), scratch)

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        config, fused = self.config, Fused(self.matmul.body, memory, wide=True)
        current().body.occupancy = config.occupancy
        team, shared = Team(config.unit), tile_memory(config.local_bytes)
        position = self._position(workgroup)
        corner = self._corner(op.subgroup_uniform(k.thread() // config.unit.threads))

        def copies(stage: Index, step: Index) -> list[tuple[Block, Tile]]:
            return self._copies(shared, position, stage, step)

        pipeline = Pipeline(fused, team, Index(self.steps), config.stages, copies)
        sums = team.accumulator(*config.team_block)
        with pipeline.loop() as (stage, _):
            self._multiply(team, sums, shared, stage, corner)
            team.wait(sums)
        k.barrier()  # The epilogue reuses the stages.
        self._store(fused, team, sums.get(), position, corner, shared, Index())

    def _emit_specialized(self, memory: Sequence[Memory], workgroup: Index) -> None:
        matmul, config, fused = self.matmul, self.config, Fused(self.matmul.body, memory, wide=True)
        current().body.occupancy = 1
        team, shared = Team(config.unit), tile_memory(config.local_bytes)
        number = op.subgroup_uniform(k.thread() // config.unit.threads)
        matrices = [matmul.a.matrix, matmul.b.matrix]
        with k.when(scalar(k.thread()) == CONSUMERS * config.unit.threads):
            for matrix, tile in zip(matrices, self._tiles(shared, Index()), strict=True):
                if matrix.strided is not None:
                    op.prefetch_tensor_map(tensor_map(matrix, tile.rows, tile.columns))
        ring = Ring(fused, team, matrices, config.stages, config.down)
        if self.spec.dependent_launch:
            current().add(ir.Wait())
        stride = self.workgroups if is_static(self.workgroups) else self.spec.cores
        own_tiles = (self.tiles + stride - 1 - workgroup) // stride
        producer_registers, consumer_registers = config.registers(is_all_bulk=ring.is_all_bulk)

        # The latency of loading quantized weights is shared by as many steps as registers allow.
        is_quantized = any(x.is_quantized for x in matrices)
        together = gcd(self.steps, 4 if producer_registers > 96 else 2) if is_quantized else 1

        def position(turn: Index) -> _Position:
            return self._position((turn * stride + workgroup).clamp(self.tiles))

        with ring.producer(number, producer_registers), k.loop(own_tiles, unroll=False) as turn:
            at = position(turn)
            with k.loop(self.steps // together, unroll=False) as group:
                steps = [group * together + i for i in range(together)]
                counts = {turn * self.steps + step: step for step in steps}
                ring.fill(
                    {n: self._copies(shared, at, n % config.stages, i) for n, i in counts.items()}
                )

        op.claim_registers(consumer_registers)
        consumer, alternates = number.assume_below(CONSUMERS), config.down == 1
        corner = self._corner(Index() if alternates else consumer)
        own_turns = (own_tiles + 1 - consumer) // 2 if alternates else own_tiles
        with k.loop(own_turns, unroll=False) as own_turn:
            turn = own_turn * 2 + consumer if alternates else own_turn
            sums = team.accumulator(*config.team_block)
            if alternates:
                ring.wait_for_turn(consumer, own_turn)
            with k.loop(self.steps, unroll=False) as step:
                count = turn * self.steps + step
                ring.acquire(count)
                self._multiply(team, sums, shared, count % config.stages, corner)
                if self.steps != 1:
                    team.wait(pending=1)
                    with k.when(scalar(step) > 0):
                        ring.release(count + (config.stages - 1))
            if alternates:
                ring.pass_turn(consumer)
            team.wait(sums)
            ring.release((turn + 1) * self.steps - 1)
            staging = Index(config.stages * config.stage_bytes // 16)
            self._store(fused, team, sums.get(), position(turn), corner, shared, staging)

    def _position(self, tile: Index) -> _Position:
        matmul, config = self.matmul, self.config
        down, across = ceil_div(matmul.m, config.m), ceil_div(matmul.n, config.n)
        outer, tile = divmod(tile, down * across)
        split, batch = divmod(outer, matmul.batch)
        height = _BAND_ROWS // config.m if hint(across) * config.n > 2 * _BAND_ROWS else 1
        if is_static(down):
            height = min(height, down)
        band, within = divmod(tile, height * across)
        column, row = divmod(within, height)
        if down % height:
            is_last, (last_column, last_row) = (
                scalar(band) == down // height,
                divmod(within, maximum(down % height, 1)),
            )
            row = _choose(is_last, last_row, row, height)
            column = _choose(is_last, last_column, column, across)
        return _Position(split, batch, (band * height + row) * config.m, column * config.n)

    def _corner(self, team: Index) -> tuple[Index, Index]:
        """Return the first row and column of a team's block in the output tile."""
        (rows, columns), (y, x) = self.config.team_block, divmod(team, self.config.across)
        return y * rows, x * columns

    def _tiles(self, shared: Memory, stage: Index) -> list[Tile]:
        config, tiles = self.config, []
        start = stage * (config.stage_bytes // 16)
        for operand, outer in ((self.matmul.a, config.m), (self.matmul.b, config.n)):
            shape = (outer, config.k) if operand.inner_contiguous else (config.k, outer)
            tiles.append(Tile(shared, start, *shape))
            start = tiles[-1].end
        return tiles

    def _copies(
        self, shared: Memory, position: _Position, stage: Index, step: Index
    ) -> list[tuple[Block, Tile]]:
        inner = (position.split * self.steps + step) * self.config.k

        def block(operand: Operand, outer: Index) -> Block:
            corner = (outer, inner) if operand.inner_contiguous else (inner, outer)
            return Block(operand.matrix, position.batch, *corner)

        blocks = block(self.matmul.a, position.row), block(self.matmul.b, position.column)
        return list(zip(blocks, self._tiles(shared, stage), strict=True))

    def _multiply(
        self,
        team: Team,
        sums: Accumulator,
        shared: Memory,
        stage: Index,
        corner: tuple[Index, Index],
    ) -> None:
        operands = zip(
            self._tiles(shared, stage), corner, (self.matmul.a, self.matmul.b), strict=True
        )
        a, b = (mma.Operand(tile, first, not x.inner_contiguous) for tile, first, x in operands)
        team.multiply(sums, a, b, self.config.k)

    def _store(
        self,
        fused: Fused,
        team: Team,
        values: Values,
        position: _Position,
        corner: tuple[Index, Index],
        shared: Memory,
        start: Index,
    ) -> None:
        config = self.config
        position = position._replace(
            row=position.row + corner[0], column=position.column + corner[1]
        )
        if config.splits > 1:
            self._store_partial_sums(fused, team, values, position)
            return
        subgroups = config.consumer_threads // SUBGROUP
        staging = Tile(shared, start, subgroups * mma.STEP, panel_columns(config.team_block[1]))
        subgroup = (k.thread() // SUBGROUP).assume_below(subgroups)
        team.drain(values, staging, subgroup, functools.partial(self._epilogue, fused, position))

    def _epilogue(
        self, fused: Fused, position: _Position, rows: list[Index], starts: list[Index]
    ) -> Callable[[Values], None]:
        matmul, outputs, groups = self.matmul, self.matmul.body.outputs, []
        width = gcd(matmul.n, WIDE)  # So many results are all inside or all outside.
        for row, first_column in itertools.product(rows, starts):
            first = self._row_start(position, row)
            for i in range(WIDE // width):
                run = (position.column + first_column) // width + i
                columns = k.clamped_run(run, width, matmul.n)
                inside = k.all_of(k.is_below(position.row + row, matmul.m), columns[0][1])
                groups.append(([first + column for column, _ in columns], inside))
        fused.prefetch((value, flat) for flats, _ in groups for flat in flats for value in outputs)

        def finish(values: Values) -> None:
            sums = [x for run in values for x in run]
            for i, (flats, inside) in enumerate(groups):
                given = {matmul.result: sums[i * width : (i + 1) * width]}
                fused.write(outputs, flats, given, condition=inside)

        return finish

    def _row_start(self, position: _Position, row: Index) -> Index:
        matmul = self.matmul
        return (position.batch * matmul.m + (position.row + row).clamp(matmul.m)) * matmul.n

    def _store_partial_sums(
        self, fused: Fused, team: Team, values: Values, position: _Position
    ) -> None:
        """Leave float32 sums for the second launch of split-K."""
        matmul, scratch = self.matmul, len(self.matmul.body.values)
        offset = position.split * (matmul.batch * matmul.m * matmul.n)
        for row, column, run in team.vec4s(values):
            first = offset + self._row_start(position, row)
            in_rows = k.is_below(position.row + row, matmul.m)
            columns = k.clamped_run((position.column + column) // 4, 4, matmul.n)
            for lanes in [slice(4)] if matmul.n % 4 == 0 else [slice(i, i + 1) for i in range(4)]:
                with k.when(k.all_of(in_rows, columns[lanes][0][1])):
                    fused.store(scratch, [first + x for x, _ in columns[lanes]], run[lanes])


def _choose(condition: Scalar, a: Index, b: Index, count: int) -> Index:
    return Index.symbol(where(condition, scalar(a), scalar(b)).astype(int32).term, count)
