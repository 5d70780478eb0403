"""Decides which matmul kernels to offer for a shape, and in what order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from polytape._base.symbolic.sizes import hint
from polytape._device_spec import DeviceSpec
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, CostModel
from polytape._templates.gemm import pipelined_config, tilings
from polytape._templates.gemm.gemv import gemv_candidates
from polytape._templates.gemm.matrix_unit import matrix_unit_gemms
from polytape._templates.gemm.pipelined import PipelinedGemm
from polytape._templates.gemm.problem import Matmul
from polytape._templates.gemm.skinny import skinny_candidates
from polytape._templates.gemm.tiled import TiledGemm
from polytape._templates.reduce.kernel import Layout, best_layout, layouts, reduction_candidate

_PIPELINED = 6
# Below this, latency decides, and sliced-K keeps more threads busy than a pipeline does.
_SMALL_FMAS = 1 << 27


def matmul_candidates(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    matmul = Matmul.of(body)
    assert matmul is not None
    tiled = _tiled(matmul, spec)

    plain = matmul.as_reduction(contiguous_rows=False)
    splits = best_layout(plain, replace(spec, cpu=True)).splits
    naive = reduction_candidate("naive", plain, Layout(1, splits), spec)

    # Several lanes share each dot product, and load the larger operand coalesced.
    m, n, depth = hint((matmul.m, matmul.n, matmul.k))
    larger = matmul.a if m > n else matmul.b
    shared = matmul.as_reduction(contiguous_rows=larger.inner_contiguous)
    by_reduction = [
        reduction_candidate(f"matvec-{layout.lanes}", shared, layout, spec)
        for layout in layouts(shared, spec)
        if layout.lanes > 1
    ]

    if spec.cpu or depth < 8 or (m * n <= 64 and depth <= 32):
        return [naive, *tiled[:1], *by_reduction[:1]]
    gemv = gemv_candidates(body, spec)
    vectors = min(m, n)
    skinny = skinny_candidates(body, spec)
    if vectors < 4:
        return [*skinny[:1], *gemv, *skinny[1:], *by_reduction, naive, *tiled[:1]]
    if vectors > 32:  # Each workgroup of the skinny kernel reads all of the vectors.
        return [*tiled[:2], *skinny[:2], *tiled[2:], *by_reduction[:1], naive]
    return [*skinny[:2], *gemv[:2], *tiled[:1], *skinny[2:], *tiled[1:], *by_reduction[:1], naive]


def _tiled(matmul: Matmul, spec: DeviceSpec) -> list[Candidate]:
    example = matmul.example
    usable = [t for t in tilings.scalar(spec) if t.k <= 64 or example.k > 64]
    # A complex accumulator takes two registers, and so does an emulated 64-bit integer.
    if matmul.dtype.kind == "c" or matmul.dtype.name not in spec.dtypes:
        usable = [t for t in usable if t.rows * t.cols <= 16]
    kernels = [TiledGemm(matmul, t, spec) for t in tilings.ranked(example, usable, spec)]
    kernels = [kernel for kernel in kernels if kernel.fits]
    on_matrix_units = matrix_unit_gemms(matmul, spec)
    if on_matrix_units:
        kernels = [*on_matrix_units, *kernels[:1]]

    def model(family: str, cycles: Callable[..., float], config: object) -> CostModel:
        return CostModel(family, functools.partial(cycles, matmul, config, spec))

    staged = [
        replace(kernel.candidate(), cost_model=model("tiled", tilings.cycles, kernel.tiling))
        for kernel in kernels
    ]
    pipelined = [
        replace(
            PipelinedGemm(matmul, config, spec).candidate(),
            estimate=cycles,
            cost_model=model("pipelined", pipelined_config.cycles, config),
        )
        for cycles, config in pipelined_config.ranked(example, spec)[:_PIPELINED]
    ]
    if example.batch * example.m * example.n * example.k < _SMALL_FMAS:
        return [*staged[:2], *pipelined[:2], *staged[2:], *pipelined[2:]]
    return [*pipelined, *staged]
