"""Ranks a product's tilings by a model of a GPU, so that the first is good without tuning."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from polytape._device import Limits
from polytape._templates.candidate import ceil_div
from polytape._templates.product import Product
from polytape._templates.tiled import Tiling

# Of the 128 by 128 ones, the first does well through every API, the second best in C, and the
# third best in WGSL.
SCALAR = (
    Tiling(128, 128, 16, rows=8, cols=8),
    Tiling(128, 128, 16, rows=16, cols=8),
    Tiling(128, 128, 32, rows=8, cols=8),
    Tiling(128, 64, 16, rows=8, cols=8),
    Tiling(64, 128, 16, rows=8, cols=8),
    Tiling(32, 128, 16, rows=8, cols=4),
    Tiling(64, 64, 16),
    Tiling(64, 64, 32, rows=8, cols=4, slices=2),
    Tiling(64, 32, 32, rows=8, cols=4, slices=4),
    Tiling(32, 32, 64, slices=4),
    Tiling(16, 16, 128, slices=16),
    Tiling(16, 16, 64, slices=16),
)
# For tensor cores, `rows` by `cols` is the block of a subgroup.
FRAGMENTS = tuple(
    Tiling(m, n, k, rows, cols, slices, team=32)
    for m, n, k, rows, cols, slices in (
        (128, 128, 32, 64, 32, 1),
        (64, 128, 32, 32, 32, 1),
        (64, 64, 64, 32, 32, 2),
        (64, 32, 128, 32, 32, 4),
        (32, 32, 128, 32, 16, 4),
        (32, 16, 256, 32, 16, 8),
        (16, 16, 256, 16, 16, 8),
    )
)

# In clock cycles. These and the factors below are fitted to an H100, to within about 40%.
_STEP = 280
_START = 700
_LAUNCH = 3000
_BYTES_A_CYCLE = 17  # For each core, from the last cache.
_REGISTERS = 65536


def ranked(product: Product, tilings: Iterable[Tiling], limits: Limits) -> list[Tiling]:
    """Each tiling with the number of splits that suits it best, the quickest first."""
    gathers = [not factor.comes_in_fours for factor in (product.a, product.b)]
    found = []
    for tiling in tilings:
        steps, tiles = ceil_div(product.k, tiling.k), tiling.tiles(product)
        counts = {max(min(n * limits.cores // tiles, steps), 1) for n in (0, 1, 2, 3, 4)}
        options = [replace(tiling, splits=ceil_div(steps, ceil_div(steps, n))) for n in counts]
        found.append(min((_cycles(product, x, gathers, limits), x.splits, x) for x in {*options}))
    return [tiling for *_, tiling in sorted(found, key=lambda entry: entry[0])]


def _cycles(product: Product, t: Tiling, gathers: list[bool], limits: Limits) -> float:
    steps = ceil_div(product.k, t.k * t.splits)
    turns = ceil_div(t.tiles(product) * t.splits, limits.cores)
    reloads = 1 / t.rows + 1 / t.cols  # From workgroup memory, for each multiplication.
    each = 1 / 1024 + reloads / 64 if t.team > 1 else (1 + 1.3 * reloads) / 128
    costs = (0.015 * product.dtype.itemsize + 0.1 * gathered for gathered in gathers)
    loading = t.k * sum(n * cost for n, cost in zip((t.m, t.n), costs, strict=True))
    registers = t.threads * (50 + 1.25 * t.rows * t.cols / t.team)
    together = min(turns, max(int(_REGISTERS // registers), 1))
    step = (t.m * t.n * t.k * each + loading) * (together + 24 / t.threads) + _STEP
    storing = t.m * t.n * (0.045 * t.slices + 0.06) * together + _START
    total = turns / together * (steps * step + storing)
    if t.splits > 1:
        partials = 8 * t.splits * product.batch * product.m * product.n
        total += _LAUNCH + partials / (_BYTES_A_CYCLE * limits.cores)
    return total
