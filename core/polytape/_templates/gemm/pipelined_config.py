"""Lists the configurations of the pipelined GEMM, and ranks them by a cost model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from polytape._base.symbolic.bounds import minimum
from polytape._base.symbolic.sizes import real
from polytape._device_spec import DeviceSpec, MatrixUnit
from polytape._templates.candidate import ceil_div
from polytape._templates.gemm.problem import Matmul, Operand
from polytape._templates.tiles.mma import staging_bytes, tile_units
from polytape._templates.tiles.pipeline import local_bytes_at
from polytape._templates.tiles.specialized import BARRIER_BYTES, CONSUMERS

# The output tile, and the teams down and across it.
_SYNCHRONOUS = (
    (128, 128, 2, 2),
    (128, 128, 2, 4),
    (128, 96, 2, 2),
    (256, 64, 4, 1),
    (128, 64, 2, 2),
    (64, 128, 2, 2),
    (64, 64, 2, 2),
    (128, 32, 4, 1),
)
_ASYNCHRONOUS = ((128, 128, 2, 1), (128, 64, 2, 1), (64, 128, 1, 1), (64, 64, 1, 1))
# With one team down the tile, the consumers alternate.
_SPECIALIZED = (
    *((128, n, 2, 1) for n in (256, 192, 128, 96, 64, 32)),
    *((256, n, 2, 1) for n in (192, 128, 96, 64)),
    *((128, n, 1, 1) for n in (192, 128, 96, 64, 32)),
    *((64, n, 1, 1) for n in (256, 192, 128, 64, 32)),
)
_MAX_STAGES = 8
_CORE_REGISTERS = 504  # Of one thread from each team of a warp-specialized kernel.


_CLOCK_HZ = 1.75e9


@dataclass(frozen=True)
class _Costs:
    """The coefficients of `cycles`, which are fitted to measured times of about twenty shapes."""

    asynchronous_speedup: float = 1.9
    cache_bytes_per_cycle: float = 64
    narrow_panel: float = 1.5
    computed_cycles: float = 0.08
    decoding_cycles: float = 0.06
    store_ops: float = 10
    lone_epilogue: float = 1.9
    step_latency: float = 650
    tile_latency: float = 500


_COSTS = _Costs()


@dataclass(frozen=True)
class Config:
    """How one kernel divides the work.

    Attributes:
        m: The rows of a workgroup's output tile.
        n: The columns of that tile.
        down: The teams that divide the rows.
        across: The teams that divide the columns.
        specialized: Whether the kernel is warp-specialized and persistent.
        k: How far one step advances along K.
        stages: The steps whose tiles workgroup memory holds at once.
        occupancy: The workgroups that share a core.
        splits: The split-K factor.
    """

    unit: MatrixUnit
    m: int
    n: int
    down: int
    across: int
    specialized: bool
    k: int = 64
    stages: int = 2
    occupancy: int = 1
    splits: int = 1

    @property
    def consumer_threads(self) -> int:
        return self.unit.threads * (CONSUMERS if self.specialized else self.down * self.across)

    @property
    def threads(self) -> int:
        return self.consumer_threads + (self.unit.threads if self.specialized else 0)

    @property
    def team_block(self) -> tuple[int, int]:
        return self.m // self.down, self.n // self.across

    @property
    def accumulators(self) -> int:
        """The sums in each thread."""
        return self.m * self.n // (self.down * self.across * self.unit.threads)

    @property
    def stage_bytes(self) -> int:
        return 2 * (self.m + self.n) * self.k

    @property
    def staging_bytes(self) -> int:
        return staging_bytes(self.consumer_threads, self.team_block[1])

    @property
    def local_bytes(self) -> int:
        """The workgroup memory for tiles."""
        stages = self.stages * self.stage_bytes
        return stages + self.staging_bytes if self.specialized else max(stages, self.staging_bytes)

    def registers(self, *, is_all_bulk: bool) -> tuple[int, int]:
        """Return the registers of a producer's thread and of a consumer's."""
        consumer = 232 if is_all_bulk else max(self.accumulators + 32, 192)
        return _CORE_REGISTERS - CONSUMERS * consumer, consumer

    def tiles(self, matmul: Matmul) -> int:
        return matmul.batch * ceil_div(matmul.m, self.m) * ceil_div(matmul.n, self.n)

    def __str__(self) -> str:
        if self.specialized:
            name = f"{'pingpong' if self.down == 1 else 'cooperative'}-{self.m}x{self.n}"
        else:
            name = f"pipelined-{self.m}x{self.n}x{self.k}-{self.down}x{self.across}"
        return f"{name}-split" if self.splits > 1 else name


def ranked(matmul: Matmul, spec: DeviceSpec) -> list[tuple[float, Config]]:
    """Return the configurations that fit the device with their estimated cycles, fastest first."""
    found = []
    for config in _fitting(matmul, spec):
        steps, slots = ceil_div(matmul.k, config.k), spec.cores * config.occupancy
        wanted = {1, max(min(slots // config.tiles(matmul), steps), 1)}
        wanted.add(ceil_div(max(wanted), 2))
        # Round each factor down so that no split is empty.
        options = [replace(config, splits=ceil_div(steps, ceil_div(steps, n))) for n in wanted]
        timed = [(cycles(matmul, option, spec), option) for option in options]
        found.append(min(timed, key=lambda entry: entry[0]))
    return sorted(found, key=lambda entry: entry[0])


def _fitting(matmul: Matmul, spec: DeviceSpec) -> Iterator[Config]:
    for unit in tile_units(spec, matmul.dtype)[:1]:
        if unit.asynchronous and spec.bulk_copies:
            for sizes in _SPECIALIZED:
                config = Config(unit, *sizes, specialized=True)
                room = spec.local_bytes - config.staging_bytes - BARRIER_BYTES
                stages = min(room // config.stage_bytes, _MAX_STAGES)
                if stages >= 3 and config.threads <= spec.threads:
                    yield replace(config, stages=stages)
        for sizes in _ASYNCHRONOUS if unit.asynchronous else _SYNCHRONOUS:
            config = _with_stages(Config(unit, *sizes, specialized=False), matmul, spec)
            if config.local_bytes <= spec.local_bytes and config.threads <= spec.threads:
                yield config


def _with_stages(config: Config, matmul: Matmul, spec: DeviceSpec) -> Config:
    """Choose the step and the stages so that workgroup memory allows what the registers do."""
    registers = config.threads * (config.accumulators + (56 if config.unit.asynchronous else 64))
    occupancy = min(max(spec.costs.registers // registers, 1), 4)
    room = local_bytes_at(spec, occupancy)
    if matmul.k <= 32 or 3 * config.stage_bytes > room:
        config = replace(config, k=32)
    stages = max(min(room // config.stage_bytes, 4, ceil_div(matmul.k, config.k) + 1), 2)
    return replace(config, stages=stages, occupancy=occupancy)


def _copy_cycles(operand: Operand, outer: int, config: Config) -> float:
    """Estimate how long it takes to copy one K position of an operand's tile."""
    costs, matrix = _COSTS, operand.matrix
    cycles = 2 / costs.cache_bytes_per_cycle
    if not operand.inner_contiguous and outer % 64:
        cycles *= costs.narrow_panel
    if matrix.is_quantized:
        cycles = costs.decoding_cycles
    elif not matrix.is_copyable and not (config.specialized and matrix.strided):
        cycles = costs.computed_cycles * (1 if operand.loads_as_vec4 else 3)
        cycles *= 2 if config.specialized else 1
    return cycles * outer


def memory_cycles(matmul: Matmul, spec: DeviceSpec) -> float:
    """Return how long it takes to read the group's inputs and write its outputs once."""
    body = matmul.body
    nbytes = sum(body.values[value].nbytes for value in (*body.inputs, *body.outputs))
    return nbytes / spec.costs.bytes_per_second * _CLOCK_HZ


def roofline_cycles(matmul: Matmul, unit: MatrixUnit, spec: DeviceSpec) -> float:
    """Return the time of an ideal kernel on this unit, with its launch."""
    fmas = matmul.batch * matmul.m * matmul.n * matmul.k / _fmas_per_cycle(unit, spec) / spec.cores
    return max(fmas, memory_cycles(matmul, spec)) + spec.costs.gemm.launch_cycles


def _fmas_per_cycle(unit: MatrixUnit, spec: DeviceSpec) -> float:
    speedup = _COSTS.asynchronous_speedup if unit.asynchronous else 1
    return spec.costs.gemm.matrix_fmas_per_cycle * speedup


def cycles(matmul: Matmul, config: Config, spec: DeviceSpec) -> float:
    """Estimate the kernel's time, in clock cycles. The sizes may be dynamic."""
    costs, results = _COSTS, config.m * config.n
    per_core = ceil_div(config.tiles(matmul) * config.splits, spec.cores)
    steps = ceil_div(matmul.k, config.k * config.splits)
    rate = _fmas_per_cycle(config.unit, spec)
    copies = _copy_cycles(matmul.a, config.m, config) + _copy_cycles(matmul.b, config.n, config)
    step = config.k * (results**3 / rate**3 + copies**3) ** (1 / 3)
    epilogue = results * (costs.store_ops + matmul.epilogue_ops) / spec.costs.gemm.fmas_per_cycle
    if not config.specialized:
        # A core's workgroups hide each other's latencies.
        together = minimum(per_core, config.occupancy)
        latency = steps * costs.step_latency / (config.stages - 1) + costs.tile_latency
        total = per_core * (steps * step + epilogue / together + latency / together)
    elif config.down == 1:
        # One consumer issues an epilogue's instructions more slowly than two do.
        main, epilogue = steps * step, epilogue * costs.lone_epilogue + costs.tile_latency
        turns = ceil_div(per_core, 2)
        alternating = turns * (main + epilogue) + (1 - per_core % 2) * main
        total = real("max", per_core * main + epilogue, alternating)
    else:
        total = per_core * (steps * step + epilogue + costs.tile_latency)
    total = (total**4 + memory_cycles(matmul, spec) ** 4) ** (1 / 4)
    if config.splits > 1:
        gemm, partial_bytes = (
            spec.costs.gemm,
            8 * config.splits * matmul.batch * matmul.m * matmul.n,
        )
        total += gemm.launch_cycles + partial_bytes / (gemm.cache_bytes_per_cycle * spec.cores)
    return total + spec.costs.gemm.launch_cycles
