"""Def-use information for fusion, with views looked through.

A view is only index arithmetic, which every kernel that reads through it does for itself. Fusion
therefore treats a read of a view as a read of the view's base, the value that is in memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence, Set

from polytape._base.op import Gather, IndexMap
from polytape._base.symbolic.sizes import hint
from polytape._compiler.graph.commands import is_elementwise, is_view, reorders
from polytape._compiler.graph.view_chains import MAX_VIEWS
from polytape._kernel.index import Index
from polytape._tape.graph import Command, Graph
from polytape._templates.fused import Element, is_literal, sources

MAX_COMMANDS = 256  # Per kernel. Longer kernels take too long to trace and to compile.


class DataFlow:
    """Read-only facts about one graph.

    Attributes:
        commands: The commands that are not views, in tape order.
        elementwise: Those of them that are elementwise.
        operands: For each of them, the position, the value and the base of its operands.
        position: The position of each command in the graph.
        users: The commands that read each value, directly or through views.
        results: The values that leave the graph, as outputs or as new state.
        state_updates: The elementwise commands that lead only to new state, such as an optimizer's.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.results = set(graph.results)
        self.commands = [command for command in graph.commands if not is_view(command)]
        self.elementwise = set(filter(is_elementwise, self.commands))
        self._sizes = [spec.size for spec in graph.values]
        self._elements = list(map(hint, self._sizes))
        self.position = {command: i for i, command in enumerate(graph.commands)}

        self._mapped: dict[Hashable, Index] = {}
        self._base: dict[int, int | None] = {}
        self._view_depth: dict[int, int] = {}
        for view in filter(is_view, graph.commands):
            self._base[view.result] = None
            for operand in view.operands:
                self._base[view.result] = self.base(operand)
                self._view_depth[view.result] = self._view_depth.get(operand, 0) + reorders(view)
        self.operands = {command: self._operands_with_bases(command) for command in self.commands}
        self._reads = {
            command: dict.fromkeys(base for *_, base in operands).keys()
            for command, operands in self.operands.items()
        }
        self._reindexing = {
            command
            for command in self.commands
            if isinstance(command.op.lowering, Gather)
            or any(map(self._view_depth.get, command.operands))
        }

        self.users: dict[int, set[Command]] = defaultdict(set)
        for command in self.commands:
            for value in self.reads(command):
                self.users[value].add(command)

        self.state_updates: set[Command] = set()
        outputs = set(graph.outputs)
        for command in reversed(self.commands):
            internal = is_elementwise(command) and command.result not in outputs
            if internal and self.users[command.result] <= self.state_updates:
                self.state_updates.add(command)

    def base(self, value: int) -> int | None:
        """Return the value in memory that this one is a view of, or None for a literal or iota."""
        if value in self._base:
            return self._base[value]
        return None if is_literal(self.graph, value) else value

    def reads(self, command: Command) -> Set[int]:
        """Return the bases of the command's operands."""
        return self._reads[command]

    def sources(self, command: Command, flat: Index) -> list[Element]:
        """Return `fused.sources`, with the index arithmetic shared among equal layers' views."""
        lowering, values = command.op.lowering, self.graph.values
        if not isinstance(lowering, IndexMap) or lowering.source is None:
            return sources(self.graph, command, flat)
        shapes = values[command.operands[0]].shape, values[command.result].shape
        key = command.op, repr(command.attrs), shapes, flat
        if (mapped := self._mapped.get(key)) is None:
            mapped = self._mapped[key] = sources(self.graph, command, flat)[0][1]
        return [(operand, mapped) for operand in command.operands]

    def size(self, value: int) -> int:
        return self._sizes[value]

    def elements(self, value: int) -> int:
        """Return the size at the example sizes, for estimates of cost."""
        return self._elements[value]

    def in_order(self, commands: Iterable[Command]) -> list[Command]:
        return sorted(commands, key=self.position.__getitem__)

    def loads(self, commands: Collection[Command]) -> set[int]:
        """Return the values that these commands read but do not compute."""
        read = {value for command in commands for value in self._reads[command]}
        return read.difference(value for command in commands for value in command.results)

    def live_outs(self, commands: Collection[Command]) -> list[int]:
        """Return the values that these commands compute and that anything else needs."""
        inside = set(commands)
        computed = (value for command in commands for value in command.results)
        return [v for v in computed if v in self.results or not self.users[v] <= inside]

    def backward_slice(self, commands: Sequence[Command], values: Iterable[int]) -> list[Command]:
        """Return those of the commands, which are in tape order, that the values depend on."""
        needed, kept = set(values), []
        for command in reversed(commands):
            if not needed.isdisjoint(command.results):
                kept.append(command)
                needed.update(self._reads[command])
        return kept[::-1]

    def is_traceable(self, commands: Collection[Command]) -> bool:
        """Return whether one kernel of these commands stays within MAX_COMMANDS and MAX_VIEWS.

        A command is traced once for each distinct path of views through which its result is read,
        so the steps of a stencil count exponentially.
        """
        if len(commands) > MAX_COMMANDS:
            return False
        if self._reindexing.isdisjoint(commands):
            return True
        paths: dict[int, set[tuple[int, ...]]] = defaultdict(set)
        depths: dict[int, int] = defaultdict(int)
        traced = 0
        for command in reversed(self.in_order(commands)):
            own_paths, own_depth = {tuple[int, ...]()}, 0
            if command.results:
                own_depth = depths[command.result]
            if command in self.elementwise and paths[command.result]:
                own_paths = paths[command.result]
            traced += len(own_paths)
            if traced > MAX_COMMANDS:
                return False
            for slot, view, base in self.operands[command]:
                is_table = slot == 0 and isinstance(command.op.lowering, Gather)
                depth = self._view_depth.get(view, 0) + is_table
                step = command.result if is_table else view
                paths[base].update([(*path, step) for path in own_paths] if depth else own_paths)
                depths[base] = max(depths[base], own_depth + depth)
        return max(depths.values(), default=0) <= MAX_VIEWS

    def _operands_with_bases(self, command: Command) -> list[tuple[int, int, int]]:
        operands = ((slot, view, self.base(view)) for slot, view in enumerate(command.operands))
        return [(slot, view, base) for slot, view, base in operands if base is not None]
