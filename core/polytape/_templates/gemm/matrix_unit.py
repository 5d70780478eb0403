"""Tiled GEMM on matrix units (tensor cores), for fp16 and bf16 operands.

    for each step along K:
        stage tiles of A and B in workgroup memory, two elements to a 32-bit word
        for each fragment: accumulators = unit.op(a_fragment, b_fragment, accumulators)

A dot product can take its K positions in any order that both operands agree on. A thread therefore
loads eight consecutive positions as one vec4 of words and passes them to the instructions as they
are, with no shuffles. Prologues and epilogues are fused as in the scalar GEMM.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from polytape._base.dtypes import is_half
from polytape._device_spec import DeviceSpec, FragmentLayout, MatrixUnit
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._kernel.scalar import Scalar
from polytape._templates.fused import Fused
from polytape._templates.gemm import tilings
from polytape._templates.gemm.problem import Matmul, Operand
from polytape._templates.gemm.tiled import Tile, TileCopy, TiledGemm, Tiling, Vec4


def matrix_unit_gemms(matmul: Matmul, spec: DeviceSpec) -> list[TiledGemm]:
    """Return the kernels for the first usable matrix unit, fastest first. There may be none."""
    for unit in spec.matrix_units if is_half(matmul.dtype) else ():
        if (unit.dtype, unit.accumulator) != (matmul.dtype.name, "float32") or unit.asynchronous:
            continue
        fragments = _Fragments.of(unit)
        if fragments is not None:
            usable = filter(fragments.divide, tilings.for_matrix_unit(unit))
            ranked = tilings.ranked(matmul.example, usable, spec)
            return [_MatrixUnitGemm(matmul, tiling, spec, fragments) for tiling in ranked]
    return []


@dataclass(frozen=True)
class _Fragments:
    """A matrix unit whose threads form a grid, in which a thread is `g * k_lanes + t`.

    `g` selects column `g` of B, and the rows `g`, `g + n`, ... of A and C. `t` selects the K
    positions of A and B, and `columns` consecutive columns of C.
    """

    unit: MatrixUnit
    k_lanes: int
    rows: int  # Of A and C, per thread.
    columns: int  # Of C, per thread.
    words: int  # Along K, per thread.
    a_registers: tuple[tuple[int, int], ...]  # The thread's row and word in each register of A.

    @staticmethod
    def of(unit: MatrixUnit) -> _Fragments | None:
        """Return None if the unit's layouts are opaque or do not have this form."""
        (m, n, depth), k_lanes = unit.shape, unit.threads // unit.shape[1]
        if unit.layouts is None or not k_lanes:
            return None
        a, b, c = unit.layouts
        rows, columns, words = m // n, n // k_lanes, depth // k_lanes // 2
        along_k = [offset for _, offset in a.threads if offset]
        along_k_elements = [offset for _, offset in a.elements if offset]
        groups, row_elements = _bits(n), [(n * i, 0) for i in _bits(rows)]
        expected_b = FragmentLayout(
            (*((i, 0) for i in along_k), *((0, g) for g in groups)),
            tuple((i, 0) for i in along_k_elements),
        )
        expected_c = FragmentLayout(
            (*((0, columns * t) for t in _bits(k_lanes)), *((g, 0) for g in groups)),
            (*((0, i) for i in _bits(columns)), *row_elements),
        )
        if not (
            columns in (1, 2, 4)
            and words in (1, 2, 4)
            and (1 << len(along_k), 1 << len(along_k_elements)) == (k_lanes, 2 * words)
            and a.threads == (*((0, i) for i in along_k), *((g, 0) for g in groups))
            and a.elements[0] == (0, along_k_elements[0])
            and sorted(offset for offset in a.elements if offset[0]) == row_elements
            and (b, c) == (expected_b, expected_c)
        ):
            return None
        word_at = {b.position(0, 2 * word)[0]: word for word in range(words)}
        positions = [a.position(0, 2 * register) for register in range(rows * words)]
        a_registers = tuple((row // n, word_at[offset]) for row, offset in positions)
        return _Fragments(unit, k_lanes, rows, columns, words, a_registers)

    def divide(self, tiling: Tiling) -> bool:
        """Return whether a subgroup's block, and its share of a step, are whole fragments."""
        return (
            tiling.rows % self.unit.shape[0] == 0
            and tiling.cols % (4 * self.k_lanes) == 0
            and tiling.k // tiling.slices % (8 * self.k_lanes) == 0
        )


def _bits(count: int) -> list[int]:
    """Return the value of each bit of a number below `count`, which is a power of two."""
    return [1 << bit for bit in range(count.bit_length() - 1)]


class _PackedTile(Tile):
    """A tile of 16-bit elements. A vec4 of words holds an octet: eight consecutive K positions.

    The tile is a series of blocks along K. In a block, each outer position has a row of `k_lanes`
    octets.
    """

    def __init__(
        self, operand: Operand, outer: int, tiling: Tiling, start: int, k_lanes: int
    ) -> None:
        self.operand, self.outer, self.tiling, self.start = operand, outer, tiling, start
        self.k_lanes = k_lanes
        self.items = outer * tiling.k // 8
        self.end = start + self.items

    def address(self, octet: Index, outer: Index) -> Index:
        # Swizzle the rows to avoid bank conflicts in workgroup memory.
        block, column = divmod(octet, self.k_lanes)
        row = block * self.outer + outer
        return row * self.k_lanes + (column + outer // 2) % self.k_lanes + self.start

    def copies(self, batch: Index, tile: Index, step: Index) -> Iterator[TileCopy]:
        operand, octets = self.operand, self.tiling.k // 8
        for first in range(0, self.items, self.tiling.threads):
            item = (k.thread() + first) % self.items
            if operand.inner_contiguous:
                outer, octet = divmod(item, octets)
            else:
                octet, outer = divmod(item, self.outer)
            inners = k.clamped_run(step * octets + octet, 8, operand.inner)
            position = (tile * self.outer + outer).clamp(operand.outer)
            yield TileCopy(
                [operand.element(batch, position, inner) for inner, _ in inners],
                [in_range for _, in_range in inners],
                self.address(octet, outer),
                k.is_below(k.thread() + first, self.items),
            )

    def vec4(self, fused: Fused, copy: TileCopy) -> Vec4:
        dtype = self.operand.body.values[self.operand.value].dtype
        return [word.as_float() for word in fused.words(super().vec4(fused, copy), dtype)]


class _MatrixUnitGemm(TiledGemm):
    """Each subgroup computes a block of `tiling.rows` by `tiling.cols`, a fragment at a time."""

    def __init__(
        self, matmul: Matmul, tiling: Tiling, spec: DeviceSpec, fragments: _Fragments
    ) -> None:
        self.fragments = fragments
        super().__init__(matmul, tiling, spec)

    def _tile(self, operand: Operand, outer: int, start: int) -> Tile:
        return _PackedTile(operand, outer, self.tiling, start, self.fragments.k_lanes)

    def _thread_block(self) -> tuple[Index, list[Index], list[Index]]:
        tiling, unit, k_lanes = self.tiling, self.fragments.unit, self.fragments.k_lanes
        across = tiling.n // tiling.cols
        subgroup, lane = divmod(k.thread(), unit.threads)
        slice_, block = divmod(subgroup, tiling.m // tiling.rows * across)
        rows = [
            block // across * tiling.rows + i + lane // k_lanes
            for i in range(0, tiling.rows, unit.shape[1])
        ]
        first = block % across * (tiling.cols // 4) + lane % k_lanes
        return slice_, rows, [first + j for j in range(0, tiling.cols // 4, k_lanes)]

    def _accumulate(self, shared: Memory, start: Index, sums: list[list[Scalar]]) -> None:
        fragments, width = self.fragments, self.fragments.columns
        slice_, rows, vec4s = self._thread_block()
        g, t = divmod(k.thread() % fragments.unit.threads, fragments.k_lanes)
        # Interleave the columns of adjacent fragments, so that a thread's results form vec4s.
        columns = [
            (vec4 - t) * 4 + g // width * 4 + g % width + j
            for vec4 in vec4s
            for j in range(0, 4, width)
        ]

        def load(tile: Tile, octet: Index, outers: list[Index]) -> list[list[Scalar]]:
            return [
                [x.bits() for x in shared.load4(start + tile.address(octet, outer))]
                for outer in outers
            ]

        blocks = self.tiling.k // self.tiling.slices // (8 * fragments.k_lanes)
        for block in range(blocks):
            octet = (slice_ * blocks + block) * fragments.k_lanes + t
            left, right = load(self.a, octet, rows), load(self.b, octet, columns)
            for w in range(0, 4, fragments.words):
                for i in range(0, len(rows), fragments.rows):
                    a = [left[i + row][w + word] for row, word in fragments.a_registers]
                    for j, words in enumerate(right):
                        b = words[w : w + fragments.words]
                        self._multiply(a, b, sums[i : i + fragments.rows], j * width)

    def _multiply(
        self, a: list[Scalar], b: list[Scalar], rows: list[list[Scalar]], column: int
    ) -> None:
        """Add the product of two fragments to the accumulators in `rows`, from `column` on."""
        width = self.fragments.columns
        old = [total for row in rows for total in row[column : column + width]]
        new = k.matrix_multiply(self.fragments.unit.op, a, b, old)
        for i, row in enumerate(rows):
            row[column : column + width] = new[i * width : (i + 1) * width]
