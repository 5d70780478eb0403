"""Describes a device as plain data, so that kernels can be planned for it without its driver."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from polytape._base.dtypes import NAMES
from polytape._base.errors import ArgumentError


@dataclass(frozen=True)
class FragmentLayout:
    """Says which thread of a matrix unit holds which element of a matrix, as a linear layout.

    Each bit of a thread's number, and each bit of an element's number within that thread,
    contributes a (row, column) offset. The position of an element is the sum of the offsets of
    the bits that are set. Two consecutive 16-bit elements share a register, the first in the low
    half.

    Attributes:
        threads: The offset for each bit of the thread's number, lowest bit first.
        elements: The offset for each bit of the element's number, lowest bit first.

    Example:
        >>> from polytape.plugin import FragmentLayout
        >>> layout = FragmentLayout(threads=((1, 0), (2, 0)), elements=((0, 1),))
        >>> layout.position(thread=3, element=1)
        (3, 1)
    """

    threads: tuple[tuple[int, int], ...]
    elements: tuple[tuple[int, int], ...]

    def position(self, thread: int, element: int) -> tuple[int, int]:
        """Return the row and the column of one of a thread's elements."""
        offsets = [offset for bit, offset in enumerate(self.threads) if thread >> bit & 1]
        offsets += [offset for bit, offset in enumerate(self.elements) if element >> bit & 1]
        return sum(row for row, _ in offsets), sum(column for _, column in offsets)


@dataclass(frozen=True)
class MatrixUnit:
    """A matrix multiply-accumulate instruction, `D = A @ B + C`, that threads execute together.

    Templates use a unit only if they know the layouts and can work with them.

    Attributes:
        op: The instruction's key in `Dialect.OPS`. Its format receives this thread's elements of
            D, its registers of A and of B as uint32, and its elements of C, in that order.
        shape: M, N and K. A is M by K, B is K by N, and C and D are M by N.
        dtype: The name of the dtype of A and B.
        accumulator: The name of the dtype of C and D.
        threads: How many consecutive threads execute the instruction together.
        layouts: The layouts of A, B and C, or None if the device keeps them opaque.
        asynchronous: The instruction reads B, and optionally A, from tiles in workgroup memory,
            runs in the background, and takes any multiple of N up to 256. Its `op` is then a key
            in `Dialect.INSTRUCTIONS`, and the layouts are those of each subgroup's rows.
    """

    op: str
    shape: tuple[int, int, int]
    dtype: str
    accumulator: str
    threads: int
    layouts: tuple[FragmentLayout, FragmentLayout, FragmentLayout] | None = None
    asynchronous: bool = False


@dataclass(frozen=True)
class GemmCosts:
    """The coefficients of the model that ranks GEMM tilings, in clock cycles of one core.

    The model only has to put a good tiling first for when autotuning is off. The defaults are
    round figures for a typical GPU; a backend can fit its own.

    Attributes:
        tile_cycles: The fixed cost of starting and finishing an output tile.
        step_cycles: The fixed cost of one step along K, mostly its barrier.
        launch_cycles: The cost of the second launch that split-K needs.
        cache_bytes_per_cycle: How fast a core reads and writes the partial sums of split-K.
        fmas_per_cycle: Scalar multiply-adds that a core completes in a cycle.
        local_load_fmas: The cost of a load from workgroup memory, in scalar multiply-adds.
        matrix_fmas_per_cycle: Multiply-adds that a core's matrix units complete in a cycle.
        matrix_loads_per_cycle: Elements that reach the matrix units from workgroup memory.
        load_cycles_per_byte: The cost of copying an operand into workgroup memory.
        gather_cycles: The extra cost of each operand element that cannot be loaded as a vec4.
        store_cycles: The cost of storing one element of the result.
        slice_cycles: The cost of adding one sliced-K partial sum to an element of the result.
        base_registers: Registers that a thread needs besides those for its accumulators.
        registers_per_accumulator: Registers that a thread needs for each accumulator.
        stall_threads: Exposed latency makes a step `stall_threads / threads` times longer.
    """

    tile_cycles: float = 1000
    step_cycles: float = 300
    launch_cycles: float = 3000
    cache_bytes_per_cycle: float = 16
    fmas_per_cycle: float = 128
    local_load_fmas: float = 1.5
    matrix_fmas_per_cycle: float = 1024
    matrix_loads_per_cycle: float = 64
    load_cycles_per_byte: float = 0.02
    gather_cycles: float = 0.1
    store_cycles: float = 0.05
    slice_cycles: float = 0.05
    base_registers: float = 50
    registers_per_accumulator: float = 1.25
    stall_threads: float = 32


@dataclass(frozen=True)
class Costs:
    """Estimates that guide the compiler's choices. They affect speed, never results.

    The defaults describe a data-center GPU, and `DeviceSpec.typical` has those of smaller ones.
    Where there is a watchdog, the throughputs decide how work is split, so err on the slow side.

    Attributes:
        launch_seconds: The gap on the device between two dependent kernels.
        binding_seconds: The host time that each binding adds to a launch. If it is not zero,
            small tensors share a binding wherever they can.
        bytes_per_second: The throughput of device memory.
        ops_per_second: The throughput of scalar arithmetic. A multiply-add counts once.
        registers: The number of 32-bit registers that the threads on one core share.
        gemm: The coefficients of the model that ranks GEMM tilings.
        thread_registers: The 32-bit registers that one thread can use before it spills to memory.
        local_bytes: The workgroup memory that the workgroups on one core share, if that is more
            than one of them can have.
    """

    launch_seconds: float = 1e-6
    binding_seconds: float = 0.0
    bytes_per_second: float = 4.2e12
    ops_per_second: float = 33.6e12
    registers: int = 65536
    gemm: GemmCosts = GemmCosts()
    thread_registers: int = 255
    local_bytes: int = 0


GpuClass = Literal["discrete", "unified", "integrated", "mobile"]

# The cores and the costs of each class. The throughputs are somewhat below the published peaks of a
# modest member, and the launch times are guesses. None of them is measured.
_GPU_CLASSES: dict[GpuClass, tuple[int, Costs]] = {
    "discrete": (
        48,
        Costs(
            launch_seconds=5e-6,
            bytes_per_second=192e9,
            ops_per_second=3e12,
            gemm=GemmCosts(launch_cycles=8000, fmas_per_cycle=64),
        ),
    ),
    "unified": (
        8,
        Costs(
            launch_seconds=5e-6,
            bytes_per_second=56e9,
            ops_per_second=1.1e12,
            gemm=GemmCosts(launch_cycles=6000, cache_bytes_per_cycle=8, base_registers=40),
            thread_registers=128,
        ),
    ),
    "integrated": (
        6,
        Costs(
            launch_seconds=10e-6,
            bytes_per_second=24e9,
            ops_per_second=0.18e12,
            gemm=GemmCosts(
                launch_cycles=10000, cache_bytes_per_cycle=4, fmas_per_cycle=64, base_registers=40
            ),
            thread_registers=128,
        ),
    ),
    "mobile": (
        4,
        Costs(
            launch_seconds=20e-6,
            bytes_per_second=8e9,
            ops_per_second=0.032e12,
            registers=32768,
            gemm=GemmCosts(
                launch_cycles=15000, cache_bytes_per_cycle=4, fmas_per_cycle=32, base_registers=30
            ),
            thread_registers=64,
        ),
    ),
}


@dataclass(frozen=True)
class DeviceSpec:
    """Everything that the compiler knows about a device: identity, limits, features and costs.

    Every kernel and allocation is checked against the limits before the driver sees it. Users
    meet the spec as `engine.limits`, and an op's template receives it as `limits`.

    Attributes:
        backend: The name of the backend.
        name: The name of the device.
        driver: The driver's version. It changes whenever compiled code may change.
        architecture: What the backend needs to choose a dialect and a compiler target. The core
            does not interpret it.
        threads: The most threads in a workgroup.
        local_bytes: The most workgroup (shared) memory that a kernel can use.
        grid: The most workgroups along one axis of a launch.
        bindings: The most buffer windows that a kernel can bind.
        scalars: The most run-time integers that a kernel can take.
        binding_bytes: The largest window.
        buffer_bytes: The largest allocation.
        alignment: The offset of a kernel's window is a multiple of this many bytes.
        transfer_alignment: `write`, `read` and `copy` accept offsets and sizes that are multiples
            of this many bytes. Zero means that they need `alignment`. A small value saves a
            `Buffer` some work on the host.
        iterations: The most loop iterations that a thread can run, summed over all of its loops.
        submission_seconds: The most estimated work for one launch or one submission, where a
            watchdog ends longer ones. Zero means that there is no watchdog.
        dtypes: The names of the dtypes that the dialect can compute with. If int64 and uint64 are
            missing, the compiler emulates them with pairs of words.
        fast_math: Whether the driver's compiler may reassociate float arithmetic and assume that
            there is no NaN. The compiler then passes computed operands through the op `keep`.
        cores: How many workgroups can run at once without sharing a processor.
        cpu: Whether the device is a CPU, where barriers are expensive and threads are few.
        subgroup: How many consecutive threads can exchange values by shuffles. More than 1 needs
            the op `shuffle_xor` in the dialect. The real subgroups may be larger, so give the
            smallest size if it varies.
        branch_barriers: Whether the workgroups of one kernel can reach different barriers.
        chain: How many kernel bodies one persistent kernel can hold. More than 0 needs
            `Dialect.PERSISTENT`.
        dependent_launch: Whether a kernel can start before the previous one has finished
            (programmatic dependent launch). It needs `Dialect.WAIT`.
        slow_compiler: Whether the driver takes seconds to compile a large kernel, in every process.
            GEMMs are then not unrolled, batches are small, and only `tune="full"` autotunes.
        matrix_units: The matrix instructions that the dialect can print.
        async_copies: Whether the dialect has the instructions that pipelined kernels need around a
            matrix unit: asynchronous 16-byte copies into workgroup memory, and fragment loads.
        bulk_copies: Whether it also has those of warp-specialized kernels: copies of whole tiles
            by tensor maps, barriers in workgroup memory, and register reallocation.
        libraries: The names of the libraries that the device can call.
        costs: Estimates of launch overhead and throughput.

    Example:
        >>> from polytape.plugin import DeviceSpec
        >>> spec = DeviceSpec(backend="mine", threads=1024, subgroup=32)
        >>> DeviceSpec.from_json(spec.to_json()) == spec
        True
    """

    backend: str = ""
    name: str = ""
    driver: str = ""
    architecture: str = ""

    threads: int = 256
    local_bytes: int = 16384
    grid: int = 65535
    bindings: int = 8
    scalars: int = 64
    binding_bytes: int = 2**62
    buffer_bytes: int = 2**62
    alignment: int = 256
    transfer_alignment: int = 0
    iterations: int = 2**62
    submission_seconds: float = 0.0
    dtypes: frozenset[str] = frozenset(NAMES)
    fast_math: bool = False

    cores: int = 32
    cpu: bool = False
    subgroup: int = 1
    branch_barriers: bool = True
    chain: int = 0
    dependent_launch: bool = False
    slow_compiler: bool = False
    matrix_units: tuple[MatrixUnit, ...] = ()
    async_copies: bool = False
    bulk_copies: bool = False
    libraries: tuple[str, ...] = ()

    costs: Costs = Costs()

    def __post_init__(self) -> None:
        for name, value in _checked_fields(DeviceSpec, vars(self), "spec").items():
            object.__setattr__(self, name, value)
        dtypes = {*self.dtypes}
        for unit in self.matrix_units:
            dtypes |= {unit.dtype, unit.accumulator}
        unknown = dtypes - set(NAMES)
        if unknown:
            raise ArgumentError(
                f"the spec names the unknown dtype {min(unknown)!r}; the dtypes are "
                f"{', '.join(NAMES)}"
            )
        _require(self.subgroup.bit_count() == 1, "spec.subgroup", "a power of two", self.subgroup)

    @staticmethod
    def typical(gpu_class: GpuClass, cores: int | None = None) -> DeviceSpec:
        """Return a spec with the `cores` and `costs` of a class of GPU, and the default limits.

        Args:
            gpu_class: "discrete" for a card with its own memory, "unified" for a large GPU that
                shares wide memory with the CPU, "integrated" for the graphics of an ordinary
                processor, or "mobile" for that of a phone or a single-board computer.
            cores: The number of cores, if the driver reports it. The throughputs scale with it.

        Example:
            >>> from polytape.plugin import DeviceSpec
            >>> DeviceSpec.typical("mobile", cores=8).costs.bytes_per_second
            16000000000.0
        """
        choices = f"one of {', '.join(_GPU_CLASSES)}"
        _require(gpu_class in _GPU_CLASSES, "gpu_class", choices, gpu_class)
        usual_cores, costs = _GPU_CLASSES[gpu_class]
        cores = usual_cores if cores is None else _parse(int, cores, "cores", positive=True)
        scaled = dataclasses.replace(
            costs,
            bytes_per_second=costs.bytes_per_second * cores / usual_cores,
            ops_per_second=costs.ops_per_second * cores / usual_cores,
        )
        return DeviceSpec(cores=cores, costs=scaled)

    def to_json(self) -> str:
        """Return the spec as JSON. The text is the same in every process."""
        return json.dumps(dataclasses.asdict(self), indent=2, default=sorted) + "\n"

    @staticmethod
    def from_json(text: str | bytes) -> DeviceSpec:
        """Read a spec that `to_json` wrote. Fields that are left out take their defaults.

        Raises:
            ArgumentError: The text is not JSON, or a field is unknown or has an invalid value.
        """
        try:
            data = json.loads(text)
        except (TypeError, ValueError, RecursionError) as error:
            raise ArgumentError(f"a device spec must be JSON text: {error}") from None
        return _parse(DeviceSpec, data, "spec")


# The compiler divides by these fields, or cannot make any kernel if they are zero.
_POSITIVE = {
    *("threads", "grid", "bindings", "binding_bytes", "buffer_bytes", "alignment", "iterations"),
    *("cores", "subgroup", "shape", "registers", "bytes_per_second", "ops_per_second"),
    *("cache_bytes_per_cycle", "fmas_per_cycle", "matrix_fmas_per_cycle"),
    *("matrix_loads_per_cycle", "base_registers", "thread_registers"),
}

_type_hints = functools.cache(typing.get_type_hints)


def _parse(hint: Any, data: Any, path: str, *, positive: bool = False) -> Any:
    """Check JSON data or a Python value, and convert it to the annotated type.

    `path` names the field in error messages.
    """
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        return None if data is None else _parse(arguments[0], data, path)
    if dataclasses.is_dataclass(hint):
        return hint(**_checked_fields(hint, vars(data) if type(data) is hint else data, path))  # type: ignore[operator]
    if origin in (tuple, frozenset):
        _require(isinstance(data, list | tuple | set | frozenset), path, "a list", data)
        if origin is frozenset or arguments[-1] is Ellipsis:
            arguments = arguments[:1] * len(data)
        _require(len(data) == len(arguments), path, f"a list of {len(arguments)} items", data)
        return origin(
            _parse(arguments[i], item, f"{path}[{i}]", positive=positive)
            for i, item in enumerate(data)
        )
    if hint is str:
        _require(isinstance(data, str), path, "a string", data)
    elif hint is bool:
        _require(isinstance(data, bool), path, "true or false", data)
    else:
        data = data.item() if isinstance(data, np.number) else data
        noun = "an integer" if hint is int else "a finite number"
        _require(type(data) in (int, hint) and abs(data) < math.inf, path, noun, data)
        if positive:
            _require(data > 0, path, "greater than 0", data)
        _require(data >= 0, path, "at least 0", data)
    return data


def _checked_fields(cls: Any, data: Any, path: str) -> dict[str, Any]:
    _require(isinstance(data, dict), path, "an object", data)
    hints = _type_hints(cls)
    if unknown := data.keys() - hints.keys():
        raise ArgumentError(
            f"{path} has the unknown field {min(unknown)!r}; its fields are {', '.join(hints)}"
        )
    for field in dataclasses.fields(cls):
        if field.default is dataclasses.MISSING and field.name not in data:
            raise ArgumentError(f"{path} lacks the required field {field.name!r}")
    values = {}
    for name, value in data.items():
        positive = name in _POSITIVE and cls is not FragmentLayout
        values[name] = _parse(hints[name], value, f"{path}.{name}", positive=positive)
    return values


def _require(holds: bool, path: str, expected: str, data: Any) -> None:
    if not holds:
        raise ArgumentError(
            f"{path} must be {expected}, but is {json.dumps(data, default=repr)[:80]}"
        )
