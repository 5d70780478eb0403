"""Lowering: traces a candidate into kernel IR, and checks that it fits the device.

    Candidate("rows-32", steps=(Part(threads=256, workgroups=8, emit=...),))
    LoweredCandidate("rows-32", work=(KernelBody: load, add, shuffle_xor, store, ...))

A part that is too large for one grid or one binding becomes several kernel bodies. On a device
without 64-bit integers, each body is then legalized.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from polytape._base.dtypes import Spec
from polytape._base.errors import CompileError, UnsupportedError
from polytape._base.symbolic.guards import Guards, NeedsValue
from polytape._base.symbolic.sizes import hint, is_static
from polytape._compiler.fusion.order import Task
from polytape._compiler.memory.arenas import padded
from polytape._device_spec import DeviceSpec
from polytape._kernel import ir
from polytape._kernel.builder import WORKGROUP, Builder
from polytape._kernel.index import Index
from polytape._kernel.legalize import EMULATED_DTYPES, expand_wide_integers
from polytape._kernel.memory import Memory
from polytape._kernel.printer import Source
from polytape._tape.graph import Graph
from polytape._templates.candidate import Call, Candidate, CostModel, Part
from polytape._templates.gemm.library import Gemm

_MAX_BODIES_PER_PART = 4096
_LAUNCH_SCALARS = 2  # The extent of the grid, and the first workgroup.


@dataclass(frozen=True, eq=False)
class Step:
    """One kernel body or library call of a task.

    Attributes:
        buffers: The buffer id of each value of the task's body, and of each scratch tensor.
        reads: The buffer ids that it reads.
        writes: The buffer ids that it writes.
    """

    task: Task
    candidate: LoweredCandidate
    work: ir.KernelBody | Call
    buffers: dict[int, int]
    reads: frozenset[int]
    writes: frozenset[int]


@dataclass(frozen=True, eq=False)
class LoweredCandidate:
    """A traced candidate that fits the device. All tasks with equal bodies share one.

    Attributes:
        work: Its kernel bodies and library calls, in order.
        specs: The types of the body's values, followed by those of the scratch tensors.
        pointwise: It is one elementwise kernel.
        may_alias: Each thread reads an element before it writes the same index, so an output may
            take an input's buffer.
        guards: For a body with dynamic sizes, the conditions under which it is right.
    """

    name: str
    work: tuple[ir.KernelBody | Call, ...]
    specs: tuple[Spec, ...]
    pointwise: bool
    may_alias: bool
    guards: Guards | None = None
    cost_model: CostModel | None = None

    @property
    def versions(self) -> Sequence[LoweredCandidate]:
        return [self]

    def steps(self, task: Task, buffers: list[Spec]) -> list[Step]:
        """Return the steps for one task, and append the buffers of its scratch to `buffers`."""
        ports = (*task.body.inputs, *task.body.outputs)
        ids = dict(zip(ports, (*task.inputs, *task.outputs), strict=True))
        steps = []
        for work in self.work:
            reads, writes = accessed_values(work)
            for value in (*reads, *writes):
                if value not in ids:
                    ids[value] = len(buffers)
                    buffers.append(self.specs[value])
            read_ids, written_ids = (
                frozenset(map(ids.__getitem__, reads)),
                map(ids.__getitem__, writes),
            )
            steps.append(Step(task, self, work, ids, read_ids, frozenset(written_ids)))
        return steps


@dataclass(frozen=True, eq=False)
class VersionedCandidate(LoweredCandidate):
    """The versions of a dynamic task. A plan has the steps of all, and a run takes those of one."""

    parts: tuple[LoweredCandidate, ...] = ()

    @staticmethod
    def of(versions: Sequence[LoweredCandidate]) -> VersionedCandidate:
        name = " or ".join(dict.fromkeys(version.name for version in versions))
        may_alias = all(version.may_alias for version in versions)
        return VersionedCandidate(name, (), (), False, may_alias, parts=tuple(versions))

    @property
    def versions(self) -> Sequence[LoweredCandidate]:
        return self.parts

    def steps(self, task: Task, buffers: list[Spec]) -> list[Step]:
        return [step for version in self.parts for step in version.steps(task, buffers)]


def accessed_values(work: ir.KernelBody | Call) -> tuple[list[int], list[int]]:
    """Return the values and scratch tensors that the work reads, and those that it writes."""
    if isinstance(work, Call):
        return list(dict.fromkeys(work.reads)), list(work.writes)
    accesses = work.accesses.items()
    return [v for v, x in accesses if x.reads], [v for v, x in accesses if x.writes]


def lower(
    body: Graph, candidate: Candidate, spec: DeviceSpec, *, any_size: bool = False
) -> LoweredCandidate:
    """Trace the candidate, or raise a CompileError that names the limit which it exceeds."""
    specs = (*body.values, *candidate.scratch)
    _check_dtypes(specs, spec.dtypes | EMULATED_DTYPES)
    only = candidate.steps[0] if len(candidate.steps) == 1 else None
    pointwise = isinstance(only, Part) and only.pointwise
    may_alias = isinstance(only, Part) and (only.pointwise or only.by_rows)

    work: list[ir.KernelBody | Call] = []
    memory = [Memory(value, x.dtype, x.size) for value, x in enumerate(specs)]
    for step in candidate.steps:
        if isinstance(step, Call):
            if body.variables and type(step.handle) not in (Gemm, Source):  # It may hold sizes.
                raise NeedsValue(variable.name for variable in body.variables)
            _check_call(step, specs, spec)
            work.append(step)
            continue
        for kernel in _trace(step, specs, memory, spec, any_size=any_size and pointwise):
            if not set(body.inputs).isdisjoint(accessed_values(kernel)[1]):
                raise CompileError(f"the kernel {candidate.name} writes to one of its operands")
            work.append(kernel)
    return LoweredCandidate(
        candidate.name, tuple(work), specs, pointwise, may_alias, cost_model=candidate.cost_model
    )


def bound_range(access: ir.Access, tensor: Spec, spec: DeviceSpec) -> tuple[int, int]:
    """Return the first byte and the size of the part of a tensor that a kernel has to bind."""
    start, end = 0, tensor.nbytes
    if end > spec.binding_bytes // 16 * 16:
        start = access.low * access.dtype.itemsize // spec.alignment * spec.alignment
        end = (access.high + 1) * access.dtype.itemsize
    return start, padded(end - start, max(16, 4 * access.dtype.itemsize))  # Whole vec4s.


def _trace(
    part: Part, specs: Sequence[Spec], memory: Sequence[Memory], spec: DeviceSpec, *, any_size: bool
) -> list[ir.KernelBody]:
    """Trace the part, and halve its range of workgroups until each range fits one launch."""
    kernels, pending = list[ir.KernelBody](), [(0, part.workgroups)]
    while pending:
        first, count = pending.pop()
        halves = []
        if is_static(count) and count > 1:
            halves = [(first + count // 2, count - count // 2), (first, count // 2)]
        if halves and spec.grid**2 < count <= spec.grid**2 * _MAX_BODIES_PER_PART // 2:
            pending += halves
            continue
        kernel = ir.KernelBody(part.threads, count)
        with Builder(kernel, any_size=any_size, fast_math=spec.fast_math).active():
            part.emit(memory, Index.symbol(WORKGROUP, count) + first)
        if any_size and len(kernel.arguments) + len(kernel.accesses) >= spec.scalars:
            return _trace(part, specs, memory, spec, any_size=False)
        if len(kernel.arguments) + _LAUNCH_SCALARS > spec.scalars and not is_static(
            kernel.arguments
        ):
            raise CompileError(f"the kernel needs more than {spec.scalars} run-time integers")
        if not spec.dtypes >= EMULATED_DTYPES:
            kernel = expand_wide_integers(kernel)
        _check_limits(kernel, spec)
        sizes = [bound_range(access, specs[v], spec)[1] for v, access in kernel.accesses.items()]
        # A two-dimensional grid has surplus workgroups, so its barriers would be inside a branch.
        bad_barriers = bool(kernel.locals) and not spec.branch_barriers and count > spec.grid
        if all(size <= spec.binding_bytes for size in sizes) and not bad_barriers:
            kernels.append(kernel)
        elif halves and len(kernels) < _MAX_BODIES_PER_PART:
            pending += halves
        else:
            raise CompileError(
                f"a workgroup reaches across {max(hint(sizes))} bytes of one tensor, "
                f"and a binding holds {spec.binding_bytes}"
            )
    return kernels


def _check_dtypes(specs: Sequence[Spec], supported: Container[str]) -> None:
    for dtype in dict.fromkeys(x.dtype for x in specs):
        if dtype.name not in supported:
            raise UnsupportedError(f"kernels have no {dtype} on this device")


def _check_call(call: Call, specs: Sequence[Spec], spec: DeviceSpec) -> None:
    tensors = [specs[value] for value in (*call.reads, *call.writes)]
    _check_dtypes(tensors, spec.dtypes)  # Only generated code can be legalized.
    if any(tensor.nbytes > spec.binding_bytes for tensor in tensors):
        raise CompileError(f"{call.name} needs a tensor that is larger than a binding")
    if call.workgroups > spec.grid:
        raise CompileError(f"{call.name} needs more workgroups than an axis of the grid has")


def _check_limits(kernel: ir.KernelBody, spec: DeviceSpec) -> None:
    for what, needed, limit in (
        ("threads in a workgroup", kernel.threads, spec.threads),
        ("bytes of workgroup memory", ir.local_bytes(kernel.locals), spec.local_bytes),
        ("bindings", len(kernel.accesses), spec.bindings),
        ("loop iterations", kernel.iterations, spec.iterations),
        ("workgroups", kernel.workgroups, min(spec.grid**2, 2**31 - 1)),
    ):
        if needed > limit:
            raise CompileError(f"the kernel needs {needed} {what}, and the device has {limit}")
