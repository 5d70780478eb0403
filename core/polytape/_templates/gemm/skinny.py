"""Skinny GEMM on matrix units: a matrix times up to 64 vectors, at the speed of memory.

    each subgroup:  load its share of K of some rows, straight into registers;  sums += rows @ x.T
    the workgroup:  add up the subgroups' sums;  apply the epilogue

A dot product can take its K positions in any order that both operands agree on, so a thread loads
16 adjacent bytes and passes them to the instructions as they are. Quantized weights are decoded
in registers. The first loads of the matrix can start before the previous launch has finished.
Vectors that have to be computed, as by a norm, pass through workgroup memory.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from polytape._base.dtypes import float32, uint32
from polytape._device_spec import DeviceSpec, MatrixUnit
from polytape._kernel import control as k
from polytape._kernel.builder import current
from polytape._kernel.index import Index
from polytape._kernel.instructions import WIDE, load_local_words, store_local_words
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, ceil_div, modest_local_bytes
from polytape._templates.elementwise import workgroup_size
from polytape._templates.fused import Element, Fused, leaves
from polytape._templates.gemm import gemv_config, pipelined_config
from polytape._templates.gemm.problem import Matmul, Operand
from polytape._templates.reduce.kernel import Layout, ReduceKernel
from polytape._templates.reduce.problem import reduce_problem, reductions_of
from polytape._templates.reduce.workgroup import tree_reduce
from polytape._templates.tiles.mma import STEP, SUBGROUP, tile_units

_MAX_VECTORS = 64
_FREE_VECTORS = 16  # With more, loading them again in each workgroup takes time.
_THREADS_PER_CORE = 512
_MIN_K = 256
_MIN_WEIGHTS_PER_CORE = 20_000
_LANES_ALONG_K = 4
_LOADED_REGISTERS = 96  # That a thread fills before it waits for them.
_MAX_UNROLLED_WEIGHTS = 256
_MAX_EARLY_WEIGHTS = 128  # So many can be decoded while the previous launch still runs.
_MAX_EARLY_PROLOGUE = 4  # With more loads for an element, it needs the registers itself.
# The order of eight K positions in which `Fused.words` decodes two 4-bit weights at once.
_INTERLEAVED = (0, 4, 1, 5, 2, 6, 3, 7)


@dataclass(frozen=True)
class _Config:
    """A workgroup takes `blocks` blocks of 16 rows, and its subgroups divide K."""

    subgroups: int
    blocks: int


def skinny_candidates(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    """Return the kernels for a matmul, which may have reductions in its prologue as a GEMV may."""
    matmul = Matmul.of(body, with_reductions=True)
    assert matmul is not None
    vectors, matrix = gemv_config.operands(matmul)
    units = [unit for unit in tile_units(spec, matmul.dtype) if not unit.asynchronous]
    if (
        not units
        or not matmul.is_static
        or matmul.batch > 1
        or vectors.outer > _MAX_VECTORS
        or matmul.k < _MIN_K
        or matmul.k % WIDE
        or not (matrix.inner_contiguous and vectors.inner_contiguous)
        or (vectors.outer == 1 and not _is_bound_by_decoding(matrix, spec))
    ):
        return []
    # Each workgroup reads all of the vectors, so it takes more rows where enough workgroups remain.
    blocks = 2 if matrix.outer > 1.8 * STEP * spec.cores else 1
    configs = [_Config(16, blocks), _Config(8, blocks), _Config(8, 2 * blocks)]
    if matrix.matrix.is_quantized and matmul.k <= 16 * _MAX_UNROLLED_WEIGHTS:
        # Quantized rows are so short that the prologue would weigh too much in a small workgroup.
        configs.insert(0, configs.pop(2 if blocks > 1 else 1))
    elif spec.chain and matrix.outer <= STEP * spec.cores:
        configs.insert(0, configs.pop(1))  # The stages of a persistent kernel have one size.
    if reductions_of(body):  # Their template has its own size of workgroup.
        configs = [x for x in configs if x.subgroups * SUBGROUP == workgroup_size(spec)]
    estimate = pipelined_config.memory_cycles(matmul.example, spec) + spec.costs.gemm.launch_cycles
    estimate *= max(vectors.outer / _FREE_VECTORS, 1) ** 0.5
    kernels = [_Skinny(matmul, units[0], config, spec) for config in configs]
    return [replace(kernel.candidate(), estimate=estimate) for kernel in kernels if kernel.fits]


def _is_bound_by_decoding(matrix: Operand, spec: DeviceSpec) -> bool:
    """Return whether a matrix unit speeds up the product with one vector.

    A small matrix is bound by latency, which is lower in the GEMV kernel, unless the rows are long
    enough to keep all threads busy and short enough to be decoded during the previous launch.
    """
    if not (matrix.matrix.is_quantized and matrix.matrix.bits == 4):
        return False
    is_large = matrix.outer * matrix.inner >= _MIN_WEIGHTS_PER_CORE * spec.cores
    return is_large or _MAX_EARLY_WEIGHTS // 2 < matrix.inner // STEP <= _MAX_EARLY_WEIGHTS


class _Skinny:
    """Threads past the last row or vector repeat it, and their results are not stored."""

    def __init__(self, matmul: Matmul, unit: MatrixUnit, config: _Config, spec: DeviceSpec) -> None:
        self.matmul, self.unit, self.config, self.spec = matmul, unit, config, spec
        self.vectors, self.matrix = gemv_config.operands(matmul)
        self.threads, self.rows = config.subgroups * SUBGROUP, config.blocks * STEP
        self.columns = self.vectors.outer + -self.vectors.outer % 8
        # In the prologue and the epilogue, each vector has its own threads.
        self.threads_per_vector = self.threads >> (self.vectors.outer - 1).bit_length()
        self.order = _INTERLEAVED if self.matrix.matrix.is_quantized else range(WIDE)
        self.stride = self.rows + 4  # Of the partial sums. The padding avoids bank conflicts.
        self.sums_bytes = 4 * config.subgroups * self.columns * self.stride
        self.vector_chunks = matmul.k // WIDE + 1
        staged_bytes = 16 * self.vector_chunks * self.vectors.outer
        has_room = self.sums_bytes + staged_bytes <= modest_local_bytes(spec) - 4096
        self.is_staged = has_room and not self.vectors.matrix.is_copyable
        self.fits = self.threads <= spec.threads and self.sums_bytes <= modest_local_bytes(spec)
        self.fits = self.fits and (self.is_staged or not reductions_of(matmul.body))

        bits, lanes = self.matrix.matrix.bits, config.subgroups * _LANES_ALONG_K
        runs = (n for n in (32, 16) if n * bits <= 128 and n * lanes <= matmul.k)
        self.run = next((n for n in runs if matmul.k % n == 0), WIDE)
        steps, weights = ceil_div(matmul.k, self.run * lanes), 2 * config.blocks * self.run
        registers = (weights * bits + (0 if self.is_staged else self.columns * self.run * 2)) // 32
        room = _LOADED_REGISTERS * min(_THREADS_PER_CORE // self.threads + 2, 4) // 4
        most = min(room // registers, _MAX_UNROLLED_WEIGHTS // weights)
        self.rounds = ceil_div(steps, max(most, 1))
        self.unroll = ceil_div(steps, self.rounds)

    def candidate(self) -> Candidate:
        part = Part(self.threads, ceil_div(self.matrix.outer, self.rows), self._emit)
        return Candidate(f"skinny-{self.rows}x{self.config.subgroups}", (part,))

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        matmul, fused = self.matmul, Fused(self.matmul.body, memory, wide=True)
        if self.matrix.matrix.is_quantized:  # Or else the compiler decodes all weights at once.
            current().body.occupancy = _THREADS_PER_CORE // self.threads
            if self.spec.dependent_launch and self.vectors.outer == 1:
                current().body.registers = self._register_limit()
        first, group = workgroup * self.rows, k.thread() % SUBGROUP // _LANES_ALONG_K
        rows = [(first + group + i).clamp(self.matrix.outer) for i in range(0, self.rows, 8)]
        vectors = [(group + i).clamp(self.vectors.outer) for i in range(0, self.columns, 8)]
        fused.stream(self.matrix.element(Index(), Index(), Index()))
        self._load(fused, self.matrix, rows, Index())
        unclamped, lane = divmod(k.thread(), self.threads_per_vector)
        vector = unclamped.clamp(self.vectors.outer)
        own_rows = [lane + i for i in range(0, self.rows, self.threads_per_vector)]
        results = [
            gemv_config.result_index(matmul, vector, (first + row).clamp(self.matrix.outer))
            for row in own_rows
        ]
        fused.prefetch((value, index) for index in results for value in matmul.body.outputs)
        self._decode_early(fused, rows)
        staged = self._stage_vectors(fused) if self.is_staged else None

        def accumulate(round_: Index, sums: list[list[Scalar]]) -> list[list[Scalar]]:
            if staged is None:
                self._load(fused, self.vectors, vectors, round_)
            for run in self._own_runs(round_):
                right = [self._vector_words(fused, staged, x, run) for x in vectors]
                left = [self._words(fused, self.matrix, row, run) for row in rows]
                sums = self._multiply(left, right, sums)
            return sums

        zeros = [[constant(0, float32)] * 4] * (self.config.blocks * len(vectors))
        sums = k.Registers(accumulate(Index(), zeros))
        if self.rounds > 1:
            with k.loop(self.rounds - 1, unroll=False) as later:
                self._load(fused, self.matrix, rows, later + 1)
                sums.set(accumulate(later + 1, sums.get()))

        partial_sums, size = self._exchange(sums.get(), group), self.columns * self.stride
        for row, index in zip(own_rows, results, strict=True):
            inside = k.is_below(first + row, self.matrix.outer), k.is_below(row, self.rows)
            with k.when(k.all_of(*inside, k.is_below(unclamped, self.vectors.outer))):
                start = vector * self.stride + row.clamp(self.rows)
                terms = [partial_sums.load(start + i * size) for i in range(self.config.subgroups)]
                total = tree_reduce(operator.add, terms)
                fused.write(matmul.body.outputs, [index], {matmul.result: [total]})

    def _register_limit(self) -> int:
        """These let 256 threads share a core with 512 of this kernel, or of decode attention."""
        if self.threads == _THREADS_PER_CORE:
            return 72
        return 112 if self.rounds > 1 else 96

    def _own_runs(self, round_: Index) -> list[Index]:
        """Return this thread's runs along K. A subgroup's runs in one round are adjacent."""
        first = (round_ * self.config.subgroups + k.thread() // SUBGROUP) * self.unroll
        lane = k.thread() % _LANES_ALONG_K
        return [(first + i) * _LANES_ALONG_K + lane for i in range(self.unroll)]

    def _elements(self, operand: Operand, outer: Index, run: Index, size: int) -> list[Element]:
        first = run.clamp(self.matmul.k // size) * size
        offsets = (i + j for i in range(0, size, WIDE) for j in self.order)
        return [operand.element(Index(), outer, first + i) for i in offsets]

    def _load(self, fused: Fused, operand: Operand, outers: list[Index], round_: Index) -> None:
        for run in self._own_runs(round_):
            fused.prefetch(x for i in outers for x in self._elements(operand, i, run, self.run))

    def _words(self, fused: Fused, operand: Operand, outer: Index, run: Index) -> list[Scalar]:
        """Return a run as pairs of 16-bit floats, which are zero past the end of K."""

        def compute() -> list[Scalar]:
            values = [fused.at(*x) for x in self._elements(operand, outer, run, self.run)]
            return self._masked(fused.words(values, self.matmul.dtype), run)

        return current().remember(("run", operand.left, outer, run), compute)

    def _masked(self, words: list[Scalar], run: Index) -> list[Scalar]:
        return [k.masked(k.is_below(run, self.matmul.k // self.run), word, 0) for word in words]

    def _decode_early(self, fused: Fused, rows: list[Index]) -> None:
        body, runs = self.matmul.body, self._own_runs(Index())
        loaded = leaves(body, self._elements(self.matrix, rows[0], runs[0], self.run)[:1])
        prologue = fused.loads([self.vectors.element(Index(), Index(), Index())])
        if (
            self.spec.dependent_launch
            and len(prologue) <= _MAX_EARLY_PROLOGUE
            and self.matrix.matrix.is_quantized
            and len(rows) * len(runs) * self.run <= _MAX_EARLY_WEIGHTS
            and all(value not in body.producers for value, _ in loaded)
        ):
            # With `force_evaluation`, loading the vector would have to wait for the weights.
            for run, row in itertools.product(runs, rows):
                self._words(fused, self.matrix, row, run)

    def _stage_vectors(self, fused: Fused) -> Memory:
        """Run the prologue once for the workgroup, and leave the vectors in workgroup memory."""
        body, stride, count = self.matmul.body, self.threads_per_vector, self.matmul.k // WIDE
        unclamped, lane = divmod(k.thread(), stride)
        vector = unclamped.clamp(self.vectors.outer)
        chunks = [lane + start for start in range(0, count, stride)]
        elements = [self._elements(self.vectors, vector, chunk, WIDE) for chunk in chunks]
        fused.prefetch(element for own in elements for element in own)
        if reductions_of(body):
            problem = replace(reduce_problem(body), contiguous_rows=True)
            ReduceKernel(problem, Layout(stride), self.spec).run_passes(fused, Index())
        staged = local(uint32, 4 * self.vector_chunks * self.vectors.outer)
        for chunk, own in zip(chunks, elements, strict=True):
            words = fused.words([fused.at(*element) for element in own], self.matmul.dtype)
            is_own = k.is_below(unclamped, self.vectors.outer)
            with k.when(k.all_of(is_own, k.is_below(chunk, count))):
                store_local_words(staged, vector * self.vector_chunks + chunk.clamp(count), words)
        k.barrier()
        return staged

    def _vector_words(
        self, fused: Fused, staged: Memory | None, vector: Index, run: Index
    ) -> list[Scalar]:
        if staged is None:
            return self._words(fused, self.vectors, vector, run)
        count = self.run // WIDE
        first = vector * self.vector_chunks + run.clamp(self.matmul.k // self.run) * count
        chunks = (load_local_words(staged, first + i) for i in range(count))
        return self._masked([word for chunk in chunks for word in chunk], run)

    def _multiply(
        self, rows: list[list[Scalar]], vectors: list[list[Scalar]], sums: list[list[Scalar]]
    ) -> list[list[Scalar]]:
        """Add the products of one run to the sums, by block of rows and then of vectors."""
        sums = list(sums)
        for i in range(0, len(rows[0]), 2):
            for block, (upper, lower) in enumerate(zip(rows[::2], rows[1::2], strict=True)):
                a = [upper[i], lower[i], upper[i + 1], lower[i + 1]]
                for j, b in enumerate(vectors, block * len(vectors)):
                    sums[j] = k.matrix_multiply(self.unit.op, a, b[i : i + 2], sums[j])
        return sums

    def _exchange(self, sums: list[list[Scalar]], group: Index) -> Memory:
        """Leave the sums in workgroup memory, by subgroup, vector and row."""
        memory = local(float32, self.sums_bytes // 4)
        first = k.thread() // SUBGROUP * self.columns + k.thread() % _LANES_ALONG_K * 2
        for i, fragment in enumerate(sums):
            block, vectors = divmod(i, self.columns // 8)
            for j, total in enumerate(fragment):
                vector, row = first + 8 * vectors + j % 2, group + STEP * block + j // 2 * 8
                memory.store(vector * self.stride + row, total)
        k.barrier()
        return memory
