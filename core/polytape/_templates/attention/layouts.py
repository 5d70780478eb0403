"""Chooses the tile sizes of the tiled attention kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from polytape._base.dtypes import is_half
from polytape._base.symbolic.bounds import minimum
from polytape._base.symbolic.sizes import hint, is_static
from polytape._device_spec import DeviceSpec, MatrixUnit
from polytape._templates.attention.problem import Attention
from polytape._templates.candidate import ceil_div, floor_power_of_two, modest_local_bytes
from polytape._templates.tiles.mma import STEP, tile_units
from polytape._templates.tiles.rows import RowLayout
from polytape._templates.tiles.scalar_rows import ScalarLayout
from polytape._templates.tiles.unit_rows import UnitLayout, padded

MAX_DEPTH = 256
_MIN_UNIT_QUERIES, _MIN_SCALAR_QUERIES = 4, 32
_LAUNCH_SCORES = 40_000  # A core computes about so many in the time that a launch takes.
_OTHER_REGISTERS = 36  # For addresses, statistics and temporaries.
# The threads, the lanes that share a row, and the rows of a thread.
_SCALAR = ((256, 8, 4), (128, 8, 4), (64, 8, 4), (64, 8, 2), (64, 4, 1))


def forward(problem: Attention, spec: DeviceSpec) -> list[RowLayout]:
    if max(problem.depth, problem.width) > MAX_DEPTH:
        return []
    resident, streamed = [problem.depth], [problem.depth, problem.width]
    # A block that divides the keys evenly wastes the least.
    queries, keys = hint((problem.queries, problem.keys))
    step = STEP if is_static(problem.keys) else 2 * STEP  # Dynamic lengths then need fewer kernels.
    blocks = [step * ceil_div(keys, step * ceil_div(keys, n)) for n in (64, 128)]
    fitted = (
        _fitted(problem, UnitLayout(unit, spec, *shape, block), resident, [problem.width], 1)
        for unit in (_units(problem, spec) if queries >= _MIN_UNIT_QUERIES else ())
        for block in blocks
        for shape in _team_shapes(unit, queries)
    )
    on_units = {str(layout): layout for layout in fitted if layout is not None}
    if on_units:
        ranked = sorted(on_units.values(), key=lambda layout: hint(relative_time(problem, layout)))
        return [*ranked[:3]]
    if spec.cpu or queries < _MIN_SCALAR_QUERIES:
        return []
    return [*_scalar(problem, spec, resident, streamed, problem.width)[:2]]


def relative_time(problem: Attention, layout: UnitLayout) -> float:
    """Count the padded scores. A core with few threads has to wait for each phase of a step."""
    heads, queries, keys = problem.heads, problem.queries, problem.keys
    tiles, steps = ceil_div(queries, layout.rows), ceil_div(keys, layout.block)
    per_core = ceil_div(heads * tiles, layout.spec.cores)
    threads = layout.threads * minimum(per_core, layout.occupancy)
    step = layout.rows * (layout.block + STEP) * (1 + 4 / layout.team_rows + layout.teams / 32)
    return _LAUNCH_SCORES + per_core * steps * step * (1 + 128 / threads)


def backward(problem: Attention, spec: DeviceSpec) -> list[tuple[RowLayout, RowLayout, bool]]:
    """Return the layouts for queries and for keys, and whether one kernel has both dK and dV."""
    if max(problem.depth, problem.width) > MAX_DEPTH:
        return []
    both = [problem.depth, problem.width]
    is_together = sum(map(padded, both)) <= MAX_DEPTH
    accumulated = both if is_together else [max(both)]
    found: dict[str, tuple[RowLayout, RowLayout, bool]] = {}
    for unit in _units(problem, spec):
        for shape in _team_shapes(unit, hint(problem.queries)):
            layout = UnitLayout(unit, spec, *shape, 64)
            by_queries = _fitted(problem, layout, both, [problem.depth], 2)
            by_keys = _fitted(problem, layout, both, accumulated, 2)
            if by_queries and by_keys:
                found.setdefault(str(by_queries), (by_queries, by_keys, is_together))
    if not found and not spec.cpu:
        for scalar in _scalar(problem, spec, both, both, sum(accumulated))[:2]:
            found[str(scalar)] = scalar, scalar, is_together
    single = ScalarLayout(spec, problem.dtype, min(floor_power_of_two(spec.threads), 32), 1, 1)
    return [*list(found.values())[:2], (single, single, is_together)]


def _units(problem: Attention, spec: DeviceSpec) -> list[MatrixUnit]:
    dtype = problem.body.values[problem.body.outputs[0]].dtype
    return tile_units(spec, dtype)[:1] if is_half(dtype) else []


def _team_shapes(unit: MatrixUnit, rows: int) -> list[tuple[int, int]]:
    """Return the numbers of teams, and the rows of each, that are worth trying."""
    shapes = [(1, 64), (2, 64)] if unit.asynchronous else [(4, 32), (4, 16), (2, 16)]
    return [shape for shape in shapes if shape[0] * shape[1] <= max(rows + 63, 64)]


def _fitted(
    problem: Attention,
    layout: UnitLayout,
    resident: Sequence[int],
    accumulated: Sequence[int],
    products: int,
) -> UnitLayout | None:
    """Shrink a layout's block until it fits the device, and set its occupancy."""
    spec, share = layout.spec, layout.team_rows / layout.unit.threads
    kept, streamed = sum(map(padded, resident)), padded(problem.depth) + padded(problem.width)
    streamed += layout.rows if problem.stages_mask else 0
    for block in (x for x in (layout.block, 64, 32, 16) if x <= layout.block):
        # An assembler has been seen to overwrite the registers of a loop-invariant operand of an
        # asynchronous multiplication, so that operand stays in its tile.
        for in_registers in (False,) if layout.unit.asynchronous else (True, False):
            values = sum(map(padded, accumulated)) + (products + 0.5) * block
            registers = share * (values + (kept / 2 if in_registers else 0)) + _OTHER_REGISTERS
            stage, rows = 2 * block * streamed + 1024 * (products - 1), 2 * layout.rows * kept
            local_bytes = stage + (max(stage, rows) if in_registers else stage + rows)
            fits = registers <= spec.costs.thread_registers and local_bytes <= spec.local_bytes
            if fits and layout.threads <= spec.threads:
                by_registers = int(spec.costs.registers // (registers * layout.threads))
                by_memory = spec.costs.local_bytes // (local_bytes + 1024)
                occupancy = max(min(by_registers, by_memory, 512 // layout.threads), 1)
                return replace(layout, block=block, in_registers=in_registers, occupancy=occupancy)
    return None


def _scalar(
    problem: Attention,
    spec: DeviceSpec,
    resident: Sequence[int],
    streamed: Sequence[int],
    accumulated: int,
) -> list[ScalarLayout]:
    """Return the layouts that fit the device. Each stages its own rows if there is room."""
    found = []
    for threads, lanes, rows in _SCALAR:
        layout = ScalarLayout(spec, problem.dtype, threads, lanes, rows, stages_resident=True)
        if layout.local_bytes(resident, streamed) > modest_local_bytes(spec):
            layout = replace(layout, stages_resident=False)
        values = rows * (accumulated / lanes + 4 * len(resident)) * problem.dtype.itemsize / 4
        if (
            threads <= spec.threads
            and layout.rows < 2 * max(hint(problem.queries), 32)
            and values + spec.costs.gemm.base_registers <= spec.costs.thread_registers
            and layout.local_bytes(resident, streamed) <= modest_local_bytes(spec)
        ):
            found.append(layout)
    return found
