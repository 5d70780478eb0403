"""Which matmul kernels to offer for a shape, and in what order."""

from __future__ import annotations

from dataclasses import replace

from polytape._device import Limits
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, ceil_div
from polytape._templates.fold import Layout, best_layout, fold_candidate, layouts
from polytape._templates.product import Product
from polytape._templates.tiled import Tiling, tiled_candidate

# From the most reuse of what is loaded to the most workgroups. Of the 128 by 128 ones, the first
# does well through every API, the second best in C, and the third best in WGSL.
TILINGS = (
    Tiling(128, 128, 16, rows=8, cols=8),
    Tiling(128, 128, 16, rows=16, cols=8),
    Tiling(128, 128, 32, rows=8, cols=8),
    Tiling(128, 64, 16, rows=8, cols=8),
    Tiling(64, 64, 16),
    Tiling(32, 32, 64, slices=4),
    Tiling(16, 16, 128, slices=16),
    Tiling(16, 16, 64, slices=16),
)


def matmul_candidates(body: Graph, limits: Limits) -> list[Candidate]:
    product = Product.of(body)
    assert product is not None
    tiled = [tiled_candidate(product, t, limits) for t in _tilings(product, limits)]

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
        return [*vector, naive, *tiled[:1]]
    return [*tiled, *vector[:1], naive]


def _tilings(product: Product, limits: Limits) -> list[Tiling]:
    """First the largest tiling that fills the device and the matrix, then its neighbours."""

    def suits(tiling: Tiling) -> bool:
        tiles = tiling.tiles(product)
        used = product.batch * product.m * product.n / (tiles * tiling.m * tiling.n)
        return tiles >= 0.7 * limits.cores and used >= 0.7

    usable = [t for t in TILINGS if t.k <= 64 or product.k > 64]
    if product.dtype.kind == "c":  # Each result takes two registers, and four products a term.
        usable = [t for t in usable if t.rows * t.cols <= 16]
    best = next((i for i, t in enumerate(usable) if suits(t)), None)
    if best is None:
        best = next(i for i, t in enumerate(usable) if t.m == usable[-1].m)
    ranked = sorted(usable, key=lambda tiling: abs(usable.index(tiling) - best - 0.1))

    # A long sum with few results leaves most of the device idle unless workgroups share it.
    split = []
    for tiling in ranked[:2] if product.k >= 4 * max(product.m, product.n) else ():
        steps = ceil_div(product.k, tiling.k)
        splits = min(2 * limits.cores // tiling.tiles(product), steps // 2)
        if splits > 1:
            split.append(replace(tiling, splits=splits))
    if split and ceil_div(product.k, ranked[0].k) > 16:
        return [split[0], *ranked[:2], *split[1:], *ranked[2:]]
    return [*ranked[:2], *split, *ranked[2:]]
