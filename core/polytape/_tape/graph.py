"""The graph IR: commands in static single assignment (SSA) form over a table of typed values."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.op import Attrs, Op
from polytape._base.registry import registry
from polytape._base.symbolic.polynomials import Variable
from polytape._base.symbolic.sizes import map_fields, variables_in
from polytape._tape.origin import Origin

MAX_LENGTH = 1 << 20  # The maximum number of commands on a tape.
MAX_NESTING = 16  # Of regions.
MAX_ITEMS = 1 << 22  # The maximum number of values, and of items in any list of the file.


@dataclass(frozen=True, eq=False)
class Command:
    """One op call, `results = op(*operands, **attrs)`. A value is an index into `Graph.values`."""

    op: Op
    operands: tuple[int, ...]
    attrs: Attrs
    results: tuple[int, ...]
    origin: Origin | None = None

    @property
    def result(self) -> int:
        """The first result, which for most ops is the only one."""
        return self.results[0]

    @property
    def regions(self) -> list[Region]:
        """The graphs among its attributes."""
        return [x for x in self.attrs.values() if type(x) is Region]

    def map_sizes(self, visit: Callable[[Any], Any]) -> Command:
        """Replace its dynamic sizes. This is for the compiler."""
        return map_fields(self, visit, "attrs")


@dataclass(frozen=True, eq=False)
class Graph:
    """The computation on a tape, without names or stored state. Passes and templates work on it.

    Attributes:
        values: The shape and dtype of each value. Everything else refers to values by index.
        commands: The op calls, in execution order.
        inputs: The values that the caller supplies.
        outputs: The values that are returned.
        constants: The contents of each constant value.
        updates: Maps an input to the value that it holds after the graph has run.
    """

    values: tuple[Spec, ...]
    commands: tuple[Command, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    constants: Mapping[int, np.ndarray] = field(default_factory=dict)
    updates: Mapping[int, int] = field(default_factory=dict)

    @cached_property
    def producers(self) -> dict[int, Command]:
        """The command that computes each value, other than inputs and constants."""
        return {value: command for command in self.commands for value in command.results}

    @property
    def results(self) -> tuple[int, ...]:
        """Everything that leaves the graph: the outputs, then the updates."""
        return (*self.outputs, *self.updates.values())

    @cached_property
    def variables(self) -> list[Variable]:
        """The dimensions that its sizes depend on. A static graph has none."""
        return variables_in(self)

    def map_sizes(self, visit: Callable[[Any], Any]) -> Graph:
        """Replace its dynamic sizes. This is for the compiler."""
        if vars(self).get("variables") == []:
            return self
        return map_fields(self, visit, "values", "commands")

    def only_written(self, inputs: int) -> list[int]:
        """Return which of the first `inputs` inputs are updated with a value that nothing reads."""
        read = {*self.outputs, *(value for command in self.commands for value in command.operands)}
        new = [self.updates.get(value) for value in self.inputs[:inputs]]
        return [i for i, value in enumerate(new) if value is not None and value not in read]

    @cached_property
    def signature(self) -> tuple[Any, ...]:
        """A hashable key that is equal for identical graphs."""
        commands = tuple((c.op, c.operands, repr(c.attrs), c.results) for c in self.commands)
        constants = tuple((value, array.tobytes()) for value, array in self.constants.items())
        ports = (self.inputs, self.outputs, tuple(self.updates.items()))
        return self.values, commands, constants, ports


@dataclass(frozen=True, eq=False, repr=False)
class Region:
    """A graph as an attribute, such as the body of a loop. It has no state and no updates."""

    graph: Graph

    @cached_property
    def _digest(self) -> str:
        values, commands, constants, ports = self.graph.signature
        steps = [
            (op.name, id(op) if registry.find(op.name) is not op else 0, *x) for op, *x in commands
        ]
        digest = hashlib.sha256(repr((values, steps, ports, list(self.graph.constants))).encode())
        for _, data in constants:
            digest.update(data)
        return digest.hexdigest()

    def __repr__(self) -> str:
        """Identify the computation, since caches compare attributes by their text."""
        return f"<region {self._digest}>"

    def map_sizes(self, visit: Callable[[Any], Any]) -> Region:
        """Return the region with `visit` applied to what may hold dynamic sizes."""
        return map_fields(self, visit, "graph")


class GraphBuilder:
    """Builds a graph one command at a time. Each command gets the current `origin`."""

    def __init__(self) -> None:
        self.values: list[Spec] = []
        self.commands: list[Command] = []
        self.constants: dict[int, np.ndarray] = {}
        self.origin: Origin | None = None

    def value(self, spec: Spec) -> int:
        """Add a value of this type, such as an input, and return its index."""
        self.values.append(spec)
        return len(self.values) - 1

    def constant(self, array: np.ndarray) -> int:
        """Add a constant, and return its index."""
        value = self.value(Spec(array.shape, array.dtype))
        self.constants[value] = array
        return value

    def command(
        self, op: Op, operands: Sequence[int], attrs: Attrs, specs: Sequence[Spec] | None = None
    ) -> tuple[int, ...]:
        """Add a command, and return its results. Their `specs` are inferred if not given."""
        if specs is None:
            specs = op.infer([self.values[value] for value in operands], attrs)
        results = tuple(map(self.value, specs))
        self.commands.append(Command(op, tuple(operands), attrs, results, self.origin))
        return results

    def finish(
        self, inputs: Iterable[int], outputs: Iterable[int], updates: Mapping[int, int]
    ) -> Graph:
        """Return the graph that has been built."""
        return Graph(
            tuple(self.values),
            tuple(self.commands),
            tuple(inputs),
            tuple(outputs),
            dict(self.constants),
            dict(updates),
        )


def single(
    op: Op,
    operands: Sequence[Spec],
    attrs: Attrs,
    results: Sequence[Spec] | None = None,
    origin: Origin | None = None,
) -> Graph:
    """Return a graph of one command, whose operands are the inputs."""
    builder = GraphBuilder()
    builder.origin = origin
    inputs = [builder.value(spec) for spec in operands]
    return builder.finish(inputs, builder.command(op, inputs, attrs, results), {})


def needed(graph: Graph, *, effects: bool = True) -> list[Command]:
    """Return the commands that the results depend on and, with `effects`, those with effects."""
    live, kept = set(graph.results), []
    for command in reversed(graph.commands):
        if (effects and command.op.effects) or not live.isdisjoint(command.results):
            kept.append(command)
            live.update(command.operands)
    return kept[::-1]


def extract(
    graph: Graph,
    commands: Iterable[Command],
    inputs: Sequence[int],
    outputs: Sequence[int],
    updates: Mapping[int, int] | None = None,
) -> Graph:
    """Return the subgraph of these commands, renumbered so that the inputs come first."""
    builder = GraphBuilder()
    new = {value: builder.value(graph.values[value]) for value in inputs}

    def renumber(value: int) -> int:
        if value not in new:
            new[value] = builder.constant(graph.constants[value])
        return new[value]

    for command in commands:
        operands = [renumber(value) for value in command.operands]
        specs = [graph.values[value] for value in command.results]
        builder.origin = command.origin
        results = builder.command(command.op, operands, command.attrs, specs)
        new.update(zip(command.results, results, strict=True))
    kept = [renumber(value) for value in outputs]
    changed = {new[target]: renumber(value) for target, value in (updates or {}).items()}
    return builder.finish(range(len(inputs)), kept, changed)


def inline(builder: GraphBuilder, graph: Graph, inputs: Sequence[int]) -> list[int]:
    """Add a graph without updates to a builder, given its inputs there. Return its outputs."""
    new = dict(zip(graph.inputs, inputs, strict=True))
    new |= {value: builder.constant(array) for value, array in graph.constants.items()}
    for command in graph.commands:
        builder.origin = command.origin
        specs = [graph.values[value] for value in command.results]
        results = builder.command(
            command.op, [new[v] for v in command.operands], command.attrs, specs
        )
        new.update(zip(command.results, results, strict=True))
    return [new[value] for value in graph.outputs]


def prune(graph: Graph) -> Graph:
    """Return the graph after dead-code elimination."""
    return extract(graph, needed(graph), graph.inputs, graph.outputs, graph.updates)
