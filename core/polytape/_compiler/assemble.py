"""Makes a launch of a bundle: the kernel's source, and what to bind to it."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polytape._base.dtypes import Spec
from polytape._compiler.bundle import Bundle, Slabs, merged_locals
from polytape._compiler.lower import Step, padded, window
from polytape._compiler.target import Target
from polytape._device import Launch, Window
from polytape._kernel import ir
from polytape._kernel.printer import Source
from polytape._templates.candidate import Call, ceil_div


class Region(NamedTuple):
    """`size` bytes of a place from `start` on or, with no size, the whole slab that it is in."""

    place: int
    start: int = 0
    size: int | None = None


class OffsetOf(NamedTuple):
    """Where a place starts in its slab, in elements: known only once memory is given out."""

    place: int
    itemsize: int


class Address(NamedTuple):
    """Where a place is. `end` is the end of its slab, if it is in one."""

    buffer: Any
    offset: int
    end: int


@dataclass(frozen=True, eq=False)
class Dispatch:
    """A launch over places. `code` is a kernel's source or a library call."""

    code: Source | Call
    regions: tuple[Region, ...]
    scalars: tuple[int | OffsetOf, ...]
    grid: tuple[int, int]
    steps: tuple[Step, ...]

    @property
    def places(self) -> set[int]:
        return {place for step in self.steps for place in step.reads | step.writes}

    def link(self, kernels: dict[str, Any], address: Callable[[int], Address]) -> Launch:
        """The launch for the device, now that the places have addresses."""
        windows = []
        for place, start, size in self.regions:
            buffer, offset, end = address(place)
            windows.append(
                Window(buffer, 0, end) if size is None else Window(buffer, offset + start, size)
            )
        scalars = tuple(
            address(x.place).offset // x.itemsize if isinstance(x, OffsetOf) else x
            for x in self.scalars
        )
        kernel = self.code.handle if isinstance(self.code, Call) else kernels[self.code.name]
        return Launch(kernel, tuple(windows), scalars, self.grid)


def assemble(bundle: Bundle, slabs: Slabs, target: Target, written: Container[int]) -> Dispatch:
    """Raises a CompileError if the device's language cannot express the kernel.

    `written` has the places that the replay writes, up to and with this launch.
    """
    first, limits = bundle.steps[0], target.limits
    if isinstance(first.work, Call):
        places = [first.places[value] for value in (*first.work.reads, *first.work.writes)]
        regions = tuple(Region(place, 0, padded(slabs.specs[place].nbytes)) for place in places)
        code = first.work.handle if isinstance(first.work.handle, Source) else first.work
        return Dispatch(code, regions, (), (first.work.workgroups, 1), (first,))

    table = _Table(slabs, bundle.shared, target)
    sections = [table.section(step) for step in bundle.steps]
    routines = [section.routine for section in sections]
    workgroups = sum(routine.workgroups for routine in routines)
    rows, extent = ceil_div(workgroups, limits.grid), None
    if rows > 1:
        extent = table.scalar(workgroups)
    name = "__".join(list(dict.fromkeys(step.group.name for step in bundle.steps))[:3])[:80]
    kernel = ir.Kernel(
        name,
        routines[0].threads,
        table.slots(written),
        len(table.scalars),
        merged_locals(routines),
        tuple(sections),
        extent,
        bundle.starts,
    )
    grid = (ceil_div(workgroups, rows), rows)
    source = target.device.dialect(kernel).source()
    return Dispatch(source, tuple(table.regions), tuple(table.scalars), grid, tuple(bundle.steps))


class _Table:
    """Hands out a kernel's slots and scalars."""

    def __init__(self, slabs: Slabs, shared: set[int], target: Target) -> None:
        self._slabs, self._shared, self._limits = slabs, shared, target.limits
        self.regions: list[Region] = []
        self.scalars: list[int | OffsetOf] = []
        self._accesses: list[list[ir.Access]] = []
        self._slots: dict[Hashable, int] = {}
        self._bindings: dict[int, ir.Binding] = {}

    def scalar(self, value: int | OffsetOf) -> int:
        self.scalars.append(value)
        return len(self.scalars) - 1

    def section(self, step: Step) -> ir.Section:
        routine = step.work
        assert isinstance(routine, ir.Routine)
        first_scalar = len(self.scalars)
        self.scalars += routine.arguments
        bindings = {}
        for value, access in routine.accesses.items():
            place = step.places[value]
            if place not in self._bindings:
                self._bindings[place] = self._bind(place, self._slabs.specs[place], access)
            bindings[value] = self._bindings[place]
            self._accesses[bindings[value].slot].append(access)
        return ir.Section(routine, bindings, first_scalar)

    def _bind(self, place: int, spec: Spec, access: ir.Access) -> ir.Binding:
        region, offset = Region(place, *window(access, spec, self._limits)), None
        if place in self._shared:
            region, offset = Region(place), self.scalar(OffsetOf(place, access.dtype.itemsize))
        elif region.start:
            offset = self.scalar(-region.start // access.dtype.itemsize)
        slot = self._slots.setdefault(self._slabs.slot(place, self._shared), len(self._slots))
        if slot == len(self.regions):
            self.regions.append(region)
            self._accesses.append([])
        return ir.Binding(slot, offset)

    def slots(self, written: Container[int]) -> tuple[ir.Slot, ...]:
        changing = {binding.slot for place, binding in self._bindings.items() if place in written}
        return tuple(_slot(x, settled=i not in changing) for i, x in enumerate(self._accesses))


def _slot(accesses: Sequence[ir.Access], *, settled: bool) -> ir.Slot:
    reads = frozenset(width for access in accesses for width in access.reads)
    writes = frozenset(width for access in accesses for width in access.writes)
    return ir.Slot(accesses[0].dtype, reads, writes, settled)
