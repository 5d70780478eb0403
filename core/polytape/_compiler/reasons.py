"""Says why fusion stopped at each tensor that a schedule stores.

It looks at the finished schedule, so that the passes keep no account and compiling costs no more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from polytape._base.op import Contraction, Elementwise, Gather, Reduction
from polytape._compiler.clusters import MAX_COMMANDS, MAX_VIEWS
from polytape._compiler.cost import is_layout
from polytape._compiler.groups import Group
from polytape._compiler.lower import Step
from polytape._compiler.materialize import is_patch, reorders
from polytape._compiler.schedule import Schedule
from polytape._compiler.work import values_of
from polytape._device import Limits
from polytape._tape.graph import Command, Graph
from polytape._templates.candidate import Call
from polytape._templates.fused import anchors, is_pointwise
from polytape._templates.reduce import Space

_SPLIT = "a long reduction is split among workgroups"


class Port(NamedTuple):
    """A value of a group's body, or its scratch."""

    group: Group
    value: int


class Reasons:
    """Follows each stored value to its readers, through the places that values share."""

    def __init__(self, schedule: Schedule, limits: Limits) -> None:
        self._limits = limits
        self.steps: dict[Group, list[Step]] = defaultdict(list)
        self._hosted: set[Group] = set()
        self._turn: dict[Group, int] = {}
        self._source: dict[Port, Port | None] = {}
        self._readers: dict[Port, list[Port]] = defaultdict(list)
        self._holder: dict[int, Port] = {}
        for turn, (group, reads, writes) in enumerate(self._accesses(schedule)):
            self._turn[group] = turn
            self._follow(group, reads, writes)
        graph = schedule.graph
        self._ends = {self._holder.get(place): "a result" for place in graph.outputs}
        self._ends |= {self._holder.get(place): "new state" for place in graph.updates}

    def _accesses(self, schedule: Schedule) -> Iterator[tuple[Group, Sequence[int], Sequence[int]]]:
        for segment in schedule.segments:
            if isinstance(segment, Group):
                self._hosted.add(segment)
                yield segment, segment.body.inputs, segment.body.results
                continue
            for step in (step for dispatch in segment for step in dispatch.steps):
                self.steps[step.group].append(step)
                (reads, writes), last = values_of(step), step.group.body.commands[-1]
                yield step.group, [*reads, *last.operands[: is_patch(last)]], writes

    def _follow(self, group: Group, reads: Sequence[int], writes: Sequence[int]) -> None:
        body = group.body
        for value, place in zip(body.inputs, group.inputs, strict=True):
            if value in reads and (port := Port(group, value)) not in self._source:
                # What a patch keeps has been put in its result's place.
                if is_patch(body.commands[-1]) and value == body.commands[-1].operands[0]:
                    place = group.outputs[0]
                source = self._source[port] = self._holder.get(place)
                if source is not None:
                    self._readers[source].append(port)
        for value, place in zip(body.results, group.outputs, strict=True):
            if value in writes:
                self._holder[place] = Port(group, value)

    def of(self, group: Group, value: int) -> str:
        """Why a value that the group writes goes through memory."""
        port = Port(group, value)
        if value not in group.body.results:
            return self._within(group, value)
        if port in self._ends:
            return self._ends[port]
        readers, maker = self._readers[port], group.body.producers.get(value)
        if group in self._hosted:
            return "the op runs on the host"
        if group.hoisted and any(not reader.group.hoisted for reader in readers):
            return "kept from run to run"
        if maker is None or _has_own_kernels(maker):
            return f"{group.name} has kernels of its own"
        if is_layout(maker):
            return "laid out for a product"
        for reader in readers:
            if reason := self._by_use(reader):
                return reason
        if (count := len({reader.group for reader in readers})) != 1:
            dearer = ", and recomputing costs more" if not anchors(group.body) else ""
            return f"{count} kernels read it{dearer}"
        return self._between(port, readers[0])

    def _within(self, group: Group, value: int) -> str:
        for step in self.steps[group]:
            if isinstance(step.work, Call):
                if value in step.work.writes:
                    return f"the library call {step.work.name} cannot take the work after it"
                if value in step.work.reads:
                    return f"the library call {step.work.name} needs it in memory"
        names = [c.op.name for c in anchors(group.body) if _has_own_kernels(c)]
        if names == ["attention"]:
            return "the keys are split among workgroups"
        return f"{names[0]} takes several passes" if names else _SPLIT

    def _by_use(self, reader: Port) -> str | None:
        if reader.group in self._hosted:
            return f"{reader.group.name} reads it on the host"
        body = reader.group.body
        views, reached = _reached(body, reader.value)
        for command in body.commands:
            if isinstance(command.op.lowering, Gather) and command.operands[0] in reached:
                return "a gather picks from it at run time"
            if is_pointwise(command) or reached.isdisjoint(command.operands):
                continue
            if isinstance(command.op.lowering, Contraction):
                if body.values[command.result].size > 1:
                    return "a product reads each element many times"
                return "a factor of a product"
            if is_patch(command) and command.operands[0] in views:
                return "it is then written in place"
            if _has_own_kernels(command):
                return f"its reader, {command.op.name}, has kernels of its own"
        return None

    def _between(self, writer: Port, reader: Port) -> str:
        """For a value with one reader, which takes it into a map, a reduction or an epilogue."""
        first, second = writer.group.body, reader.group.body
        made, read = _kind(first), _kind(second)
        ends = {self._ends.get(Port(reader.group, value)) for value in second.outputs}
        if "new state" in ends and [c.op.name for c in second.commands] == ["copy"]:
            return "new state, while the old is still needed"
        if "product" in (made, read) and None not in (made, read):
            return f"a {made} cannot share a kernel with a {read} that reads it"
        if isinstance(made, str) and self._is_split(writer.group):
            return _SPLIT
        if made == read == "reduction" and _rows(first) != _rows(second):
            return "its reader reduces along other axes"
        views, _ = _reached(second, reader.value)
        moves = [c for c in second.commands if reorders(c) and c.result in views]
        size = first.values[writer.value].size
        if sum(map(reorders, (*first.commands, *second.commands))) > MAX_VIEWS:
            return f"a kernel looks through at most {MAX_VIEWS} views in a row"
        if any(command.op.name != "broadcast_to" for command in moves):
            return "it is read across its order, or only in part"
        if moves and (made is None or max(spec.size for spec in first.values) != _size(second)):
            return "each element is read many times"
        if len(first.commands) + len(second.commands) > MAX_COMMANDS:
            return f"a kernel takes at most {MAX_COMMANDS} ops"
        groups = writer.group, reader.group
        ports = {place for group in groups for place in (*group.inputs, *group.outputs)}
        if len(ports) > self._limits.bindings:
            return f"the device binds only {self._limits.bindings} tensors to a kernel"
        if read is None and ends == {"new state"}:
            return "updates of state are kept apart, to share a launch"
        sources = (self._source.get(Port(reader.group, value)) for value in second.inputs)
        if any(x and self._turn[x.group] > self._turn[writer.group] for x in sources):
            return "its reader also waits for a later kernel"
        if size != _size(second):
            return "each element is read many times"
        return "its reader's threads need elements that other threads make"

    def _is_split(self, group: Group) -> bool:
        steps = self.steps[group]
        return len(steps) > 1 and _kind(group.body) == "reduction" and "split" in steps[0].candidate


def _has_own_kernels(command: Command) -> bool:
    return not (is_pointwise(command) or isinstance(command.op.lowering, Reduction | Contraction))


def _reached(body: Graph, value: int) -> tuple[set[int], set[int]]:
    """The value's views; and those together with all that maps make of them."""
    views, reached = {value}, {value}
    for command in filter(is_pointwise, body.commands):
        if not reached.isdisjoint(command.operands):
            reached.add(command.result)
            if not isinstance(command.op.lowering, Elementwise) and command.operands[0] in views:
                views.add(command.result)
    return views, reached


def _kind(body: Graph) -> str | None:
    kinds = {type(command.op.lowering) for command in body.commands}
    return "product" if Contraction in kinds else "reduction" if Reduction in kinds else None


def _rows(body: Graph) -> tuple[int, int, bool]:
    space = Space.of(body, anchors(body)[0])
    return space.rows, space.length, len(space.shape) - 1 in space.axes


def _size(body: Graph) -> int:
    return max(body.values[command.result].size for command in body.commands)
