"""FlashAttention: attention with an online softmax, which never stores the score matrix.

    for each block of keys:  s = q @ k.T;  new_max = max(row_max, max(s))
        sums = sums * exp(row_max - new_max) + exp(s - new_max) @ [v, 1];  row_max = new_max
    result = sums[:-1] / sums[-1]

See Milakov and Gimelshein (2018) for the online softmax, and Dao et al. (2022) for FlashAttention.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from polytape._base.dtypes import DType
from polytape._base.symbolic.sizes import hint
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.functions import exp
from polytape._kernel.index import Index, unflatten
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant, fma, maximum, where
from polytape._templates.attention.output import AttentionOutput
from polytape._templates.attention.problem import Attention
from polytape._templates.candidate import (
    Candidate,
    Part,
    ceil_div,
    floor_power_of_two,
    modest_local_bytes,
    split_steps,
)
from polytape._templates.elementwise import workgroup_size
from polytape._templates.fused import Fused

_COLUMNS = 16  # The result columns that a thread accumulates for each of its queries.


@dataclass(frozen=True)
class _Layout:
    """A team of `lanes` threads shares `rows` queries. Each thread scores `keys` keys per step."""

    lanes: int
    rows: int
    keys: int


def flash_candidates(problem: Attention, spec: DeviceSpec) -> list[Candidate]:
    """Return a kernel for each layout, the most promising first."""
    threads = workgroup_size(spec)
    lanes = min(16, threads)
    layouts = [_Layout(lanes, 4, 4), _Layout(lanes, 1, 4), _Layout(min(64, threads), 1, 1)]
    queries = hint(problem.queries)
    tiles = hint(problem.heads) * ceil_div(queries * lanes, 4 * threads)
    if queries < 4:
        layouts.reverse()
    elif queries < 32 or tiles < spec.cores:
        layouts.insert(0, layouts.pop(1))
    layouts.insert(0 if spec.cpu else len(layouts), _Layout(1, 1, 4))
    kernels = [_Kernel(problem, layout, spec) for layout in dict.fromkeys(layouts)]
    if not spec.cpu:
        kernels.sort(key=lambda kernel: kernel.registers > spec.costs.thread_registers)
    return [kernel.candidate() for kernel in kernels]


class _Kernel:
    """The kernel for one layout. Threads past the last query, key or column are masked.

    The grid covers the heads, the tiles of queries, the splits of the keys (split-KV), and the
    bands into which very wide values are cut.
    """

    def __init__(self, problem: Attention, layout: _Layout, spec: DeviceSpec) -> None:
        self.problem, self.layout, self.spec = problem, layout, spec
        lanes, rows = layout.lanes, layout.rows
        self.teams = min(workgroup_size(spec) // lanes, ceil_div(hint(problem.queries), rows))
        if lanes > 1:
            room = modest_local_bytes(spec) // _TeamExchange.team_bytes(problem.dtype, layout)
            self.teams = self.teams if self.teams <= room else floor_power_of_two(room)
        self.tiles = ceil_div(problem.queries, self.teams * rows)
        self.vector = 4 if problem.width % 4 == 0 and problem.width >= 4 * lanes else 1
        most = _COLUMNS * (4 if lanes == 1 else 1) // self.vector
        self.vectors = min(ceil_div(problem.width, lanes * self.vector), most)
        self.bands = ceil_div(problem.width, lanes * self.vector * self.vectors)
        self.block = lanes * layout.keys
        self.unroll = max(n for n in (1, 2, 4, 8) if problem.depth % n == 0)
        # Split the keys if the device would be underused, or a thread would loop for too long.
        all_steps = ceil_div(problem.keys, self.block)
        steps, workgroups = hint(all_steps), hint(problem.heads * self.tiles)
        cost = problem.depth // self.unroll + self.block + 4
        splits = ceil_div(steps, max(spec.iterations // cost - 1, 1))
        # The partial results take another binding, so the last resort does without if it must.
        is_full = len(problem.body.inputs) + len(problem.body.outputs) >= spec.bindings
        if not spec.cpu and not (is_full and lanes == 1):
            splits = max(splits, min(steps // 2, 2 * spec.cores // workgroups))
        self.steps, self.splits = split_steps(all_steps, splits)
        self.result = AttentionOutput(problem, self.splits)

    @property
    def registers(self) -> float:
        """About how many registers a thread needs: each of its queries has sums and scores."""
        accumulators = self.layout.rows * (self.vectors * self.vector + 1 + self.layout.keys)
        return self.spec.costs.gemm.base_registers + accumulators * self.problem.dtype.itemsize / 4

    def candidate(self) -> Candidate:
        layout, workgroups = self.layout, self.problem.heads * self.tiles * self.splits * self.bands
        part = Part(self.teams * layout.lanes, workgroups, self._emit)
        return self.result.candidate(f"flash-{layout.lanes}x{layout.rows}", part, self.spec)

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        problem, layout, fused = self.problem, self.layout, Fused(self.problem.body, memory)
        grid = (problem.heads, self.tiles, self.splits, self.bands)
        head, tile, split, band = unflatten(workgroup, grid)
        team, lane = unflatten(k.thread(), (self.teams, layout.lanes))
        rows = [(tile * self.teams + team) * layout.rows + r for r in range(layout.rows)]
        queries = [row.clamp(problem.queries) for row in rows]
        vectors = [(band * self.vectors + v) * layout.lanes + lane for v in range(self.vectors)]
        columns = [
            vector.clamp(problem.width // self.vector) * self.vector + i
            for vector in vectors
            for i in range(self.vector)
        ]
        zero = constant(0, problem.dtype)
        row_maxima = [k.Variable(constant(-math.inf, problem.dtype)) for _ in rows]
        # A row's last accumulator is the softmax denominator: the sum of its weights.
        sums = [k.Registers([[zero] * (len(columns) + 1)]) for _ in rows]
        exchange = None
        if layout.lanes > 1:
            exchange = _TeamExchange(problem.dtype, self.teams, layout, team, lane)
        with k.loop(self._step_count(tile, split)) as step:
            first = (split * self.steps + step) * self.block
            keys = [first + i * layout.lanes + lane for i in range(layout.keys)]
            scores = self._scores(fused, head, queries, keys)
            maxima = [functools.reduce(maximum, row) for row in scores]
            weights = []
            for row, new_max, row_max, totals in zip(
                scores,
                exchange.maxima(maxima) if exchange else maxima,
                row_maxima,
                sums,
                strict=True,
            ):
                new_max = maximum(new_max, row_max.get())
                rescale = where(new_max == -math.inf, 1, exp(row_max.get() - new_max))
                row_max.set(new_max)
                totals.set([[total * rescale for total in totals.get()[0]]])
                weights.append(
                    [where(s == -math.inf, -1, problem.weight(s - new_max)) for s in row]
                )
            accumulate = functools.partial(self._accumulate, fused, head, queries, columns, sums)
            if exchange is None:
                for key, column in zip(keys, zip(*weights, strict=True), strict=True):
                    accumulate(key, column)
            else:
                exchange.put(weights)
                with k.loop(self.block) as i:
                    accumulate(first + i, exchange.weights(i))
        for query, row_max, totals in zip(rows, row_maxima, sums, strict=True):
            with k.below(query, problem.queries) as i:
                position = (head * problem.queries + i) * self.splits + split
                self._store(fused, position, vectors, row_max.get(), totals.get()[0])

    def _step_count(self, tile: Index, split: Index) -> Index:
        """Return the number of steps. With a causal mask, a tile stops at its last query."""
        if not self.problem.causal or not (self.spec.branch_barriers or self.layout.lanes == 1):
            return Index(self.steps)
        end = (tile + 1) * (self.teams * self.layout.rows)
        return ((end + self.block - 1) // self.block - split * self.steps).clamp(self.steps + 1)

    def _scores(
        self, fused: Fused, head: Index, queries: list[Index], keys: list[Index]
    ) -> list[list[Scalar]]:
        problem = self.problem
        clamped = [key.clamp(problem.keys) for key in keys]
        products = k.Registers([[constant(0, problem.dtype)] * len(keys)] * len(queries))
        with k.loop(problem.depth // self.unroll) as step:
            totals = products.get()
            for d in (step * self.unroll + i for i in range(self.unroll)):
                right = [problem.key(fused, head, key, d) for key in clamped]
                for query, row in zip(queries, totals, strict=True):
                    left = problem.query(fused, head, query, d)
                    row[:] = [fma(left, x, total) for x, total in zip(right, row, strict=True)]
            products.set(totals)
        in_range = [k.is_below(key, problem.keys) for key in keys]
        return [
            [
                k.masked(is_key, problem.adjust(fused, head, query, key, product), -math.inf)
                for key, is_key, product in zip(clamped, in_range, row, strict=True)
            ]
            for query, row in zip(queries, products.get(), strict=True)
        ]

    def _accumulate(
        self,
        fused: Fused,
        head: Index,
        queries: list[Index],
        columns: list[Index],
        sums: list[k.Registers],
        key: Index,
        weights: Sequence[Scalar],
    ) -> None:
        """Add one key's weighted values. Skip a masked key (weight -1): its values may be NaN."""
        problem, key = self.problem, key.clamp(self.problem.keys)
        values = [problem.value(fused, head, key, column) for column in columns]
        for query, weight, totals in zip(queries, weights, sums, strict=True):
            with k.when(~(weight < 0)):
                *old, total = totals.get()[0]
                scaled = (
                    weight * problem.weigh(fused, head, query, key) if problem.weigh else weight
                )
                new = [fma(scaled, x, y) for x, y in zip(values, old, strict=True)]
                totals.set([[*new, total + weight]])

    def _store(
        self,
        fused: Fused,
        position: Index,
        vectors: list[Index],
        row_max: Scalar,
        sums: list[Scalar],
    ) -> None:
        for v, vector in enumerate(vectors):
            with k.below(vector, self.problem.width // self.vector) as j:
                columns = [j * self.vector + i for i in range(self.vector)]
                found = sums[v * self.vector : (v + 1) * self.vector]
                self.result.store(fused, position, columns, found, (row_max, sums[-1]))


class _TeamExchange:
    """Passes row maxima and weights between the lanes of a team, through workgroup memory.

    Each array is written before one of a step's two barriers and read before the other, so a step
    never overwrites what the previous step is still reading.
    """

    def __init__(self, dtype: DType, teams: int, layout: _Layout, team: Index, lane: Index) -> None:
        self._layout, self._team, self._lane = layout, team, lane
        # Pad each team's row by one element to avoid bank conflicts.
        self._row_length = layout.lanes * layout.keys + 1
        self._maxima = local(dtype, teams * layout.lanes * layout.rows, width=layout.rows)
        self._weights = local(dtype, teams * self._row_length * layout.rows, width=layout.rows)

    @staticmethod
    def team_bytes(dtype: DType, layout: _Layout) -> int:
        """Return the workgroup memory that each team takes."""
        return (layout.lanes * (layout.keys + 1) + 1) * layout.rows * dtype.itemsize

    def maxima(self, values: list[Scalar]) -> list[Scalar]:
        """Return each row's maximum over all of the team's lanes."""
        first = self._team * self._layout.lanes
        self._put(self._maxima, first + self._lane, values)
        k.barrier()
        lanes = [self._get(self._maxima, first + i) for i in range(self._layout.lanes)]
        return [functools.reduce(maximum, row) for row in zip(*lanes, strict=True)]

    def put(self, weights: list[list[Scalar]]) -> None:
        for i, column in enumerate(zip(*weights, strict=True)):
            position = self._team * self._row_length + i * self._layout.lanes + self._lane
            self._put(self._weights, position, column)
        k.barrier()

    def weights(self, key: Index) -> list[Scalar]:
        return self._get(self._weights, self._team * self._row_length + key)

    def _put(self, memory: Memory, position: Index, rows: Sequence[Scalar]) -> None:
        if len(rows) == 4:
            memory.store4(position, rows)
        else:
            memory.store(position, rows[0])

    def _get(self, memory: Memory, position: Index) -> list[Scalar]:
        return memory.load4(position) if self._layout.rows == 4 else [memory.load(position)]
