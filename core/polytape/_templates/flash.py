"""Attention that keeps no score matrix: a softmax that is rescaled as the keys go by.

The method is that of Milakov and Gimelshein (2018) and of FlashAttention (Dao et al., 2022).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from polytape._base.dtypes import DType
from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel.functions import exp
from polytape._kernel.index import Index, unflatten
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant, fma, maximum, where
from polytape._templates.attention import Attention, Splits
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.map import workgroup_size

_COLUMNS = 16  # Of the result, for each of a thread's rows.


@dataclass(frozen=True)
class _Layout:
    """`lanes` threads share `rows` queries, and each scores `keys` keys at a step."""

    lanes: int
    rows: int
    keys: int


def flash_candidates(problem: Attention, limits: Limits) -> list[Candidate]:
    threads = workgroup_size(limits)
    lanes = min(16, threads)
    layouts = [_Layout(lanes, 4, 4), _Layout(lanes, 1, 4), _Layout(min(64, threads), 1, 1)]
    tiles = problem.heads * ceil_div(problem.queries * lanes, 4 * threads)
    if problem.queries < 4:
        layouts.reverse()
    elif problem.queries < 32 or tiles < limits.cores:
        layouts.insert(0, layouts.pop(1))
    layouts.insert(0 if limits.cpu else len(layouts), _Layout(1, 1, 4))
    return [_Kernel(problem, layout, limits).candidate() for layout in layouts]


class _Kernel:
    """Threads beyond the last query, key or column repeat the last one, and are masked."""

    def __init__(self, problem: Attention, layout: _Layout, limits: Limits) -> None:
        self.problem, self.layout, self.limits = problem, layout, limits
        lanes, rows = layout.lanes, layout.rows
        self.teams = min(workgroup_size(limits) // lanes, ceil_div(problem.queries, rows))
        self.tiles = ceil_div(problem.queries, self.teams * rows)
        self.vector = 4 if problem.width % 4 == 0 and problem.width >= 4 * lanes else 1
        most = _COLUMNS * (4 if lanes == 1 else 1) // self.vector
        self.vectors = min(ceil_div(problem.width, lanes * self.vector), most)
        self.bands = ceil_div(problem.width, lanes * self.vector * self.vectors)
        self.block = lanes * layout.keys
        self.stride = max(n for n in (1, 2, 4, 8) if problem.depth % n == 0)
        # Workgroups share the keys if the device would idle, or a thread would loop too long.
        steps, workgroups = ceil_div(problem.keys, self.block), problem.heads * self.tiles
        cost = problem.depth // self.stride + self.block + 4
        splits = ceil_div(steps, max(limits.iterations // cost - 1, 1))
        if not limits.cpu:
            splits = max(splits, min(steps // 2, 2 * limits.cores // workgroups))
        self.steps = ceil_div(steps, splits)
        self.splits = ceil_div(steps, self.steps)
        self.result = Splits(problem, self.splits)

    def candidate(self) -> Candidate:
        layout, workgroups = self.layout, self.problem.heads * self.tiles * self.splits * self.bands
        part = Part(self.teams * layout.lanes, workgroups, self._emit)
        return self.result.candidate(f"flash-{layout.lanes}x{layout.rows}", part, self.limits)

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
        peaks = [k.Variable(constant(-math.inf, problem.dtype)) for _ in rows]
        # The last of a row's sums is that of its weights alone.
        sums = [k.Registers([[zero] * (len(columns) + 1)]) for _ in rows]
        shares = None
        if layout.lanes > 1:
            shares = _Shares(problem.dtype, self.teams, layout, team, lane)
        with k.loop(self._count(tile, split)) as step:
            first = (split * self.steps + step) * self.block
            keys = [first + i * layout.lanes + lane for i in range(layout.keys)]
            scores = self._scores(fused, head, queries, keys)
            tops = [functools.reduce(maximum, row) for row in scores]
            weights = []
            for row, top, peak, totals in zip(
                scores, shares.tops(tops) if shares else tops, peaks, sums, strict=True
            ):
                top = maximum(top, peak.get())
                fade = where(top == -math.inf, 1, exp(peak.get() - top))
                peak.set(top)
                totals.set([[total * fade for total in totals.get()[0]]])
                weights.append([where(s == -math.inf, -1, exp(s - top)) for s in row])
            add = functools.partial(self._add, fused, head, queries, columns, sums)
            if shares is None:
                for key, column in zip(keys, zip(*weights, strict=True), strict=True):
                    add(key, column)
            else:
                shares.put(weights)
                with k.loop(self.block) as i:
                    add(first + i, shares.weights(i))
        for query, peak, totals in zip(rows, peaks, sums, strict=True):
            with k.below(query, problem.queries) as i:
                place = (head * problem.queries + i) * self.splits + split
                self._store(fused, place, vectors, peak.get(), totals.get()[0])

    def _count(self, tile: Index, split: Index) -> Index:
        """The steps to take. Under a causal mask, a tile stops at its last query's key."""
        if not self.problem.causal or not (self.limits.branch_barriers or self.layout.lanes == 1):
            return Index(self.steps)
        end = (tile + 1) * (self.teams * self.layout.rows)
        return ((end + self.block - 1) // self.block - split * self.steps).clamp(self.steps + 1)

    def _scores(
        self, fused: Fused, head: Index, queries: list[Index], keys: list[Index]
    ) -> list[list[Scalar]]:
        problem = self.problem
        held = [key.clamp(problem.keys) for key in keys]
        products = k.Registers([[constant(0, problem.dtype)] * len(keys)] * len(queries))
        with k.loop(problem.depth // self.stride) as step:
            totals = products.get()
            for d in (step * self.stride + i for i in range(self.stride)):
                right = [problem.key(fused, head, key, d) for key in held]
                for query, row in zip(queries, totals, strict=True):
                    left = problem.query(fused, head, query, d)
                    row[:] = [fma(left, x, total) for x, total in zip(right, row, strict=True)]
            products.set(totals)
        inside = [k.is_below(key, problem.keys) for key in keys]
        return [
            [
                k.masked(exists, problem.adjust(fused, head, query, key, product), -math.inf)
                for key, exists, product in zip(held, inside, row, strict=True)
            ]
            for query, row in zip(queries, products.get(), strict=True)
        ]

    def _add(
        self,
        fused: Fused,
        head: Index,
        queries: list[Index],
        columns: list[Index],
        sums: list[k.Registers],
        key: Index,
        weights: Sequence[Scalar],
    ) -> None:
        """A masked key has the weight -1, and is left out: its values may be NaN."""
        problem, key = self.problem, key.clamp(self.problem.keys)
        values = [problem.value(fused, head, key, column) for column in columns]
        for query, weight, totals in zip(queries, weights, sums, strict=True):
            with k.when(~(weight < 0)):
                *old, total = totals.get()[0]
                kept = weight * problem.weigh(fused, head, query, key) if problem.weigh else weight
                new = [fma(kept, x, y) for x, y in zip(values, old, strict=True)]
                totals.set([[*new, total + weight]])

    def _store(
        self, fused: Fused, place: Index, vectors: list[Index], peak: Scalar, sums: list[Scalar]
    ) -> None:
        for v, vector in enumerate(vectors):
            with k.below(vector, self.problem.width // self.vector) as j:
                columns = [j * self.vector + i for i in range(self.vector)]
                found = sums[v * self.vector : (v + 1) * self.vector]
                self.result.store(fused, place, columns, found, (peak, sums[-1]))


class _Shares:
    """What the lanes of a team pass to each other at a step.

    Each array is written before one of the step's two barriers and read before the other, so a
    step never overwrites what the one before still reads.
    """

    def __init__(self, dtype: DType, teams: int, layout: _Layout, team: Index, lane: Index) -> None:
        self._layout, self._team, self._lane = layout, team, lane
        # The extra place in each line keeps the teams on different banks.
        self._line = layout.lanes * layout.keys + 1
        self._tops = local(dtype, teams * layout.lanes * layout.rows, width=layout.rows)
        self._weights = local(dtype, teams * self._line * layout.rows, width=layout.rows)

    def tops(self, own: list[Scalar]) -> list[Scalar]:
        """The largest of the lanes' values for each row."""
        first = self._team * self._layout.lanes
        self._put(self._tops, first + self._lane, own)
        k.barrier()
        lanes = [self._get(self._tops, first + i) for i in range(self._layout.lanes)]
        return [functools.reduce(maximum, row) for row in zip(*lanes, strict=True)]

    def put(self, weights: list[list[Scalar]]) -> None:
        for i, column in enumerate(zip(*weights, strict=True)):
            place = self._team * self._line + i * self._layout.lanes + self._lane
            self._put(self._weights, place, column)
        k.barrier()

    def weights(self, key: Index) -> list[Scalar]:
        return self._get(self._weights, self._team * self._line + key)

    def _put(self, memory: Memory, place: Index, rows: Sequence[Scalar]) -> None:
        memory.store4(place, rows) if len(rows) == 4 else memory.store(place, rows[0])

    def _get(self, memory: Memory, place: Index) -> list[Scalar]:
        return memory.load4(place) if self._layout.rows == 4 else [memory.load(place)]
