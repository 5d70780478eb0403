"""GEMV and skinny GEMM: a matrix times up to eight vectors, at the speed of memory.

    y = layer_norm(x) @ w.T + b        x is (2, 768) and w is (2304, 768)
    each workgroup: start loading its rows of w; normalize x into workgroup memory;
                    accumulate; reduce across threads; apply the epilogue

The prologue runs while the loads of the matrix are in flight, so a launch waits for memory once.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

from polytape._base.dtypes import DType, float32
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, local
from polytape._kernel.packed import factors
from polytape._kernel.scalar import Scalar, constant, fma, scalar
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.elementwise import workgroup_size
from polytape._templates.fused import Element, Fused, leaves
from polytape._templates.gemm import gemv_config
from polytape._templates.gemm.gemv_config import GemvConfig
from polytape._templates.gemm.problem import Matmul, Operand
from polytape._templates.reduce.kernel import Layout, ReduceKernel
from polytape._templates.reduce.problem import reduce_problem, reductions_of
from polytape._templates.reduce.workgroup import any_order, subgroup_reduce, subgroup_reduce_scatter


def gemv_candidates(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    matmul = Matmul.of(body, with_reductions=True)
    assert matmul is not None
    kernels = [_Gemv(matmul, config, spec) for config in gemv_config.configs(matmul, spec)]
    return [kernel.candidate() for kernel in kernels]


def _dot(
    values: Sequence[Scalar], weights: Sequence[Scalar], total: Scalar, dtype: DType
) -> Scalar:
    """Add a dot product to the total. The scale of quantized weights multiplies it only once."""
    weights, scale = factors(weights, dtype)
    dot = total if scale is None else constant(0, float32)
    for value, weight in zip(values, weights, strict=True):
        dot = fma(value, weight, dot)
    return dot if scale is None else fma(dot, scale, total)


class _Gemv:
    """Threads past the last vector, row or element of K repeat the last one, and are masked."""

    def __init__(self, matmul: Matmul, config: GemvConfig, spec: DeviceSpec) -> None:
        self.matmul, self.config, self.spec = matmul, config, spec
        self.vectors, self.matrix = gemv_config.operands(matmul)
        self.threads, self.runs = workgroup_size(spec), matmul.k // config.run
        self.block_rows = config.teams * config.rows
        self.chunks = ceil_div(self.vectors.outer, config.chunk)
        # In the prologue and the epilogue, each vector of a chunk has its own threads.
        self.threads_per_vector = self.threads // config.chunk

    def candidate(self) -> Candidate:
        config = self.config
        name = f"matvec-{config.lanes}x{config.rows}x{config.run}"
        return Candidate(name, (Part(self.threads, config.workgroups, self._emit),))

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        config, fused = self.config, Fused(self.matmul.body, memory, wide=self.spec.async_copies)
        fused.stream(self.matrix.element(Index(), Index(), Index()))
        if config.blocks == 1:
            self._prefetch(fused, workgroup)
        with k.loop(self.chunks) as chunk:
            staged = self._stage_vectors(fused, chunk) if config.staged else None
            with k.loop(config.blocks) as step:
                block = workgroup * config.blocks + step
                if config.blocks > 1:
                    self._prefetch(fused, block)
                totals = self._accumulate(fused, block, chunk, staged)
                self._store(fused, block, chunk, *self._reduce(totals))
                if self.chunks * config.blocks > 1:
                    k.barrier()  # The next iteration overwrites workgroup memory.

    def _own_runs(self) -> list[Index]:
        lanes = self.config.lanes
        return [k.thread() % lanes + start for start in range(0, self.runs, lanes)]

    def _own_rows(self, block: Index) -> list[Index]:
        first = block * self.block_rows + k.thread() // self.config.lanes * self.config.rows
        return [(first + row).clamp(self.matrix.outer) for row in range(self.config.rows)]

    def _own_vector(self, chunk: Index) -> Index:
        return chunk * self.config.chunk + k.thread() // self.threads_per_vector

    def _own_results(self) -> list[Index]:
        """Return the rows of a block whose epilogue this thread runs."""
        stride = self.threads_per_vector
        return [k.thread() % stride + start for start in range(0, self.block_rows, stride)]

    def _elements(self, operand: Operand, outer: Index, run: Index) -> list[Element]:
        first = run.clamp(self.runs) * self.config.run
        return [operand.element(Index(), outer, first + i) for i in range(self.config.run)]

    def _result_index(self, block: Index, chunk: Index, row: Index) -> Index:
        vector = self._own_vector(chunk).clamp(self.vectors.outer)
        row = (block * self.block_rows + row).clamp(self.matrix.outer)
        return gemv_config.result_index(self.matmul, vector, row)

    def _prefetch(self, fused: Fused, block: Index) -> None:
        """Start the loads of this thread's weights, and of its epilogue's operands."""
        body, rows, spec = self.matmul.body, self._own_rows(block), self.spec
        runs = [self._elements(self.matrix, row, run) for run in self._own_runs() for row in rows]
        weights = [element for run in runs for element in run]
        fused.prefetch(weights)
        if self.chunks == 1:
            results = [self._result_index(block, Index(), row) for row in self._own_results()]
            fused.prefetch((value, index) for index in results for value in body.outputs)
        # A kernel that starts before its predecessor ends can also dequantize its weights early.
        # Floats convert so quickly that the registers this takes would cost more than it saves.
        if (
            (spec.dependent_launch or spec.chain)
            and self.matrix.matrix.is_quantized
            and len(weights) <= gemv_config.max_weights(spec)
            and self.config.workgroups * self.config.blocks <= 4 * spec.cores
            and all(value not in body.producers for value, _ in leaves(body, weights[:1]))
        ):
            decoded = (
                factors([fused.at(*element) for element in run], self.matmul.dtype)[0]
                for run in runs
            )
            k.force_evaluation([weight for run in decoded for weight in run])

    def _stage_vectors(self, fused: Fused, chunk: Index) -> Memory:
        """Run the prologue for a chunk of vectors, and leave them in workgroup memory."""
        body, stride, count = self.matmul.body, self.threads_per_vector, self.matmul.k // 4
        slot, lane = divmod(k.thread(), stride)
        vector = self._own_vector(chunk).clamp(self.vectors.outer)
        vec4s = [lane + start for start in range(0, count, stride)]
        elements = [
            [self.vectors.element(Index(), vector, vec4.clamp(count) * 4 + i) for i in range(4)]
            for vec4 in vec4s
        ]
        fused.prefetch(element for four in elements for element in four)
        if reductions_of(body):
            problem = replace(reduce_problem(body), contiguous_rows=True)
            ReduceKernel(problem, Layout(stride), self.spec).run_passes(fused, chunk)

        # The vec4s of each run are interleaved, so that reading them has no bank conflicts.
        staged = local(float32, self.config.chunk * self.matmul.k, width=4)
        for vec4, four in zip(vec4s, elements, strict=True):
            values = [fused.at(*element) for element in four]
            run, within_run = divmod(vec4.clamp(count), self.config.run // 4)
            with k.when(k.is_below(vec4, count)):
                staged.store4(slot * count + within_run * self.runs + run, values)
        k.barrier()
        return staged

    def _accumulate(
        self, fused: Fused, block: Index, chunk: Index, staged: Memory | None
    ) -> list[list[Scalar]]:
        """Return this thread's partial dot products, by row and then by vector of the chunk."""
        config, rows, runs = self.config, self._own_rows(block), self._own_runs()

        def vector_run(slot: int, run: Index) -> list[Scalar]:
            if staged is None:
                vector = (chunk * config.chunk + slot).clamp(self.vectors.outer)
                return [fused.at(*x) for x in self._elements(self.vectors, vector, run)]
            first = run.clamp(self.runs) + slot * self.matmul.k // 4
            return [x for i in range(config.run // 4) for x in staged.load4(first + i * self.runs)]

        totals = [[constant(0, float32)] * config.chunk for _ in rows]
        for slot in range(min(config.chunk, self.vectors.outer)):
            for run, values in [(run, vector_run(slot, run)) for run in runs]:
                for row, row_totals in zip(rows, totals, strict=True):
                    weights = [fused.at(*x) for x in self._elements(self.matrix, row, run)]
                    total = _dot(values, weights, row_totals[slot], self.matmul.dtype)
                    row_totals[slot] = k.masked(k.is_below(run, self.runs), total, row_totals[slot])
        return totals

    def _reduce(self, totals: list[list[Scalar]]) -> tuple[Memory, int]:
        """Sum within each subgroup. Return the sums in workgroup memory, and how many a row has."""
        config, (team, lane) = self.config, divmod(k.thread(), self.config.lanes)
        width = min(config.lanes, self.spec.subgroup)
        parts, scatter = config.lanes // width, min(width, config.chunk)
        sums = local(float32, parts * config.chunk * self.block_rows)
        totals = [
            [
                subgroup_reduce(total, operator.add, width // scatter, scatter)
                for total in subgroup_reduce_scatter(row_totals, operator.add, scatter)
            ]
            for row_totals in totals
        ]
        first = (
            lane // width * config.chunk + lane % scatter
        ) * self.block_rows + team * config.rows
        with k.when(scalar(lane % width // scatter) == 0 if width > scatter else None):
            for row, row_totals in enumerate(totals):
                for i, total in enumerate(row_totals):
                    sums.store(first + i * scatter * self.block_rows + row, total)
        k.barrier()
        return sums, parts

    def _store(self, fused: Fused, block: Index, chunk: Index, sums: Memory, parts: int) -> None:
        """Add up each result's partial sums, and run the epilogue."""
        matmul, first = self.matmul, k.thread() // self.threads_per_vector * self.block_rows
        for row in self._own_results():
            with (
                k.when(k.is_below(self._own_vector(chunk), self.vectors.outer)),
                k.below(row, self.block_rows) as own,
                k.when(k.is_below(block * self.block_rows + row, self.matrix.outer)),
            ):
                stride = self.config.chunk * self.block_rows
                partial_sums = [sums.load(first + own + part * stride) for part in range(parts)]
                total = functools.reduce(any_order(operator.add), partial_sums)
                index = self._result_index(block, chunk, row)
                fused.write(matmul.body.outputs, [index], {matmul.result: [total]})
