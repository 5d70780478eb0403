"""Traces a candidate's parts into routines that fit the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from polytape._base.dtypes import Spec
from polytape._base.errors import CompileError, UnsupportedError
from polytape._compiler.groups import Group
from polytape._device import Limits
from polytape._kernel import ir
from polytape._kernel.builder import WORKGROUP, Builder
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._tape.graph import Graph
from polytape._templates.candidate import Call, Candidate, Part

_MAX_PIECES = 4096


@dataclass(frozen=True, eq=False)
class Step:
    """A routine or a library call, with the place of each of its operands."""

    group: Group
    candidate: str
    work: ir.Routine | Call
    places: dict[int, int]
    reads: frozenset[int]
    writes: frozenset[int]
    pointwise: bool


@dataclass(frozen=True, eq=False)
class Lowered:
    """A candidate that is known to fit. `specs` covers the body's values and its scratch."""

    name: str
    work: tuple[ir.Routine | Call, ...]
    specs: tuple[Spec, ...]
    pointwise: bool
    in_place: bool

    def steps(self, group: Group, specs: list[Spec]) -> list[Step]:
        """The work for one group. What its steps pass on gets new places at the end of `specs`."""
        ports = (*group.body.inputs, *group.body.outputs)
        places = dict(zip(ports, (*group.inputs, *group.outputs), strict=True))
        steps = []
        for work in self.work:
            if isinstance(work, Call):
                reads, writes = list(work.reads), list(work.writes)
            else:
                reads = [value for value, access in work.accesses.items() if access.reads]
                writes = [value for value, access in work.accesses.items() if access.writes]
            for value in (*reads, *writes):
                if value not in places:
                    places[value] = len(specs)
                    specs.append(self.specs[value])
            read, written = (frozenset(places[v] for v in values) for values in (reads, writes))
            steps.append(Step(group, self.name, work, places, read, written, self.pointwise))
        return steps


def lower(body: Graph, candidate: Candidate, limits: Limits, *, any_size: bool = False) -> Lowered:
    """Raises a CompileError that names the limit which the candidate passes."""
    specs = (*body.values, *candidate.scratch)
    for dtype in dict.fromkeys(spec.dtype for spec in specs):
        if dtype.name not in limits.dtypes:
            raise UnsupportedError(f"kernels have no {dtype} on this device")
    pointwise = [isinstance(step, Part) and step.pointwise for step in candidate.steps] == [True]
    work: list[ir.Routine | Call] = []
    memory = [Memory(value, spec.dtype, spec.size) for value, spec in enumerate(specs)]
    for step in candidate.steps:
        if isinstance(step, Call):
            if any(specs[v].nbytes > limits.binding_bytes for v in (*step.reads, *step.writes)):
                raise CompileError(f"{step.name} needs a tensor that is larger than a binding")
            if step.workgroups > limits.grid:
                raise CompileError(
                    f"{step.name} needs more workgroups than an axis of the grid has"
                )
            work.append(step)
        else:
            work += _pieces(step, specs, memory, limits, any_size=any_size and pointwise)
    inputs = set(body.inputs)
    for routine in work:
        if isinstance(routine, ir.Routine) and any(
            access.writes and value in inputs for value, access in routine.accesses.items()
        ):
            raise CompileError(f"the kernel {candidate.name} writes to one of its operands")
    by_rows = [isinstance(step, Part) and step.by_rows for step in candidate.steps] == [True]
    return Lowered(candidate.name, tuple(work), specs, pointwise, pointwise or by_rows)


def window(access: ir.Access, spec: Spec, limits: Limits) -> tuple[int, int]:
    """The first byte and the size of the part of a tensor that has to be bound."""
    start, end = 0, spec.nbytes
    if padded(end) > limits.binding_bytes:
        start = access.low * access.dtype.itemsize // limits.alignment * limits.alignment
        end = (access.high + 1) * access.dtype.itemsize
    # Whole vectors of four, of any dtype.
    return start, padded(end - start, max(16, 4 * access.dtype.itemsize))


def padded(size: int, multiple: int = 16) -> int:
    return size + -size % multiple


def _pieces(
    part: Part, specs: Sequence[Spec], memory: Sequence[Memory], limits: Limits, *, any_size: bool
) -> list[ir.Routine]:
    """The part as one routine or, if a tensor passes a binding or the work the grid, as several."""
    pieces, pending = list[ir.Routine](), [(0, part.workgroups)]
    while pending:
        first, count = pending.pop()
        halves = [(first + count // 2, count - count // 2), (first, count // 2)]
        if limits.grid**2 < count <= limits.grid**2 * _MAX_PIECES // 2:
            pending += halves
            continue
        routine = ir.Routine(part.threads, count)
        with Builder(routine, any_size=any_size).active():
            part.emit(memory, Index.symbol(WORKGROUP, count) + first)
        if any_size and len(routine.arguments) + len(routine.accesses) >= limits.scalars:
            return _pieces(part, specs, memory, limits, any_size=False)
        _check(routine, limits)
        sizes = [window(access, specs[v], limits)[1] for v, access in routine.accesses.items()]
        # A grid of two axes has spare workgroups, which takes a branch around the whole kernel.
        folds = count > limits.grid and bool(routine.locals) and not limits.branch_barriers
        if max(sizes, default=0) <= limits.binding_bytes and not folds:
            pieces.append(routine)
        elif count > 1 and len(pieces) < _MAX_PIECES:
            pending += halves
        else:
            raise CompileError(
                f"a workgroup reaches across {max(sizes)} bytes of one tensor, "
                f"and a binding holds {limits.binding_bytes}"
            )
    return pieces


def _check(routine: ir.Routine, limits: Limits) -> None:
    for what, needed, limit in (
        ("threads in a workgroup", routine.threads, limits.threads),
        ("bytes of workgroup memory", ir.local_bytes(routine.locals), limits.local_bytes),
        ("bindings", len(routine.accesses), limits.bindings),
        ("loop iterations", routine.iterations, limits.iterations),
        ("workgroups", routine.workgroups, min(limits.grid**2, 2**31 - 1)),
    ):
        if needed > limit:
            raise CompileError(f"the kernel needs {needed} {what}, and the device has {limit}")
