"""The fuser's working state: who uses what, and the clusters that commands are gathered into."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal

from polytape._base.op import Elementwise, Gather
from polytape._compiler.materialize import is_view, reorders
from polytape._device import Limits
from polytape._kernel.index import Index
from polytape._tape.graph import Command, Graph
from polytape._templates.fused import is_literal

MAX_COMMANDS = 256
MAX_VIEWS = 24  # One behind another in a kernel. Each nests its index arithmetic deeper.


@dataclass(eq=False)
class Cluster:
    """Commands that will be one kernel.

    `positions` says, by a value's size, which element of it a thread computes. A cluster's
    `level` is above those of all that it reads, and it is `sealed` once another reads it.
    """

    kind: Literal["map", "reduce", "product", "opaque"]
    positions: dict[int, Index]
    tail: bool = False
    long: bool = False
    commands: list[Command] = field(default_factory=list)
    reads: set[int] = field(default_factory=set)
    level: int = 0
    sealed: bool = False


class Usage:
    """The graph's data flow with views looked through."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.results = set(graph.results)
        self.commands = [command for command in graph.commands if not is_view(command)]
        self.position = {command: i for i, command in enumerate(graph.commands)}
        self._base: dict[int, int | None] = {}
        self._views: dict[int, int] = {}
        for command in filter(is_view, graph.commands):
            self._base[command.result] = None
            for operand in command.operands:
                self._base[command.result] = self.base(operand)
                self._views[command.result] = self._views.get(operand, 0) + reorders(command)
        self._reads = {command: self._by_base(command) for command in self.commands}
        self._indirect = {
            command
            for command in self.commands
            if isinstance(command.op.lowering, Gather)
            or any(map(self._views.get, command.operands))
        }
        self.users: dict[int, set[Command]] = defaultdict(set)
        for command in self.commands:
            for value in self.reads(command):
                self.users[value].add(command)
        # Elementwise work that leads to nothing but new state, such as an optimizer's.
        self.tail: set[Command] = set()
        outputs = set(graph.outputs)
        for command in reversed(self.commands):
            internal = is_elementwise(command) and command.result not in outputs
            if internal and self.users[command.result] <= self.tail:
                self.tail.add(command)

    def base(self, value: int) -> int | None:
        """The stored value that this one is a view of, if any."""
        if value in self._base:
            return self._base[value]
        return None if is_literal(self.graph, value) else value

    def reads(self, command: Command) -> Set[int]:
        return self._reads[command].keys()

    def slots(self, command: Command, value: int) -> Sequence[int]:
        """The positions among the command's operands of the value and its views."""
        return self._reads[command].get(value, ())

    def _by_base(self, command: Command) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for slot, operand in enumerate(command.operands):
            if (base := self.base(operand)) is not None:
                found.setdefault(base, []).append(slot)
        return found

    def size(self, value: int) -> int:
        return self.graph.values[value].size

    def boundary(self, commands: Iterable[Command]) -> tuple[set[int], list[int]]:
        """What these commands read from others, and what others need of them."""
        inside = dict.fromkeys(commands)
        made = [value for command in inside for value in command.results]
        reads = {value for command in inside for value in self.reads(command)}.difference(made)
        escapes = [v for v in made if v in self.results or not self.users[v] <= inside.keys()]
        return reads, escapes

    def fit(self, commands: list[Command], limits: Limits) -> bool:
        """Whether one kernel can take them, with a binding to spare for scratch memory."""
        reads, escapes = self.boundary(commands)
        return len(reads) + len(escapes) < limits.bindings and self.is_modest(commands)

    def is_modest(self, commands: Collection[Command]) -> bool:
        """Whether a kernel of them is short enough to trace and to compile.

        A command is traced once for each way through views by which its result is read.
        """
        if len(commands) > MAX_COMMANDS or self._indirect.isdisjoint(commands):
            return len(commands) <= MAX_COMMANDS
        ways: dict[int | None, set[tuple[int, ...]]] = defaultdict(set)
        depths: dict[int | None, int] = defaultdict(int)
        traced = 0
        for command in sorted(commands, key=self.position.__getitem__, reverse=True):
            result = command.results[0] if command.results else None
            own = (is_elementwise(command) and ways[result]) or {()}
            if (traced := traced + len(own)) > MAX_COMMANDS:
                return False
            for slot, view in enumerate(command.operands):
                picked = slot == 0 and isinstance(command.op.lowering, Gather)
                base, steps = self.base(view), self._views.get(view, 0) + picked
                if base is not None:
                    step = command.result if picked else view
                    ways[base].update([(*way, step) for way in own] if steps else own)
                    depths[base] = max(depths[base], depths[result] + steps)
        return max(depths.values(), default=0) <= MAX_VIEWS

    def is_wide(self, command: Command, limits: Limits) -> bool:
        """Whether it alone takes up all bindings, as the join of a long list does."""
        return len(self._reads[command]) >= limits.bindings


def is_elementwise(command: Command) -> bool:
    """Whether a thread can compute an element on its own."""
    return isinstance(command.op.lowering, Elementwise | Gather) and not command.op.effects


def any_position(name: str, size: int) -> Index:
    return Index.symbol(name, size) if size > 1 else Index()
