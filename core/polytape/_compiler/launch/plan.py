"""The plan: the compiler's result, as plain data that refers to no device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.op import ControlFlow
from polytape._base.symbolic.guards import Guard
from polytape._base.symbolic.sizes import map_fields
from polytape._compiler.launch.switch import Switch
from polytape._compiler.memory.arenas import MemoryPlan
from polytape._kernel.printer import Source
from polytape._tape.graph import Graph
from polytape._tape.origin import Origin


class Region(NamedTuple):
    """`size` bytes of a buffer from `start` on. Without a size, the whole slab that it lies in."""

    buffer: int
    start: int = 0
    size: int | None = None


class SlabOffset(NamedTuple):
    """A buffer's offset in its slab, in elements. It is known once the buffer has an address."""

    buffer: int
    itemsize: int


class Split(NamedTuple):
    """A launch of `workgroups` runs as several of `step`. The last scalar is where each begins."""

    workgroups: int
    step: int


class Store(NamedTuple):
    """A tensor that a launch writes to memory, and why fusion stopped there.

    Attributes:
        spec: The tensor's shape and dtype.
        reason: A sentence that the compiler recorded when it decided to store the tensor. It says
            that the tensor has to be in memory, that its producer and its consumer cannot be one
            kernel, that one kernel would exceed a limit, or that it would be slower.
    """

    spec: Spec
    reason: str


@dataclass(frozen=True, eq=False)
class LibraryCall:
    """A launch that the device makes through a library. `handle` describes the call to it."""

    name: str
    handle: Any

    def map_sizes(self, visit: Callable[[Any], Any]) -> LibraryCall:
        return map_fields(self, visit, "handle")


@dataclass(frozen=True)
class Summary:
    """What a profile shows of a launch. The public `Kernel`, in `_profiling`, has each field."""

    parts: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    origins: tuple[Origin, ...] = ()
    stores: tuple[Store, ...] = ()
    bytes: int = 0
    flops: int = 0
    dtype: str | None = None
    masked: bool = False

    def map_sizes(self, visit: Callable[[Any], Any]) -> Summary:
        return map_fields(self, visit, "stores", "bytes", "flops")


@dataclass(frozen=True, eq=False)
class Dispatch:
    """One launch, in terms of buffer ids.

    Attributes:
        code: The printed kernel, or a library call.
        regions: What to bind to each of the kernel's slots.
        scalars: The kernel's run-time integers.
        grid: The number of workgroups along each axis.
        reads: The buffers that it reads.
        writes: The buffers that it writes.
        summary: Its fusion groups, ops, stores and work, for profiles.
        share: Its estimated time over `DeviceSpec.submission_seconds`, or 0 if there is no limit.
        split: How it is divided, if it is too long for one submission.
        version: In a dynamic plan, the switch and the version of it that the launch belongs to. Its
            numbers may then be dynamic sizes.
    """

    code: Source | LibraryCall
    regions: tuple[Region, ...]
    scalars: tuple[int | SlabOffset, ...]
    grid: tuple[int, int]
    reads: frozenset[int]
    writes: frozenset[int]
    summary: Summary = field(default_factory=Summary)
    share: float = 0.0
    split: Split | None = None
    version: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class HostStep:
    """A graph that the interpreter runs between device replays.

    Attributes:
        inputs: The buffer of each input of the body.
        outputs: The buffer of each result of the body.
    """

    name: str
    body: Graph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    summary: Summary = field(default_factory=Summary)
    regions: tuple[Plan, ...] = ()  # Of control flow, in a plan that was made without a device.

    @property
    def is_control_flow(self) -> bool:
        """Whether it is a loop or a branch, whose regions the host has the device run."""
        commands = self.body.commands
        return len(commands) == 1 and isinstance(commands[0].op.lowering, ControlFlow)


# The launches of one device replay, or a step on the host.
Segment = tuple[Dispatch, ...] | HostStep


@dataclass(frozen=True, eq=False)
class Plan:
    """A compiled graph: its kernels, its launches and its memory plan.

    A buffer id is a position in `buffers`. Inputs, outputs and constants are allocated by
    the runtime, and all other buffers lie in the arenas of `memory`.

    Attributes:
        buffers: The type of each buffer.
        inputs: The buffers of the graph's arguments, followed by those of its state.
        outputs: The buffers of its outputs.
        updated: The inputs that a run overwrites.
        constants: The contents of each constant buffer that a run reads.
        segments: The work, in order.
        memory: The sizes of the arenas, and where each temporary lies.
        slab: The small state inputs that the runtime has to pack into one allocation.
        hoisted: How many of the first segments run only after their inputs have changed.
        hoisted_inputs: The state that the hoisted segments read.
        candidates: The names of all the candidates that were offered.
        guards: The conditions on the dimensions under which a dynamic plan holds.
        switches: Its choices among versions of kernels.
        tables: For each of its constants that depends on the sizes, the graph that computes it.
        sizes: The sizes that a dynamic plan has been specialized to.
    """

    buffers: tuple[Spec, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    updated: frozenset[int]
    constants: Mapping[int, np.ndarray]
    segments: tuple[Segment, ...]
    memory: MemoryPlan
    slab: frozenset[int] = frozenset()
    hoisted: int = 0
    hoisted_inputs: frozenset[int] = frozenset()
    candidates: tuple[str, ...] = ()
    guards: tuple[Guard, ...] = ()
    switches: tuple[Switch, ...] = ()
    tables: Mapping[int, Graph] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)

    def versions(self, sizes: Mapping[str, int], known: dict[Any, Any]) -> list[int | None] | None:
        """Return the version that each switch takes, or None if the plan does not hold."""
        if not all(guard.holds(sizes, known) for guard in self.guards):
            return None
        chosen = [switch.choose(sizes, known) for switch in self.switches]
        return None if None in chosen else chosen

    def uses(self) -> list[Collection[int]]:
        """Return the buffers that each step uses, and then those that outlast a run."""
        return buffer_uses(self.segments, self.hoisted)

    @property
    def dispatches(self) -> list[Dispatch]:
        """All launches in order, the hoisted ones included."""
        return [step for step in self.steps() if isinstance(step, Dispatch)]

    @property
    def host_steps(self) -> list[HostStep]:
        """The work that runs on the host."""
        return [step for step in self.steps() if isinstance(step, HostStep)]

    def steps(self) -> Iterator[Dispatch | HostStep]:
        """Yield the launches and the host steps in order."""
        for segment in self.segments:
            yield from segment if isinstance(segment, tuple) else [segment]

    def __str__(self) -> str:
        """List the launches, with the buffers that each reads and writes."""
        lines = []
        for step in self.steps():
            if isinstance(step, HostStep):
                reads, writes = sorted(step.inputs), sorted(step.outputs)
            else:
                reads, writes = sorted(step.reads), sorted(step.writes)
            lines.append(f"{writes} = {' | '.join(step.summary.parts)} {reads}")
        return "\n".join([*lines, f"arenas: {sum(self.memory.arenas)} bytes"])


def buffer_uses(segments: Sequence[Segment], hoisted: int) -> list[Collection[int]]:
    uses: list[Collection[int]] = []
    written, kept = set[int](), set[int]()
    for number, segment in enumerate(segments):
        accesses: list[tuple[Collection[int], Collection[int]]]
        if isinstance(segment, HostStep):
            accesses = [(segment.inputs, segment.outputs)]
        else:
            accesses = [(dispatch.reads, dispatch.writes) for dispatch in segment]
        for reads, writes in accesses:
            uses.append({*reads, *writes})
            if number < hoisted:
                written.update(writes)
            else:
                kept |= written.intersection(reads)
    return [*uses, kept]
