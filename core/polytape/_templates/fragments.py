"""The tiled matmul of halves on tensor cores, with the same fused work as any other.

A sum can take its terms in any order that both factors agree on. So a thread reads eight
neighbouring terms at once, and hands them to two instructions as they are.
"""

from __future__ import annotations

from collections.abc import Iterator

from polytape._kernel import control as k
from polytape._kernel import narrow
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._kernel.scalar import Scalar
from polytape._templates.fused import Fused
from polytape._templates.product import Factor
from polytape._templates.tiled import Line, Quad, Tile, Tiled, Tiling, neighbours


class _Halves(Tile):
    """For each 32 terms, a line for each outer position: four quads of words, of two terms each."""

    def __init__(self, factor: Factor, outer: int, tiling: Tiling, start: int) -> None:
        self.factor, self.outer, self.tiling, self.start = factor, outer, tiling, start
        self.units = outer * tiling.k // 8
        self.end = start + self.units
        self.along = factor.inner_contiguous

    def address(self, eight: Index, outer: Index) -> Index:
        """Turning every other line's quads spreads neighbouring lines over the banks."""
        block, quad = divmod(eight, 4)
        return (block * self.outer + outer) * 4 + (quad + outer // 2) % 4 + self.start

    def share(self, batch: Index, tile: Index, step: Index) -> Iterator[Line]:
        factor, eights = self.factor, self.tiling.k // 8
        for first in range(0, self.units, self.tiling.threads):
            unit = (k.thread() + first) % self.units
            if self.along:
                outer, eight = divmod(unit, eights)
            else:
                eight, outer = divmod(unit, self.outer)
            inners = neighbours(step * eights + eight, 8, factor.inner)
            place = (tile * self.outer + outer).clamp(factor.outer)
            yield Line(
                [factor.element(batch, place, inner) for inner, _ in inners],
                [inside for _, inside in inners],
                self.address(eight, outer),
                k.is_below(k.thread() + first, self.units),
            )

    def quad(self, fused: Fused, line: Line) -> Quad:
        dtype = self.factor.body.values[self.factor.value].dtype
        bits = [Scalar(narrow.pack(x.term, dtype)) for x in super().quad(fused, line)]
        return [
            (low | high << 16).as_float() for low, high in zip(bits[::2], bits[1::2], strict=True)
        ]


class Fragments(Tiled):
    """A subgroup makes `rows` by `cols` results, in pieces of 16 by 8."""

    tile = _Halves

    def _place(self) -> tuple[Index, list[Index], list[Index]]:
        tiling, across = self.tiling, self.tiling.n // self.tiling.cols
        subgroup, lane = divmod(k.thread(), 32)
        slice_, block = divmod(subgroup, tiling.m // tiling.rows * across)
        rows = [block // across * tiling.rows + i + lane // 4 for i in range(0, tiling.rows, 8)]
        first = block % across * (tiling.cols // 4) + lane % 4
        return slice_, rows, [first + j for j in range(0, tiling.cols // 4, 4)]

    def _accumulate(self, shared: Memory, at: Index, sums: list[list[Scalar]]) -> None:
        (slice_, rows, quads), (g, t) = self._place(), divmod(k.thread() % 32, 4)
        # Of two pieces side by side, a thread is to get four neighbouring results.
        columns = [(quad - t) * 4 + g // 2 * 4 + g % 2 + j for quad in quads for j in (0, 2)]
        blocks = self.tiling.k // self.tiling.slices // 32
        for eight in ((slice_ * blocks + block) * 4 + t for block in range(blocks)):
            left, right = (
                [[x.bits() for x in shared.load4(at + tile.address(eight, i))] for i in outers]
                for tile, outers in ((self.a, rows), (self.b, columns))
            )
            for w in (0, 2):
                for i in range(0, len(rows), 2):
                    a = left[i][w], left[i + 1][w], left[i][w + 1], left[i + 1][w + 1]
                    for j, words in enumerate(right):
                        pair = slice(2 * j, 2 * j + 2)
                        old = [*sums[i][pair], *sums[i + 1][pair]]
                        new = k.multiply_fragments(self.product.dtype, a, words[w : w + 2], old)
                        sums[i][pair], sums[i + 1][pair] = new[:2], new[2:]
