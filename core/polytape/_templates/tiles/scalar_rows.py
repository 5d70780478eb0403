"""`RowTiles` without a matrix unit: each thread multiplies a register tile, in float32 or float64.

The lanes that share rows read blocks from workgroup memory, and exchange their weights through it.
With a single lane there is no workgroup memory and no barrier, which suits a CPU and fits anywhere.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from polytape._base.dtypes import DType
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant, fma, where
from polytape._templates.candidate import ceil_div
from polytape._templates.fused import Fused
from polytape._templates.reduce.workgroup import subgroup_reduce, tree_reduce
from polytape._templates.tiles.matrix import Block
from polytape._templates.tiles.rows import Epilogue, Step, Streamed, Sums, Values


@dataclass(frozen=True)
class ScalarLayout:
    """`lanes` threads share `thread_rows` rows. Each of them has four scores of a row.

    Attributes:
        stages_resident: Whether the workgroup's own rows are in workgroup memory too.
    """

    spec: DeviceSpec
    dtype: DType
    threads: int
    lanes: int
    thread_rows: int
    stages_resident: bool = False
    stages_bias = False

    @property
    def rows(self) -> int:
        return self.threads // self.lanes * self.thread_rows

    @property
    def block(self) -> int:
        return 4 * self.lanes

    @property
    def has_varying_steps(self) -> bool:
        """A barrier must not be under a condition on data, which WGSL takes to be non-uniform."""
        return self.lanes == 1

    @property
    def can_shuffle(self) -> bool:
        """Whether the lanes of a row can exchange values without workgroup memory."""
        return self.lanes <= (self.spec.subgroup if self.dtype.itemsize == 4 else 1)

    def local_bytes(self, resident: Sequence[int], streamed: Sequence[int]) -> int:
        """Return the workgroup memory for operands with these numbers of columns."""
        if self.lanes == 1:
            return 0
        vec4s = self.block * sum(map(_stride, streamed)) + self.rows * _stride(self.block)
        vec4s += self.rows * sum(map(_stride, resident)) if self.stages_resident else 0
        exchanged = 0 if self.can_shuffle else self.rows * self.lanes
        return (4 * vec4s + exchanged) * self.dtype.itemsize

    def open(self, fused: Fused) -> _ScalarTiles:
        return _ScalarTiles(self, fused)

    def __str__(self) -> str:
        return f"tiled-{self.rows}x{self.block}-{self.thread_rows}"


def _stride(columns: int) -> int:
    """Return the vec4s in a tile's row. An odd number avoids bank conflicts between rows."""
    return ceil_div(columns, 4) | 1


class _Direct:
    """A block that is read from its tensors, as vec4s. It is zero outside its matrix."""

    def __init__(self, fused: Fused, block: Block) -> None:
        self._fused, self._block, self.vec4s = fused, block, ceil_div(block.matrix.columns, 4)

    def elements(self, row: Index, vec4: Index) -> list[tuple[Any, Scalar | None]]:
        matrix, row = self._block.matrix, self._block.row + row
        in_rows, row = k.is_below(row, matrix.rows), row.clamp(matrix.rows)
        return [
            (matrix.element(self._block.batch, row, column), k.all_of(in_rows, in_columns))
            for column, in_columns in k.clamped_run(vec4, 4, matrix.columns)
        ]

    def load(self, row: Index, vec4: Index) -> list[Scalar]:
        return [k.masked(inside, self._fused.at(*x), 0) for x, inside in self.elements(row, vec4)]


class _Staged:
    """A block in workgroup memory."""

    def __init__(self, dtype: DType, rows: int, columns: int) -> None:
        self._rows, self._stride, self.vec4s = rows, _stride(columns), ceil_div(columns, 4)
        self._memory = local(dtype, rows * self._stride * 4, width=4)

    def load(self, row: Index, vec4: Index) -> list[Scalar]:
        return self._memory.load4(row * self._stride + vec4.clamp(self.vec4s))

    def store(self, row: Index, vec4: Index, values: Sequence[Scalar]) -> None:
        self._memory.store4(row * self._stride + vec4, values)

    def fill(self, fused: Fused, block: Block, threads: int) -> Callable[[], None]:
        """Start this thread's loads. The returned function stores them."""
        source, count = _Direct(fused, block), self._rows * self.vec4s
        items = [k.thread() + first for first in range(0, count, threads)]
        places = [divmod(item.clamp(count), self.vec4s) for item in items]
        fused.prefetch(element for place in places for element, _ in source.elements(*place))

        def finish() -> None:
            for item, place in zip(items, places, strict=True):
                values = source.load(*place)
                with k.when(k.is_below(item, count)):
                    self.store(*place, values)

        return finish


class _ScalarTiles:
    def __init__(self, layout: ScalarLayout, fused: Fused) -> None:
        self._layout, self._fused, self.lanes = layout, fused, layout.lanes
        group, self.lane = divmod(k.thread(), layout.lanes)
        groups = layout.threads // layout.lanes
        self.own_rows = [group + i * groups for i in range(layout.thread_rows)]
        self.own_columns = [self.lane + i * layout.lanes for i in range(4)]
        self._is_visible: Scalar | None = None
        self._exchange: Memory | None = None

    def maximum(self, a: Scalar, b: Scalar) -> Scalar:
        return where(a < b, b, a)

    def row_reduce(
        self, values: Sequence[Scalar], combine: Callable[[Scalar, Scalar], Scalar]
    ) -> list[Scalar]:
        layout = self._layout
        if layout.can_shuffle:
            return [subgroup_reduce(value, combine, self.lanes) for value in values]
        memory = self._exchange = self._exchange or local(layout.dtype, layout.rows * self.lanes)
        k.barrier()
        for row, value in zip(self.own_rows, values, strict=True):
            memory.store(row * self.lanes + self.lane, value)
        k.barrier()
        return [
            tree_reduce(combine, [memory.load(row * self.lanes + i) for i in range(self.lanes)])
            for row in self.own_rows
        ]

    def _zeros(self, count: int) -> k.Registers:
        return k.Registers([[constant(0, self._layout.dtype)] * count] * len(self.own_rows))

    def accumulator(self, columns: int) -> k.Registers:
        return self._zeros(4 * ceil_div(columns, 4 * self.lanes))

    @contextmanager
    def stream(
        self, resident: Sequence[Block], steps: Index, streamed: Callable[[Index], Streamed]
    ) -> Iterator[Step]:
        layout = self._layout
        kept, finish = self._operands(resident, layout.rows, is_staged=layout.stages_resident)
        for store in finish:
            store()
        if self.lanes > 1:
            self._weights = _Staged(layout.dtype, layout.rows, layout.block)
        with k.loop(steps) as step:
            now = streamed(step)
            blocks, finish = self._operands(now.blocks, layout.block, is_staged=self.lanes > 1)
            if finish:
                k.barrier()
                for store in finish:
                    store()
                k.barrier()

            def statistics() -> list[list[Scalar]]:
                assert now.statistics is not None
                memory, first = now.statistics
                return [memory.load4((first + i).clamp(memory.size // 4)) for i in self.own_columns]

            yield Step(step, kept, blocks, list, statistics)

    def _operands(
        self, blocks: Sequence[Block], rows: int, *, is_staged: bool
    ) -> tuple[Sequence[_Direct | _Staged], list[Callable[[], None]]]:
        if not is_staged:
            return [_Direct(self._fused, block) for block in blocks], []
        tiles = [_Staged(self._layout.dtype, rows, block.matrix.columns) for block in blocks]
        pairs = zip(tiles, blocks, strict=True)
        return tiles, [tile.fill(self._fused, block, self._layout.threads) for tile, block in pairs]

    @contextmanager
    def unless_hidden(self, is_visible: Scalar | None) -> Iterator[None]:
        self._is_visible = None if self.lanes == 1 else is_visible
        with k.when(is_visible if self.lanes == 1 else None):
            yield

    def product(self, resident: Any, block: Any) -> k.Registers:
        sums, unroll = self._zeros(4), 2 - block.vec4s % 2
        with k.when(self._is_visible), k.loop(block.vec4s // unroll) as step:
            totals = sums.get()
            for vec4 in (step * unroll + i for i in range(unroll)):
                right = [block.load(column, vec4) for column in self.own_columns]
                for row, row_totals in zip(self.own_rows, totals, strict=True):
                    for x, *ys in zip(resident.load(row, vec4), *right, strict=True):
                        row_totals[:] = map(fma, [x] * 4, ys, row_totals)
            sums.set(totals)
        return sums

    def accumulate(self, *products: tuple[Sums, Values, Any]) -> None:
        for i, (sums, weights, block) in enumerate(products):
            if self.lanes == 1:
                self._add_four_rows(sums, weights, block, Index())
                continue
            if i:
                k.barrier()
            for row, vec4 in zip(self.own_rows, weights, strict=True):
                self._weights.store(row, self.lane, vec4)
            k.barrier()
            with k.when(self._is_visible), k.loop(self.lanes) as lane:
                theirs = [self._weights.load(row, lane) for row in self.own_rows]
                self._add_four_rows(sums, theirs, block, lane)

    def _add_four_rows(self, sums: Sums, weights: Values, block: Any, lane: Index) -> None:
        """Add the rows of the block for which a lane has computed the weights."""
        totals = sums.get()
        vec4s = [self.lane + i * self.lanes for i in range(len(totals[0]) // 4)]
        for i in range(4):
            right = [y for vec4 in vec4s for y in block.load(lane + i * self.lanes, vec4)]
            for row, row_totals in zip(weights, totals, strict=True):
                row_totals[:] = map(fma, [row[i]] * len(right), right, row_totals)
        sums.set(totals)

    def wait(self) -> None:
        """Do nothing, since the multiplications have already finished."""

    def drain(self, values: Values, epilogue: Epilogue) -> None:
        starts = [self.lane * 4 + i * self.lanes for i in range(0, len(values[0]), 4)]
        epilogue(self.own_rows, starts)(values)
