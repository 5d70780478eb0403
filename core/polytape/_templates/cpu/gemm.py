"""GEMM for a CPU, with packed blocks and a register-blocked SIMD microkernel.

for each step along K:  pack a block of A and a block of B into local memory
    for each strip of 6 rows and each vector of columns: accumulate in registers
apply the epilogue to the totals, and store them
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polytape._base.dtypes import float32
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import constant, fma
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.cpu.simd import WIDTH, block_range, simd_lanes, simd_range
from polytape._templates.fused import Fused
from polytape._templates.gemm.problem import Matmul, Operand

_ROWS = 6  # The microkernel's rows. Their accumulators take 12 of 16 registers of 256 bits.
_SIZES = range(WIDTH, 8 * WIDTH + 1, WIDTH)


@dataclass(frozen=True)
class Blocking:
    """A workgroup computes an `m` by `n` block of the result, advancing by `k` at each step."""

    m: int
    n: int
    k: int

    @property
    def rows(self) -> int:
        """`m`, rounded up to whole strips of the microkernel."""
        return self.m + -self.m % _ROWS

    @property
    def floats(self) -> int:
        """The local memory that the totals and the two packed blocks take."""
        return self.rows * self.n + (self.rows + self.n) * self.k

    def blocks(self, matmul: Matmul) -> int:
        return matmul.batch * ceil_div(matmul.m, self.m) * ceil_div(matmul.n, self.n)

    def cycles(self, matmul: Matmul, cores: int) -> float:
        """Estimate the time to pack, to multiply, and to update the totals at each step."""
        transposed = matmul.b.inner_contiguous
        packing = self.m / 4 + self.n * (1.5 if transposed else 0.25)
        vectors = self.rows * self.n / WIDTH
        block = matmul.k * (packing + vectors) + ceil_div(matmul.k, self.k) * vectors * 5
        return ceil_div(self.blocks(matmul), cores) * block


def packed_candidates(matmul: Matmul, spec: DeviceSpec) -> list[Candidate]:
    """Return the kernel with the best estimated blocking, if any fits in local memory."""
    fitting = [
        blocking
        for sizes in itertools.product(_SIZES, repeat=3)
        if (blocking := Blocking(*sizes)).floats * 4 <= spec.local_bytes - 48
    ]
    if not fitting:
        return []
    best = min(fitting, key=lambda blocking: blocking.cycles(matmul.example, spec.cores))
    part = Part(1, best.blocks(matmul), _PackedGemm(matmul, best).emit)
    return [Candidate(f"packed-{best.m}x{best.n}x{best.k}", (part,))]


class _PackedGemm:
    """The kernel for one blocking. Padding affects only results that are never stored."""

    def __init__(self, matmul: Matmul, blocking: Blocking) -> None:
        self.matmul, self.blocking = matmul, blocking

    def emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        matmul, blocking, fused = self.matmul, self.blocking, Fused(self.matmul.body, memory)
        block, block_n = divmod(workgroup, ceil_div(matmul.n, blocking.n))
        batch, block_m = divmod(block, ceil_div(matmul.m, blocking.m))
        a, b = (_zeros(outer * blocking.k) for outer in (blocking.rows, blocking.n))
        totals = _zeros(blocking.rows * blocking.n)
        with k.loop(ceil_div(matmul.k, blocking.k)) as step:
            self._pack(fused, matmul.a, batch, block_m, step, a, self._a_position)
            self._pack(fused, matmul.b, batch, block_n, step, b, self._b_position)
            self._microkernel(a, b, totals, block_m, block_n, step)
        with block_range(matmul.m, block_m, blocking.m) as (y, i):
            for x, j in simd_range(matmul.n, block_n, blocking.n):
                flat = (batch * matmul.m + i) * matmul.n + j
                found = totals.load(y * blocking.n + x)
                fused.write(matmul.body.outputs, [flat], {matmul.result: [found]})

    def _a_position(self, row: Index, depth: Index) -> Index:
        """A's elements are loaded one at a time, so its block keeps the order it has in memory."""
        if self.matmul.a.inner_contiguous:
            return row * self.blocking.k + depth
        return depth * self.blocking.rows + row

    def _b_position(self, column: Index, depth: Index) -> Index:
        return depth * self.blocking.n + column

    def _pack(
        self,
        fused: Fused,
        operand: Operand,
        batch: Index,
        block: Index,
        step: Index,
        packed: Memory,
        position: Callable[[Index, Index], Index],
    ) -> None:
        outer = operand.outer, block, self.blocking.m if operand.left else self.blocking.n
        inner = operand.inner, step, self.blocking.k
        slow, fast = (outer, inner) if operand.inner_contiguous else (inner, outer)
        with block_range(*slow) as line:
            for along in simd_range(*fast):
                (x, i), (depth, j) = (line, along) if operand.inner_contiguous else (along, line)
                packed.store(position(x, depth), fused.at(*operand.element(batch, i, j)))

    def _microkernel(
        self, a: Memory, b: Memory, totals: Memory, block_m: Index, block_n: Index, step: Index
    ) -> None:
        matmul, blocking = self.matmul, self.blocking
        height = (matmul.m - block_m * blocking.m).clamp(blocking.m + 1)
        with (
            k.loop((height + _ROWS - 1) // _ROWS) as strip,
            block_range(ceil_div(matmul.n, WIDTH), block_n, blocking.n // WIDTH) as (vector, _),
            simd_lanes() as lane,
        ):
            rows, column = [strip * _ROWS + i for i in range(_ROWS)], vector * WIDTH + lane
            # Each step starts from zero, which limits the rounding error of a long sum.
            sums = [k.Variable(constant(0, float32)) for _ in rows]
            with block_range(matmul.k, step, blocking.k) as (depth, _):
                right = b.load(self._b_position(column, depth))
                for row, total in zip(rows, sums, strict=True):
                    total.set(fma(a.load(self._a_position(row, depth)), right, total.get()))
            for row, total in zip(rows, sums, strict=True):
                position = row * blocking.n + column
                totals.store(position, totals.load(position) + total.get())


def _zeros(size: int) -> Memory:
    """Allocate zeroed memory. Subnormals left in the padding would be slow to multiply."""
    memory = local(float32, size)
    with k.loop(size // WIDTH) as vector, simd_lanes() as lane:
        memory.store(vector * WIDTH + lane, constant(0, float32))
    return memory
