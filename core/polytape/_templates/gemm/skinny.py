"""Skinny GEMM on matrix units: a matrix times up to 64 vectors, at the speed of memory.

    each subgroup:  load its share of K of some rows, straight into registers;  sums += rows @ x.T
    the workgroup:  add up the subgroups' sums;  apply the epilogue

A dot product can take its K positions in any order that both operands agree on, so a thread loads
16 adjacent bytes and passes them to the instructions as they are. Quantized weights are decoded
in registers. The first loads of the matrix can start before the previous launch has finished.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from polytape._base.dtypes import float32
from polytape._device_spec import DeviceSpec, MatrixUnit
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.instructions import WIDE
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant
from polytape._templates.candidate import Candidate, Part, ceil_div, modest_local_bytes
from polytape._templates.fused import Element, Fused
from polytape._templates.gemm import gemv_config, pipelined_config
from polytape._templates.gemm.problem import Matmul, Operand
from polytape._templates.reduce.workgroup import tree_reduce
from polytape._templates.tiles.mma import STEP, SUBGROUP, tile_units

MAX_VECTORS = 64
_FREE_VECTORS = 16  # With more, loading them again in each workgroup takes time.
_MIN_K = 256
_LANES_ALONG_K = 4
_LOADED_REGISTERS = 96  # That a thread fills before it waits for them.
_MAX_UNROLLED_WEIGHTS = 256


@dataclass(frozen=True)
class _Config:
    """A workgroup takes `blocks` blocks of 16 rows, and its subgroups divide K."""

    subgroups: int
    blocks: int


def skinny_candidates(matmul: Matmul, spec: DeviceSpec) -> list[Candidate]:
    vectors, matrix = gemv_config.operands(matmul)
    units = [unit for unit in tile_units(spec, matmul.dtype) if not unit.asynchronous]
    if (
        not units
        or matmul.batch > 1
        or vectors.outer > MAX_VECTORS
        or matmul.k < _MIN_K
        or matmul.k % WIDE
        or not (matrix.inner_contiguous and vectors.inner_contiguous)
    ):
        return []
    # Each workgroup reads all of the vectors, so it takes more rows where enough workgroups remain.
    waves = matrix.outer / (STEP * spec.cores)
    blocks = 2 if waves > 1.8 and vectors.outer * 16 > 4 * matrix.matrix.bits else 1
    configs = [_Config(16, blocks), _Config(8, blocks), _Config(8, 2 * blocks)]
    estimate = pipelined_config.memory_cycles(matmul, spec) + spec.costs.gemm.launch_cycles
    estimate *= max(vectors.outer / _FREE_VECTORS, 1) ** 0.5
    kernels = [_Skinny(matmul, units[0], config) for config in configs]
    return [
        replace(kernel.candidate(), estimate=estimate)
        for kernel in kernels
        if kernel.threads <= spec.threads and kernel.local_bytes <= 2 * modest_local_bytes(spec)
    ]


class _Skinny:
    """Threads past the last row or vector repeat it, and their results are not stored."""

    def __init__(self, matmul: Matmul, unit: MatrixUnit, config: _Config) -> None:
        self.matmul, self.unit, self.config = matmul, unit, config
        self.vectors, self.matrix = gemv_config.operands(matmul)
        self.threads, self.rows = config.subgroups * SUBGROUP, config.blocks * STEP
        self.columns = self.vectors.outer + -self.vectors.outer % 8
        bits = self.matrix.matrix.bits
        lanes = config.subgroups * _LANES_ALONG_K
        runs = (
            n for n in (32, 16) if n * bits <= 128 and matmul.k % n == 0 and n * lanes <= matmul.k
        )
        self.run = next(runs, WIDE)
        self.steps = ceil_div(matmul.k, self.run * lanes)
        weights = 2 * config.blocks * self.run  # Of one thread in one step.
        registers = (weights * bits + self.columns * self.run * 2) // 32
        room = _LOADED_REGISTERS * min(512 // self.threads + 2, 4) // 4
        most = min(room // registers, _MAX_UNROLLED_WEIGHTS // weights)
        self.rounds = ceil_div(self.steps, max(most, 1))
        self.unroll = ceil_div(self.steps, self.rounds)
        self.stride = self.rows + 4  # Of the partial sums. The padding avoids bank conflicts.
        self.local_bytes = 4 * config.subgroups * self.columns * self.stride

    def candidate(self) -> Candidate:
        part = Part(self.threads, ceil_div(self.matrix.outer, self.rows), self._emit)
        return Candidate(f"skinny-{self.rows}x{self.config.subgroups}", (part,))

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        matmul, fused = self.matmul, Fused(self.matmul.body, memory, wide=True)
        first, group = workgroup * self.rows, k.thread() % SUBGROUP // _LANES_ALONG_K
        rows = [(first + group + i).clamp(self.matrix.outer) for i in range(0, self.rows, 8)]
        vectors = [(group + i).clamp(self.vectors.outer) for i in range(0, self.columns, 8)]
        self._load(fused, self.matrix, rows, Index())
        items = [k.thread() + i for i in range(0, self.rows * self.vectors.outer, self.threads)]
        results = [self._result(first, item) for item in items]
        fused.prefetch((value, index) for index in results for value in matmul.body.outputs)

        zeros = [[constant(0, float32)] * 4] * (self.config.blocks * len(vectors))
        sums = k.Registers(self._accumulate(fused, rows, vectors, Index(), zeros))
        if self.rounds > 1:
            with k.loop(self.rounds - 1, unroll=False) as later:
                self._load(fused, self.matrix, rows, later + 1)
                sums.set(self._accumulate(fused, rows, vectors, later + 1, sums.get()))

        partial_sums = self._exchange(sums.get(), group)
        for item, index in zip(items, results, strict=True):
            vector, row = divmod(item, self.rows)
            in_matrix = k.is_below(first + row, self.matrix.outer)
            with k.when(k.all_of(in_matrix, k.is_below(vector, self.vectors.outer))):
                position = vector.clamp(self.columns) * self.stride + row
                size = self.columns * self.stride
                terms = [
                    partial_sums.load(position + i * size) for i in range(self.config.subgroups)
                ]
                total = tree_reduce(operator.add, terms)
                fused.write(matmul.body.outputs, [index], {matmul.result: [total]})

    def _result(self, first: Index, item: Index) -> Index:
        vector, row = divmod(item, self.rows)
        vector, row = vector.clamp(self.vectors.outer), (first + row).clamp(self.matrix.outer)
        return gemv_config.result_index(self.matmul, vector, row)

    def _own_runs(self, round_: Index) -> list[Index]:
        """Return this thread's runs along K. A subgroup's runs in one round are adjacent."""
        first = (round_ * self.config.subgroups + k.thread() // SUBGROUP) * self.unroll
        return [
            (first + i) * _LANES_ALONG_K + k.thread() % _LANES_ALONG_K for i in range(self.unroll)
        ]

    def _elements(self, operand: Operand, outer: Index, run: Index) -> list[Element]:
        first = run.clamp(self.matmul.k // self.run) * self.run
        return [operand.element(Index(), outer, first + i) for i in range(self.run)]

    def _load(self, fused: Fused, operand: Operand, outers: list[Index], round_: Index) -> None:
        for run in self._own_runs(round_):
            fused.prefetch(x for outer in outers for x in self._elements(operand, outer, run))

    def _accumulate(
        self,
        fused: Fused,
        rows: list[Index],
        vectors: list[Index],
        round_: Index,
        sums: list[list[Scalar]],
    ) -> list[list[Scalar]]:
        """Return the sums after a round, by block of rows and then by block of vectors."""

        def words(operand: Operand, outer: Index, run: Index) -> list[Scalar]:
            values = [fused.at(*element) for element in self._elements(operand, outer, run)]
            inside = k.is_below(run, self.matmul.k // self.run)
            return [k.masked(inside, word, 0) for word in fused.words(values, self.matmul.dtype)]

        sums = list(sums)
        self._load(fused, self.vectors, vectors, round_)
        for run in self._own_runs(round_):
            right = [words(self.vectors, vector, run) for vector in vectors]
            for block in range(self.config.blocks):
                upper, lower = (words(self.matrix, row, run) for row in rows[2 * block :][:2])
                for i in range(0, len(upper), 2):
                    a = [upper[i], lower[i], upper[i + 1], lower[i + 1]]
                    for j, b in enumerate(right, block * len(vectors)):
                        sums[j] = k.matrix_multiply(self.unit.op, a, b[i : i + 2], sums[j])
        return sums

    def _exchange(self, sums: list[list[Scalar]], group: Index) -> Memory:
        """Leave the sums in workgroup memory, by subgroup, vector and row."""
        memory = local(float32, self.local_bytes // 4)
        first = k.thread() // SUBGROUP * self.columns + k.thread() % _LANES_ALONG_K * 2
        for i, fragment in enumerate(sums):
            block, vectors = divmod(i, self.columns // 8)
            for j, total in enumerate(fragment):
                vector, row = first + 8 * vectors + j % 2, group + STEP * block + j // 2 * 8
                memory.store(vector * self.stride + row, total)
        k.barrier()
        return memory
