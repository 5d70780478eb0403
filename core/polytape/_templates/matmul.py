"""Which matmul kernels to offer for a shape, and in what order."""

from __future__ import annotations

from dataclasses import replace

from polytape._base.dtypes import is_half
from polytape._device import Limits
from polytape._tape.graph import Graph
from polytape._templates import tilings
from polytape._templates.candidate import Candidate
from polytape._templates.fold import Layout, best_layout, fold_candidate, layouts
from polytape._templates.fragments import Fragments
from polytape._templates.matvec import matvec_candidates
from polytape._templates.product import Product
from polytape._templates.tiled import Tiled


def matmul_candidates(body: Graph, limits: Limits) -> list[Candidate]:
    product = Product.of(body)
    assert product is not None
    tiled = _tiled(product, limits)

    plain = product.as_fold(along=False)
    splits = best_layout(plain, replace(limits, cpu=True)).splits
    naive = fold_candidate("naive", plain, Layout(1, splits), limits)

    # Lanes share the sum of one result, and follow the larger factor through memory.
    larger = product.a if product.m > product.n else product.b
    shared = product.as_fold(along=larger.inner_contiguous)
    vector = [
        fold_candidate(f"matvec-{layout.lanes}", shared, layout, limits)
        for layout in layouts(shared, limits)
        if layout.lanes > 1
    ]

    if limits.cpu or product.k < 8 or (product.m * product.n <= 64 and product.k <= 32):
        return [naive, *tiled[:1], *vector[:1]]
    if min(product.m, product.n) < 4:
        return [*matvec_candidates(body, limits), *vector, naive, *tiled[:1]]
    return [*tiled, *vector[:1], naive]


def _tiled(product: Product, limits: Limits) -> list[Candidate]:
    usable = [t for t in tilings.SCALAR if t.k <= 64 or product.k > 64]
    if product.dtype.kind == "c":  # Each result takes two registers, and four products a term.
        usable = [t for t in usable if t.rows * t.cols <= 16]
    kernels = [Tiled(product, t, limits) for t in tilings.ranked(product, usable, limits)]
    if limits.tensor_cores and is_half(product.dtype):
        ranked = tilings.ranked(product, tilings.FRAGMENTS, limits)
        kernels = [*(Fragments(product, tiling, limits) for tiling in ranked), kernels[0]]
    return [kernel.candidate() for kernel in kernels]
