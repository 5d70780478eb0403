"""The fusion graph: the one data structure that all fusion passes edit.

Its nodes are fusion groups, and its edges are the values that one group stores and others load.
Several groups may compute the same value, but only the value's producer stores it. Whenever a pass
leaves an edge unfused it records why, and the profile prints that reason.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from polytape._compiler.fusion.dataflow import DataFlow
from polytape._compiler.fusion.reasons import Reason
from polytape._compiler.graph.commands import is_view
from polytape._device_spec import DeviceSpec
from polytape._kernel.index import Index
from polytape._tape.graph import Command, Graph, extract


@dataclass(eq=False)
class FusionGroup:
    """The commands that will become one kernel.

    Attributes:
        kind: The template family. An "opaque" group ends in an op with kernels of its own, or in
            one that runs on the host.
        positions: The kernel's iteration space. It maps a tensor's number of elements to the
            symbolic flat index at which one thread computes such a tensor. Elementwise kernels and
            GEMMs have one entry, `{size: element}`. A reduction over the last axis has two,
            `{rows: row, rows * length: row * length + column}`.
        is_state_update: The group only computes new state, as an optimizer's step does. Such
            groups are kept out of other kernels, so that they can all share one launch.
        is_split: The group is a reduction whose rows are long enough to be split among workgroups,
            which rules out a second pass over them.
        commands: The commands in tape order, without views.
        loads: The values that it reads from memory.
        recomputed: For each command that it duplicates, how many kernels upstream the original is.
    """

    kind: Literal["elementwise", "reduction", "gemm", "opaque"]
    positions: dict[int, Index]
    is_state_update: bool = False
    is_split: bool = False
    commands: list[Command] = field(default_factory=list)
    loads: set[int] = field(default_factory=set)
    recomputed: dict[Command, int] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        """The smallest size in `positions`."""
        return next(iter(self.positions))

    @property
    def size(self) -> int:
        """The largest size in `positions`."""
        return next(reversed(self.positions))


class Rejected(NamedTuple):
    """The outcome of an attempt to fuse that failed."""

    reason: Reason


class FusionGraph:
    """The fusion groups of one graph, and the edges between them.

    Attributes:
        producer: The group that stores each computed value, if anything needs it in memory.
        consumers: The groups that load each value, in a dict that serves as an ordered set.
    """

    def __init__(
        self,
        graph: Graph,
        spec: DeviceSpec,
        partitions: Mapping[Command, int],
        recomputed_kernels: int,
    ) -> None:
        """A group takes commands of only one partition. Those that have none form one more."""
        self.graph, self.spec, self.flow = graph, spec, DataFlow(graph)
        self._partitions, self.recomputed_kernels = partitions, recomputed_kernels
        self.producer: dict[int, FusionGroup] = {}
        self.consumers: dict[int, dict[FusionGroup, None]] = defaultdict(dict)
        self._groups: dict[FusionGroup, None] = {}
        self._rejections: dict[int, dict[Command, Reason]] = defaultdict(dict)

    @property
    def groups(self) -> list[FusionGroup]:
        return [group for group in self._groups if group.commands]

    def is_stored(self, value: int) -> bool:
        is_input = value not in self.producer
        return is_input or value in self.flow.results or bool(self.consumers[value])

    def stores(self, group: FusionGroup) -> list[int]:
        """Return the values that the group writes to memory."""
        if group.kind == "opaque":
            return list(group.commands[-1].results)
        computed = (value for command in group.commands for value in command.results)
        return [v for v in computed if self.producer[v] is group and self.is_stored(v)]

    def spans_partitions(self, commands: Iterable[Command]) -> bool:
        return bool(self._partitions) and len(set(map(self._partitions.get, commands))) > 1

    def check_limits(self, commands: Collection[Command], stores: int) -> Rejected | None:
        """Reject a kernel that spans partitions, is too long, or leaves no binding for scratch."""
        if self.spans_partitions(commands):
            return Rejected(Reason.UNSUPPORTED)
        if len(self.flow.loads(commands)) + stores >= self.spec.bindings:
            return Rejected(Reason.BINDINGS)
        return None if self.flow.is_traceable(commands) else Rejected(Reason.KERNEL_LENGTH)

    def extract(self, commands: Collection[Command], stores: list[int]) -> tuple[Graph, list[int]]:
        """Return these commands and their views as a separate graph, and the values it loads."""
        inside, loads = set(commands), self.flow.loads(commands)
        pending = [value for command in commands for value in command.operands]
        while pending:
            view = self.graph.producers.get(pending.pop())
            if view is not None and is_view(view) and view not in inside:
                inside.add(view)
                pending += view.operands
        ordered = self.flow.in_order(inside)
        operands = (value for command in ordered for value in command.operands)
        inputs = list(dict.fromkeys(value for value in operands if value in loads))
        return extract(self.graph, ordered, inputs, stores), inputs

    def add(self, group: FusionGroup, commands: list[Command]) -> None:
        """Put commands that are in no group yet into this one, which may be new."""
        self._groups[group] = None
        self.producer.update({value: group for command in commands for value in command.results})
        self.duplicate(group, commands)

    def merge(self, group: FusionGroup, other: FusionGroup) -> None:
        """Move all of `other` into `group`."""
        for command in other.commands:
            self.producer.update({v: group for v in command.results if self.producer[v] is other})
        self.duplicate(group, other.commands)
        self._set_commands(other, ())

    def duplicate(self, group: FusionGroup, commands: Iterable[Command]) -> None:
        """Make the group compute these commands too. Call `prune` on their producer afterwards."""
        self._set_commands(group, {*group.commands, *commands})

    def prune(self, group: FusionGroup) -> None:
        """Remove the commands that no stored value depends on, here and in the groups upstream."""
        pending = [group]
        while pending:
            group = pending.pop()
            if group.kind == "opaque" or not group.commands:
                continue
            loaded = group.loads
            self._set_commands(group, self.flow.backward_slice(group.commands, self.stores(group)))
            pending += [self.producer[v] for v in loaded - group.loads if not self.is_stored(v)]

    def reject(
        self, value: int, commands: Iterable[Command], reason: Reason, *, replace: bool = True
    ) -> None:
        """Record why those of the commands that read `value` have to load it from memory."""
        recorded = self._rejections[value]
        for command in self.flow.users[value].intersection(commands):
            if replace or command not in recorded:
                recorded[command] = reason

    def reason(self, value: int) -> Reason:
        """Return why a stored value is stored."""
        if value in self.flow.results:
            return Reason.RESULT if value in self.graph.outputs else Reason.STATE
        recorded = self._rejections[value]
        commands = (command for group in self.consumers[value] for command in group.commands)
        reasons = [recorded[command] for command in commands if command in recorded]
        # Any other reason says more than OTHER_PRODUCER. An opaque op also stores unused results.
        return min(reasons, key=lambda x: x is Reason.OTHER_PRODUCER, default=Reason.NO_EPILOGUE)

    def __str__(self) -> str:
        lines = []
        for group in self.groups:
            lines.append(f"{group.kind}: {' '.join(command.op.name for command in group.commands)}")
            lines += [f"  stores %{value}: {self.reason(value)}" for value in self.stores(group)]
        return "\n".join(lines)

    def _set_commands(self, group: FusionGroup, commands: Iterable[Command]) -> None:
        group.commands = self.flow.in_order(commands)
        before, group.loads = group.loads, self.flow.loads(group.commands)
        for value in before - group.loads:
            del self.consumers[value][group]
        for value in group.loads - before:
            self.consumers[value][group] = None
