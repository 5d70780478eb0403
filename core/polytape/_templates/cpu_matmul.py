"""The matmul for a CPU: pack a block of each factor, and multiply them in registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polytape._base.dtypes import float32
from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import constant, fma
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.lanes import WIDTH, across, block_of, lanes
from polytape._templates.product import Factor, Product

_ROWS = 6  # Of results in registers. They take twelve of the sixteen that AVX2 has.
_SIZES = range(WIDTH, 8 * WIDTH + 1, WIDTH)


@dataclass(frozen=True)
class Blocking:
    """A workgroup makes `m` by `n` results, `k` terms at a step."""

    m: int
    n: int
    k: int

    @property
    def rows(self) -> int:
        """`m`, padded for the last rows in registers."""
        return self.m + -self.m % _ROWS

    @property
    def floats(self) -> int:
        return self.rows * self.n + (self.rows + self.n) * self.k

    def blocks(self, product: Product) -> int:
        return product.batch * ceil_div(product.m, self.m) * ceil_div(product.n, self.n)

    def cycles(self, product: Product, cores: int) -> float:
        """A rough time: to pack, multiply, and fetch the totals again at each step."""
        turned = product.b.inner_contiguous
        packing = self.m / 4 + self.n * (1.5 if turned else 0.25)
        vectors = self.rows * self.n / WIDTH
        block = product.k * (packing + vectors) + ceil_div(product.k, self.k) * vectors * 5
        return ceil_div(self.blocks(product), cores) * block


def packed_candidates(product: Product, limits: Limits) -> list[Candidate]:
    """The blocking that should be fastest, if any fits the workgroup's memory."""
    fitting = [
        blocking
        for sizes in itertools.product(_SIZES, repeat=3)
        if (blocking := Blocking(*sizes)).floats * 4 <= limits.local_bytes - 48
    ]
    if not fitting:
        return []
    best = min(fitting, key=lambda blocking: blocking.cycles(product, limits.cores))
    part = Part(1, best.blocks(product), _Packed(product, best).emit)
    return [Candidate(f"packed-{best.m}x{best.n}x{best.k}", (part,))]


class _Packed:
    """Padding reaches only results that are not stored, since a sum takes just its own terms."""

    def __init__(self, product: Product, blocking: Blocking) -> None:
        self.product, self.blocking = product, blocking

    def emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        product, blocking, fused = self.product, self.blocking, Fused(self.product.body, memory)
        block, block_n = divmod(workgroup, ceil_div(product.n, blocking.n))
        batch, block_m = divmod(block, ceil_div(product.m, blocking.m))
        a, b = (_zeros(outer * blocking.k) for outer in (blocking.rows, blocking.n))
        totals = _zeros(blocking.rows * blocking.n)
        with k.loop(ceil_div(product.k, blocking.k)) as step:
            self._pack(fused, product.a, batch, block_m, step, a, self._in_a)
            self._pack(fused, product.b, batch, block_n, step, b, self._in_b)
            self._multiply(a, b, totals, block_m, block_n, step)
        with block_of(product.m, block_m, blocking.m) as (y, i):
            for x, j in across(product.n, block_n, blocking.n):
                flat = (batch * product.m + i) * product.n + j
                found = totals.load(y * blocking.n + x)
                fused.write(product.body.outputs, [flat], {product.result: [found]})

    def _in_a(self, row: Index, term: Index) -> Index:
        """Its elements are read singly, so it can keep the order that it has in memory."""
        if self.product.a.inner_contiguous:
            return row * self.blocking.k + term
        return term * self.blocking.rows + row

    def _in_b(self, column: Index, term: Index) -> Index:
        return term * self.blocking.n + column

    def _pack(
        self,
        fused: Fused,
        factor: Factor,
        batch: Index,
        block: Index,
        step: Index,
        packed: Memory,
        place: Callable[[Index, Index], Index],
    ) -> None:
        outer = factor.outer, block, self.blocking.m if factor.left else self.blocking.n
        inner = factor.inner, step, self.blocking.k
        slow, fast = (outer, inner) if factor.inner_contiguous else (inner, outer)
        with block_of(*slow) as line:
            for along in across(*fast):
                (x, i), (term, j) = (line, along) if factor.inner_contiguous else (along, line)
                packed.store(place(x, term), fused.at(*factor.element(batch, i, j)))

    def _multiply(
        self, a: Memory, b: Memory, totals: Memory, block_m: Index, block_n: Index, step: Index
    ) -> None:
        product, blocking = self.product, self.blocking
        height = (product.m - block_m * blocking.m).clamp(blocking.m + 1)
        with (
            k.loop((height + _ROWS - 1) // _ROWS) as strip,
            block_of(ceil_div(product.n, WIDTH), block_n, blocking.n // WIDTH) as (vector, _),
            lanes() as lane,
        ):
            rows, column = [strip * _ROWS + i for i in range(_ROWS)], vector * WIDTH + lane
            # Each step has a sum of its own, which keeps the rounding of a long one small.
            sums = [k.Variable(constant(0, float32)) for _ in rows]
            with block_of(product.k, step, blocking.k) as (term, _):
                right = b.load(self._in_b(column, term))
                for row, total in zip(rows, sums, strict=True):
                    total.set(fma(a.load(self._in_a(row, term)), right, total.get()))
            for row, total in zip(rows, sums, strict=True):
                place = row * blocking.n + column
                totals.store(place, totals.load(place) + total.get())


def _zeros(size: int) -> Memory:
    """Cleared, also where it is only padding: stray subnormals would be slow to multiply."""
    memory = local(float32, size)
    with k.loop(size // WIDTH) as vector, lanes() as lane:
        memory.store(vector * WIDTH + lane, constant(0, float32))
    return memory
