"""Which groups get the schedules for a CPU."""

from __future__ import annotations

from collections.abc import Sequence

from polytape._base.dtypes import float32, widened
from polytape._base.op import Contraction, Reduction
from polytape._device import Limits
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.cpu_fold import vector_fold
from polytape._templates.cpu_matmul import packed_candidates
from polytape._templates.fold import Problem
from polytape._templates.fused import Fused, anchors
from polytape._templates.lanes import (
    BLOCK,
    FROM_ELEMENTS,
    WIDTH,
    across,
    has_vectors,
    suits_vectors,
)
from polytape._templates.product import Product
from polytape._templates.reduce import problem_of

# Below this, a kernel takes about as long as its launch, and the plain one is quicker to build.
_FROM_TERMS = 1 << 17


def cpu_candidates(body: Graph, limits: Limits) -> list[Candidate]:
    if not has_vectors(limits):
        return []
    match [command.op.lowering for command in anchors(body)]:
        case []:
            return _maps(body)
        case [Contraction()] if product := Product.of(body):
            return _products(product, limits)
        case several if all(isinstance(lowering, Reduction) for lowering in several):
            return _folds(problem_of(body), limits)
    return []


def _maps(body: Graph) -> list[Candidate]:
    size, *others = {body.values[value].size for value in body.outputs}
    if others or not suits_vectors(body, size):
        return []

    def emit(memory: Sequence[Memory], workgroup: Index) -> None:
        for _, flat in across(size, workgroup, BLOCK):
            Fused(body, memory).write(body.outputs, [flat])

    return [Candidate("vector-map", (Part(1, ceil_div(size, BLOCK), emit, pointwise=True),))]


def _products(product: Product, limits: Limits) -> list[Candidate]:
    terms = product.batch * product.m * product.n * product.k
    if terms < _FROM_TERMS or widened(product.dtype) != float32:
        return []
    if min(product.m, product.n) >= 4:
        return packed_candidates(product, limits)
    larger = product.a if product.m > product.n else product.b
    return _folds(product.as_fold(along=larger.inner_contiguous), limits)


def _folds(problem: Problem, limits: Limits) -> list[Candidate]:
    dtypes = {widened(problem.body.values[f.value].dtype) for p in problem.passes for f in p}
    fills = problem.length >= 2 * WIDTH if problem.along else problem.rows >= WIDTH
    if problem.rows * problem.length < FROM_ELEMENTS or dtypes != {float32} or not fills:
        return []
    return [vector_fold(problem, limits)]
