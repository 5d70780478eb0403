"""Splits a graph where the host reads a size, since the launches after that depend on it.

%1 = sum(%mask); read_size(%1, n); %2 = positions(n)    ->    stage 0 returns %1, and stage 1 has n
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from polytape._base.op import IndexMap, Position, Table
from polytape._base.symbolic.sizes import variables_in
from polytape._tape.dimensions import is_guard, is_read
from polytape._tape.graph import Command, Graph, extract


class Stage(NamedTuple):
    """A part of a graph. Only the last one has updates.

    Attributes:
        graph: Its inputs are the arguments, the values in `takes`, and the state.
        takes: The values of the whole graph that it takes from earlier stages.
        gives: Those that it returns, after the scalar that is read.
        read: The `read_size` command that ends it. The last stage has none.
    """

    graph: Graph
    takes: tuple[int, ...]
    gives: tuple[int, ...]
    read: Command | None


def split_into_stages(graph: Graph, state: int) -> list[Stage]:
    """Return the stages, without guards. Each computes what the next read needs.

    It also finishes the work on earlier sizes where it can. A stage is compiled for each pattern of
    empty tensors, so the last one should not have all of them.
    """
    commands = [command for command in graph.commands if not is_guard(command)]
    ends = [*(i for i, command in enumerate(commands) if is_read(command)), len(commands)]
    computed: set[int] = set()
    parts: list[tuple[list[Command], list[int]]] = []
    for start, end in zip([-1, *ends], ends, strict=False):
        live = set(commands[end].operands if end < len(commands) else graph.results)
        if end < len(commands):
            live.update(_last_uses(graph, commands[start + 1 : end], commands[:end]))
        own = []
        for i in reversed(range(end)):
            command = commands[i]
            is_needed = any(v in live and v not in computed for v in command.results)
            if is_needed or (command.op.effects and i > start):
                own.append(command)
                live.update(command.operands)
        parts.append((own[::-1], sorted(live & computed)))
        # Each stage has its own views, which would be large if they were stored.
        stored = (c for c in own if not isinstance(c.op.lowering, IndexMap | Position | Table))
        computed.update(value for command in stored for value in command.results)

    taken = {value for _, takes in parts for value in takes}
    count, stages = len(graph.inputs) - state, []
    for end, (own, takes) in zip(ends, parts, strict=True):
        inputs = [*graph.inputs[:count], *takes, *graph.inputs[count:]]
        if end == len(commands):
            part = extract(graph, own, inputs, graph.outputs, graph.updates)
            stages.append(Stage(part, tuple(takes), (), None))
        else:
            gives = tuple(v for command in own for v in command.results if v in taken)
            part = extract(graph, own, inputs, (*commands[end].operands, *gives))
            stages.append(Stage(part, tuple(takes), gives, commands[end]))
    return stages


def _last_uses(graph: Graph, commands: list[Command], earlier: list[Command]) -> Iterator[int]:
    """Yield the results that have no size from data, although their operands do."""
    read = set(variables_in([command.attrs["size"] for command in filter(is_read, earlier)]))

    def has_read_size(values: Sequence[int]) -> bool:
        return not read.isdisjoint(variables_in([graph.values[value] for value in values]))

    for command in commands if read else ():
        if has_read_size(command.operands) and not has_read_size(command.results):
            yield from command.results
