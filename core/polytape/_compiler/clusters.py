"""The fuser's working state: who uses what, and the clusters that commands are gathered into."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from polytape._base.op import Elementwise, Gather
from polytape._compiler.materialize import is_view
from polytape._device import Limits
from polytape._kernel.index import Index
from polytape._tape.graph import Command, Graph
from polytape._templates.fused import is_literal

MAX_COMMANDS = 256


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
        self._reads: dict[Command, frozenset[int]] = {}
        self._base: dict[int, int | None] = {}
        for command in filter(is_view, graph.commands):
            self._base[command.result] = self.base(*command.operands) if command.operands else None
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
        return self._base.get(value, None if is_literal(self.graph, value) else value)

    def reads(self, command: Command) -> frozenset[int]:
        if (found := self._reads.get(command)) is None:
            bases = (self.base(value) for value in command.operands)
            found = self._reads[command] = frozenset(base for base in bases if base is not None)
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
        return len(commands) <= MAX_COMMANDS and len(reads) + len(escapes) < limits.bindings


def is_elementwise(command: Command) -> bool:
    """Whether a thread can compute an element on its own."""
    return isinstance(command.op.lowering, Elementwise | Gather) and not command.op.effects


def any_position(name: str, size: int) -> Index:
    return Index.symbol(name, size) if size > 1 else Index()
