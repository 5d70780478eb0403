"""Chooses the fusion groups that get SIMD kernels on a CPU."""

from __future__ import annotations

from collections.abc import Sequence

from polytape._base.dtypes import float32, is_half, widened
from polytape._base.op import Contraction, Reduction
from polytape._base.symbolic.sizes import hint
from polytape._device_spec import DeviceSpec
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.cpu.gemm import packed_candidates
from polytape._templates.cpu.reduce import simd_reduction
from polytape._templates.cpu.simd import (
    BLOCK,
    MIN_ELEMENTS,
    WIDTH,
    benefits_from_simd,
    has_simd,
    simd_range,
)
from polytape._templates.fused import Fused, anchors
from polytape._templates.gemm.problem import Matmul
from polytape._templates.reduce.blocked import blocked_candidates
from polytape._templates.reduce.problem import ReduceProblem, reduce_problem

# A smaller matmul takes about as long as its launch, and the scalar version compiles faster.
_MIN_FMAS = 1 << 17


def cpu_candidates(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    """Return the SIMD kernels for a group. There are none on a GPU, or for little work."""
    if not has_simd(spec):
        return []
    match [command.op.lowering for command in anchors(body)]:
        case []:
            return _elementwise(body)
        case [Contraction()] if matmul := Matmul.of(body):
            return _matmuls(matmul, spec)
        case several if all(isinstance(lowering, Reduction) for lowering in several):
            problem = reduce_problem(body)
            return [*_blocked(problem, spec), *_reductions(problem, spec)]
    return []


def _elementwise(body: Graph) -> list[Candidate]:
    size, *others = {body.values[value].size for value in body.outputs}
    if others or not benefits_from_simd(body, size):
        return []

    def emit(memory: Sequence[Memory], workgroup: Index) -> None:
        for _, flat in simd_range(size, workgroup, BLOCK):
            Fused(body, memory).write(body.outputs, [flat])

    return [Candidate("vector-map", (Part(1, ceil_div(size, BLOCK), emit, pointwise=True),))]


def _matmuls(matmul: Matmul, spec: DeviceSpec) -> list[Candidate]:
    m, n = hint(matmul.m), hint(matmul.n)
    fmas = hint(matmul.batch * matmul.k) * m * n
    if fmas < _MIN_FMAS or widened(matmul.dtype) != float32:
        return []
    if min(m, n) >= 4:
        return packed_candidates(matmul, spec)
    larger = matmul.a if m > n else matmul.b
    return _reductions(matmul.as_reduction(contiguous_rows=larger.inner_contiguous), spec)


def _blocked(problem: ReduceProblem, spec: DeviceSpec) -> list[Candidate]:
    """Sharing loads beats SIMD for a large window, or where each load needs a conversion."""
    converts = any(is_half(problem.body.values[value].dtype) for value in problem.body.inputs)
    rows, length = hint(problem.rows), hint(problem.length)
    if rows * length >= _MIN_FMAS and (converts or length > 9):
        return blocked_candidates(problem, spec)[:1]
    return []


def _reductions(problem: ReduceProblem, spec: DeviceSpec) -> list[Candidate]:
    dtypes = {widened(problem.body.values[r.value].dtype) for p in problem.passes for r in p}
    rows, length = hint(problem.rows), hint(problem.length)
    fills_vectors = length >= 2 * WIDTH if problem.contiguous_rows else rows >= WIDTH
    if rows * length < MIN_ELEMENTS or dtypes != {float32} or not fills_vectors:
        return []
    return [simd_reduction(problem, spec)]
