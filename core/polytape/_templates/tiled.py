"""The tiled matmul: stage tiles in workgroup memory, accumulate blocks in registers, store."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from polytape._base.dtypes import widened
from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant, fma
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.fold import finish_partials
from polytape._templates.fused import Element, Fused
from polytape._templates.product import Factor, Product

Quad = list[Scalar]


@dataclass(frozen=True)
class Tiling:
    """A workgroup makes `m` by `n` results, `k` terms at a step; a thread makes `rows` by `cols`.

    `slices` sets of threads divide each step's terms, which keeps a small product's workgroups
    full without a second launch. `splits` workgroups divide the steps, which takes one. On tensor
    cores, a `team` of threads makes those `rows` by `cols` together.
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

    def tiles(self, product: Product) -> int:
        return product.batch * ceil_div(product.m, self.m) * ceil_div(product.n, self.n)

    def __str__(self) -> str:
        kind = "tiled" if self.team == 1 else "tensor"
        name = f"{kind}-{self.m}x{self.n}x{self.k}-{self.rows}x{self.cols}"
        return f"{name}-split" if self.splits > 1 else name


def neighbours(run: Index, width: int, size: int) -> list[tuple[Index, Scalar | None]]:
    """Positions `width * run` and on, clamped into an axis, and whether each was in it."""
    if size % width == 0:
        inside = k.is_below(run, size // width)
        return [(run.clamp(size // width) * width + lane, inside) for lane in range(width)]
    positions = [run * width + lane for lane in range(width)]
    return [(position.clamp(size), k.is_below(position, size)) for position in positions]


class Line(NamedTuple):
    """Elements on their way to a quad of a tile. Terms not `inside` the factor become zeros."""

    elements: list[Element]
    inside: list[Scalar | None]
    address: Index
    mine: Scalar | None


class Tile:
    """One factor's tile in workgroup memory: for each term, a line of quads along the outer axis.

    If the factor is contiguous along the inner axis, a thread fetches a 4 by 4 block and turns
    it in registers, so that both sides are accessed four wide.
    """

    def __init__(self, factor: Factor, outer: int, tiling: Tiling, start: int) -> None:
        self.factor, self.quads, self.tiling, self.start = factor, outer // 4, tiling, start
        self.turned = factor.inner_contiguous
        # Shifting every fourth line spreads the stores of turned blocks over the banks.
        self.shift = max(1, 32 // tiling.k) if self.turned else 0
        self.end = start + tiling.k * self.quads + tiling.k // 4 * self.shift
        self.units = self.quads * (tiling.k // 4 if self.turned else tiling.k)

    def address(self, term: Index, quad: Index) -> Index:
        return term * self.quads + term // 4 * self.shift + quad + self.start

    def share(self, batch: Index, tile: Index, step: Index) -> Iterator[Line]:
        """What this thread brings in for a step. Threads with no share repeat another's."""
        depth, factor = self.tiling.k, self.factor
        for first in range(0, self.units, self.tiling.threads):
            mine = k.is_below(k.thread() + first, self.units)
            unit = (k.thread() + first) % self.units
            if self.turned:
                quad, group = divmod(unit, depth // 4)
                terms = [group * 4 + lane for lane in range(4)]
                inners = neighbours(step * (depth // 4) + group, 4, factor.inner)
            else:
                term, quad = divmod(unit, self.quads)
                terms, inner = [term], step * depth + term
                inners = [(inner.clamp(factor.inner), k.is_below(inner, factor.inner))]
            outers = [outer for outer, _ in neighbours(tile * self.quads + quad, 4, factor.outer)]
            for term, (inner, inside) in zip(terms, inners, strict=True):
                elements = [factor.element(batch, outer, inner) for outer in outers]
                yield Line(elements, [inside] * 4, self.address(term, quad), mine)

    def quad(self, fused: Fused, line: Line) -> Quad:
        pairs = zip(line.elements, line.inside, strict=True)
        return [k.masked(inside, fused.at(*element), 0) for element, inside in pairs]


class Tiled:
    tile = Tile

    def __init__(self, product: Product, tiling: Tiling, limits: Limits) -> None:
        self.product, self.tiling, self.limits = product, tiling, limits
        self.steps = ceil_div(product.k, tiling.k * tiling.splits)
        self.splits = ceil_div(product.k, tiling.k * self.steps)
        self.a = self.tile(product.a, tiling.m, tiling, 0)
        self.b = self.tile(product.b, tiling.n, tiling, self.a.end)

    def candidate(self) -> Candidate:
        product, tiling = self.product, self.tiling
        part = Part(tiling.threads, self.splits * tiling.tiles(product), self._emit)
        if tiling.splits == 1:
            return Candidate(str(tiling), (part,))
        finish, scratch = finish_partials(product.as_fold(along=False), self.splits, self.limits)
        return Candidate(str(tiling), (part, finish), scratch)

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        product, tiling, fused = self.product, self.tiling, Fused(self.product.body, memory)
        split, tile = divmod(workgroup, tiling.tiles(product))
        tile, tile_n = divmod(tile, ceil_div(product.n, tiling.n))
        batch, tile_m = divmod(tile, ceil_div(product.m, tiling.m))
        (slice_, rows, quads), size = self._place(), self.b.end

        # With two buffers, the next step is stored while this one is read: one barrier, not two.
        fits_twice = 2 * size * 4 * widened(product.dtype).itemsize <= self.limits.local_bytes
        buffers = 2 if fits_twice and self.steps > 1 else 1
        pooled = tiling.m * tiling.n * tiling.slices if tiling.slices > 1 else 0
        shared = local(product.dtype, max(4 * size * buffers, pooled), width=4)

        def fetch(step: Index) -> list[tuple[Tile, Line]]:
            sides = (self.a, tile_m), (self.b, tile_n)
            step += split * self.steps
            lines = [(side, line) for side, i in sides for line in side.share(batch, i, step)]
            fused._prefetch(element for _, line in lines for element in line.elements)
            return lines

        def stage(lines: list[tuple[Tile, Line]], step: Index) -> None:
            for side, line in lines:
                quad = side.quad(fused, line)
                with k.when(line.mine):
                    shared.store4(step % buffers * size + line.address, quad)

        lines = fetch(Index())
        totals = k.Registers([[constant(0, product.dtype)] * 4 * len(quads)] * len(rows))
        stage(lines, Index())
        with k.loop(self.steps) as step:
            # Before the barrier, or compilers put these loads off until nothing hides their wait.
            lines = fetch((step + 1).clamp(self.steps)) if self.steps > 1 else []
            k.barrier()
            sums = totals.get()
            self._accumulate(shared, step % buffers * size, sums)
            totals.set(sums)
            if buffers == 1 and lines:
                k.barrier()
            stage(lines, step + 1)
        if pooled:
            k.barrier()

        results = [
            (row, quad, line[4 * j : 4 * j + 4])
            for row, line in zip(rows, totals.get(), strict=True)
            for j, quad in enumerate(quads)
        ]
        for y, quad, found in self._pool(results, shared, slice_):
            with k.below(tile_m * tiling.m + y, product.m) as i:
                start = (batch * product.m + i) * product.n
                self._store(fused, split, start, tile_n * (tiling.n // 4) + quad, found)

    def _accumulate(self, shared: Memory, at: Index, sums: list[list[Scalar]]) -> None:
        """Add the products of the step whose tiles start at `at`."""
        (slice_, rows, quads), depth = self._place(), self.tiling.k // self.tiling.slices
        for term in (slice_ * depth + i for i in range(depth)):
            left = [
                x for row in rows[::4] for x in shared.load4(at + self.a.address(term, row // 4))
            ]
            right = [x for quad in quads for x in shared.load4(at + self.b.address(term, quad))]
            for x, row in zip(left, sums, strict=True):
                row[:] = [fma(x, y, total) for y, total in zip(right, row, strict=True)]

    def _place(self) -> tuple[Index, list[Index], list[Index]]:
        """This thread's slice, and its rows and its quads of columns in the tile."""
        tiling = self.tiling
        down, across = tiling.m // tiling.rows, tiling.n // tiling.cols
        slice_, position = divmod(k.thread(), down * across)
        y, x = divmod(position, across)
        if across > 8 and down % 4 == 0:
            # 32 neighbours in a 4 by 8 patch read fewer different quads than in a line.
            patch, lane = divmod(position, 32)
            y, x = patch // (across // 8) * 4 + lane // 8, patch % (across // 8) * 8 + lane % 8
        rows = [(y + i * down) * 4 + lane for i in range(tiling.rows // 4) for lane in range(4)]
        return slice_, rows, [x + j * across for j in range(tiling.cols // 4)]

    def _pool(
        self, results: list[tuple[Index, Index, Quad]], shared: Memory, slice_: Index
    ) -> Iterator[tuple[Index, Index, Quad]]:
        """Add up the slices, and deal the finished quads out among the threads."""
        tiling, across = self.tiling, self.tiling.n // 4
        if tiling.slices == 1:
            yield from results
            return
        count = tiling.m * across
        for row, quad, line in results:
            shared.store4(slice_ * count + row * across + quad, line)
        k.barrier()
        for first in range(0, count, tiling.threads):
            with k.below(k.thread() + first, count) as unit:
                lines = [shared.load4(unit + s * count) for s in range(tiling.slices)]
                line = [functools.reduce(operator.add, lane) for lane in zip(*lines, strict=True)]
                yield unit // across, unit % across, line

    def _store(self, fused: Fused, split: Index, start: Index, quad: Index, line: Quad) -> None:
        if self.product.n % 4 == 0:
            with k.below(quad, self.product.n // 4) as j:
                self._finish(fused, split, [start + j * 4 + lane for lane in range(4)], line)
            return
        for lane, total in enumerate(line):
            with k.below(quad * 4 + lane, self.product.n) as j:
                self._finish(fused, split, [start + j], [total])

    def _finish(self, fused: Fused, split: Index, flats: list[Index], totals: Quad) -> None:
        product, body = self.product, self.product.body
        if self.tiling.splits > 1:
            offset = split * body.values[product.result].size
            fused.store(len(body.values), [offset + flat for flat in flats], totals)
        else:
            fused.write(body.outputs, flats, {product.result: totals})
