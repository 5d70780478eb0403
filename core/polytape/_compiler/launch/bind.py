"""Binding and printing: gives a batch's buffers their slots, and prints the kernel's source.

Batch: a step that reads the buffers 3 and 7 and writes 9
Dispatch(Source("add_1f3c", "..."), regions=(buffer 3, buffer 7, buffer 9), grid=(4, 1))
"""

from __future__ import annotations

import math
from collections.abc import Container, Hashable, Sequence
from contextlib import nullcontext

from polytape._base.dtypes import Spec
from polytape._base.symbolic.bounds import maximum
from polytape._base.symbolic.sizes import hint, is_static
from polytape._compiler.launch.batching import Batch
from polytape._compiler.launch.lower import Step, bound_range
from polytape._compiler.launch.plan import Dispatch, LibraryCall, Region, SlabOffset, Split
from polytape._compiler.memory.arenas import padded
from polytape._compiler.memory.slabs import Slabs
from polytape._compiler.target import Target
from polytape._device_spec import DeviceSpec
from polytape._kernel import ir
from polytape._kernel.printer import Source
from polytape._templates.candidate import Call, ceil_div

_LONG_GRID = 1 << 22


def bind(
    batch: Batch,
    slabs: Slabs,
    target: Target,
    written: Container[int],
    printed: dict[Hashable, Source] | None = None,
) -> Dispatch:
    """Return the batch's launch, or raise a CompileError if the dialect cannot express it.

    `written` holds the buffers that the replay writes up to and including this launch. The kernel
    may load any other buffer before the launches ahead of it have finished. `printed` keeps the
    sources of earlier calls, so that a kernel which each layer repeats is printed once.
    """
    guards = batch.steps[0].candidate.guards
    with nullcontext() if guards is None else guards.active():
        return _bind(batch, slabs, target, written, {} if printed is None else printed)


def _bind(
    batch: Batch,
    slabs: Slabs,
    target: Target,
    written: Container[int],
    printed: dict[Hashable, Source],
) -> Dispatch:
    first, share = batch.steps[0], batch.share(target.spec)
    reads = frozenset[int]().union(*(step.reads for step in batch.steps))
    writes = frozenset(batch.writes)
    if isinstance(first.work, Call):
        call = first.work
        regions = tuple(
            Region(first.buffers[value], 0, padded(first.candidate.specs[value].nbytes))
            for value in (*call.reads, *call.writes)
        )
        code = (
            call.handle if isinstance(call.handle, Source) else LibraryCall(call.name, call.handle)
        )
        return Dispatch(code, regions, (), (call.workgroups, 1), reads, writes, share=share)

    arguments = _Arguments(slabs, batch.in_slab, target.spec)
    sections = tuple(arguments.add_step(step) for step in batch.steps)
    # A grid that is too long for one axis wraps onto a second, and the surplus workgroups exit.
    rows = _rows(batch, target.spec)
    extent = arguments.add_scalar(batch.workgroups) if rows != 1 else None
    split = None
    if not is_static(share):  # Whether it is too long will be known for each size.
        split = Split(batch.workgroups, 0)
    elif len(arguments.scalars) < target.spec.scalars:
        split = split_of(batch.workgroups, share, target.spec)
    first_workgroup = None if split is None else arguments.add_scalar(0)
    name = "__".join(list(dict.fromkeys(step.task.name for step in batch.steps))[:3])[:80]
    kernel = ir.Kernel(
        name,
        batch.bodies[0].threads,
        arguments.slots(written),
        len(arguments.scalars),
        batch.locals,
        sections,
        extent,
        batch.stage_starts,
        first_workgroup,
        late_trigger=hint(batch.workgroups) <= target.spec.cores
        and any(body.registers for body in batch.bodies),
    )
    source = _print(kernel, target, printed)
    grid = ceil_div(batch.workgroups, rows), rows
    regions, scalars = tuple(arguments.regions), tuple(arguments.scalars)
    return Dispatch(source, regions, scalars, grid, reads, writes, share=share, split=split)


def _print(kernel: ir.Kernel, target: Target, printed: dict[Hashable, Source]) -> Source:
    sections = tuple((x.body, tuple(x.bindings.items()), x.first_scalar) for x in kernel.sections)
    fields = vars(kernel) | {"sections": sections, "locals": tuple(kernel.locals.items())}
    key = tuple(fields.values())
    if key not in printed:
        printed[key] = target.dialect(kernel).source()
    return printed[key]


def _rows(batch: Batch, spec: DeviceSpec) -> int:
    """Return the grid's second axis. A dynamic grid is guarded to have none, where that will do."""
    if is_static(batch.workgroups):
        return ceil_div(batch.workgroups, spec.grid)
    is_roomy = spec.grid >= _LONG_GRID or (batch.locals and not spec.branch_barriers)
    if is_roomy and batch.workgroups <= spec.grid:
        return 1
    return maximum(ceil_div(batch.workgroups, spec.grid), 1)


def split_of(workgroups: int, share: float, spec: DeviceSpec) -> Split | None:
    """Divide a launch that is too long for one submission. Batching leaves such a step alone."""
    if share <= 1:
        return None
    # Fewer workgroups than cores would finish no sooner.
    waves = max(math.floor(workgroups / share / spec.cores), 1)
    step = min(waves * spec.cores, spec.grid)
    return Split(workgroups, step) if step < workgroups else None


class _Arguments:
    """Collects a kernel's slots and scalars, one step at a time."""

    def __init__(self, slabs: Slabs, in_slab: set[int], spec: DeviceSpec) -> None:
        self._slabs, self._in_slab, self._spec = slabs, in_slab, spec
        self.regions: list[Region] = []
        self.scalars: list[int | SlabOffset] = []
        self._accesses: list[list[ir.Access]] = []  # By slot.
        self._slots: dict[Hashable, int] = {}
        self._bindings: dict[int, ir.Binding] = {}  # By buffer.

    def add_scalar(self, value: int | SlabOffset) -> int:
        self.scalars.append(value)
        return len(self.scalars) - 1

    def add_step(self, step: Step) -> ir.Section:
        assert isinstance(step.work, ir.KernelBody)
        first_scalar = len(self.scalars)
        self.scalars += step.work.arguments
        bindings = {}
        for value, access in step.work.accesses.items():
            buffer = step.buffers[value]
            if buffer not in self._bindings:
                self._bindings[buffer] = self._add_buffer(
                    buffer, step.candidate.specs[value], access
                )
            bindings[value] = self._bindings[buffer]
            self._accesses[bindings[value].slot].append(access)
        return ir.Section(step.work, bindings, first_scalar)

    def slots(self, written: Container[int]) -> tuple[ir.Slot, ...]:
        changing = {binding.slot for buffer, binding in self._bindings.items() if buffer in written}
        return tuple(_slot(x, read_only=i not in changing) for i, x in enumerate(self._accesses))

    def _add_buffer(self, buffer: int, spec: Spec, access: ir.Access) -> ir.Binding:
        itemsize, offset = access.dtype.itemsize, None
        region = Region(buffer, *bound_range(access, spec, self._spec))
        if buffer in self._in_slab:
            region, offset = Region(buffer), self.add_scalar(SlabOffset(buffer, itemsize))
        elif region.start:
            offset = self.add_scalar(-region.start // itemsize)
        key = self._slabs.binding_key(buffer, self._in_slab)
        if key not in self._slots:
            self._slots[key] = len(self.regions)
            self.regions.append(region)
            self._accesses.append([])
        return ir.Binding(self._slots[key], offset)


def _slot(accesses: Sequence[ir.Access], *, read_only: bool) -> ir.Slot:
    reads = frozenset(width for access in accesses for width in access.reads)
    writes = frozenset(width for access in accesses for width in access.writes)
    return ir.Slot(accesses[0].dtype, reads, writes, read_only)
