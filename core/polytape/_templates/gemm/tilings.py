"""Lists the GEMM tilings, and ranks them by a cost model so that the first is good untuned."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from polytape._base.symbolic.bounds import minimum
from polytape._device_spec import DeviceSpec, MatrixUnit
from polytape._templates.candidate import ceil_div
from polytape._templates.gemm.problem import Matmul
from polytape._templates.gemm.tiled import Tiling

# Of the three 128 by 128 tilings, the first does well in every language, the second is best in C,
# and the third is best in WGSL.
_SCALAR = (
    Tiling(128, 128, 16, rows=8, cols=8),
    Tiling(128, 128, 16, rows=16, cols=8),
    Tiling(128, 128, 32, rows=8, cols=8),
    Tiling(128, 192, 16, rows=8, cols=12),
    Tiling(128, 192, 32, rows=8, cols=12),
    Tiling(128, 96, 16, rows=8, cols=12),
    Tiling(128, 96, 32, rows=8, cols=12),
    Tiling(128, 64, 16, rows=8, cols=8),
    Tiling(64, 128, 16, rows=8, cols=8),
    Tiling(32, 128, 16, rows=8, cols=4),
    Tiling(64, 64, 16),
    Tiling(64, 64, 32, rows=8, cols=4, slices=2),
    Tiling(64, 32, 32, rows=8, cols=4, slices=4),
    Tiling(32, 32, 64, slices=4),
    Tiling(16, 128, 32, rows=8, cols=4, slices=4),
    Tiling(16, 64, 64, rows=8, cols=4, slices=8),
    Tiling(16, 16, 128, slices=16),
    Tiling(16, 16, 64, slices=16),
)
# For devices that lack the threads, the registers or the workgroup memory for many of those.
_SMALL = (
    Tiling(64, 32, 16),
    Tiling(32, 32, 32, slices=2),
    Tiling(32, 32, 16),
    Tiling(16, 16, 32, slices=4),
    Tiling(16, 16, 16),
)
# Here `rows` by `cols` is the block of a whole subgroup.
_MATRIX_UNIT = (
    Tiling(128, 128, 32, rows=64, cols=32),
    Tiling(64, 128, 32, rows=32, cols=32),
    Tiling(64, 64, 64, rows=32, cols=32, slices=2),
    Tiling(64, 32, 128, rows=32, cols=32, slices=4),
    Tiling(32, 32, 128, rows=32, cols=16, slices=4),
    Tiling(32, 16, 256, rows=32, cols=16, slices=8),
    Tiling(16, 16, 256, rows=16, cols=16, slices=8),
)


def scalar(spec: DeviceSpec) -> list[Tiling]:
    """Return the tilings in which each thread computes a block of its own."""
    is_small = spec.threads < 256 or spec.local_bytes <= 16384 or spec.costs.thread_registers < 128
    return [*_SCALAR, *_SMALL] if is_small else [*_SCALAR]


def for_matrix_unit(unit: MatrixUnit) -> list[Tiling]:
    """Return the tilings in which the unit's threads compute each block together."""
    return [replace(tiling, team=unit.threads) for tiling in _MATRIX_UNIT]


def ranked(matmul: Matmul, tilings: Iterable[Tiling], spec: DeviceSpec) -> list[Tiling]:
    """Give each tiling its best split-K factor, and sort them by estimated time.

    Those that would spill registers come last, since the estimate leaves spills out.
    """
    found = []
    for tiling in tilings:
        steps, tiles = ceil_div(matmul.k, tiling.k), tiling.tiles(matmul)
        # Try no split, and splits that give each core up to four workgroups.
        wanted = {max(min(waves * spec.cores // tiles, steps), 1) for waves in range(5)}
        # Round each factor down so that no split is empty.
        factors = sorted({ceil_div(steps, ceil_div(steps, splits)) for splits in wanted})
        options = [replace(tiling, splits=splits) for splits in factors]
        timed = [(cycles(matmul, option, spec), option) for option in options]
        found.append(min(timed, key=lambda entry: entry[0]))
    limit = spec.costs.thread_registers
    found.sort(key=lambda entry: (max(_registers(entry[1], spec), limit), entry[0]))
    return [tiling for _, tiling in found]


def _registers(tiling: Tiling, spec: DeviceSpec) -> float:
    """Estimate the registers that one thread needs."""
    costs, accumulators = spec.costs.gemm, tiling.rows * tiling.cols / tiling.team
    return costs.base_registers + costs.registers_per_accumulator * accumulators


def cycles(matmul: Matmul, tiling: Tiling, spec: DeviceSpec) -> float:
    """Estimate the kernel's time, in clock cycles. The sizes may be dynamic."""
    costs, results = spec.costs.gemm, tiling.m * tiling.n
    per_core = ceil_div(tiling.tiles(matmul) * tiling.splits, spec.cores)
    # The register file limits the occupancy: how many of a core's workgroups run at once.
    registers = tiling.threads * _registers(tiling, spec)
    occupancy = minimum(per_core, max(int(spec.costs.registers // registers), 1))

    local_loads = 1 / tiling.rows + 1 / tiling.cols  # For each multiply-add.
    if tiling.team > 1:
        fma = 1 / costs.matrix_fmas_per_cycle + local_loads / costs.matrix_loads_per_cycle
    else:
        fma = (1 + costs.local_load_fmas * local_loads) / costs.fmas_per_cycle

    def load(outer: int, is_vec4: bool) -> float:
        gather = 0 if is_vec4 else costs.gather_cycles
        return outer * (costs.load_cycles_per_byte * matmul.dtype.itemsize + gather)

    loads = load(tiling.m, matmul.a.loads_as_vec4) + load(tiling.n, matmul.b.loads_as_vec4)
    work = results * tiling.k * fma + tiling.k * loads
    step = work * (occupancy + costs.stall_threads / tiling.threads) + costs.step_cycles
    stores = results * (costs.slice_cycles * tiling.slices + costs.store_cycles)
    epilogue = stores * occupancy + costs.tile_cycles
    steps = ceil_div(matmul.k, tiling.k * tiling.splits)
    total = per_core / occupancy * (steps * step + epilogue)
    if tiling.splits > 1:
        # Each float32 partial sum is written once and read once.
        partial_bytes = 8 * tiling.splits * matmul.batch * matmul.m * matmul.n
        total += costs.launch_cycles + partial_bytes / (costs.cache_bytes_per_cycle * spec.cores)
    return total
