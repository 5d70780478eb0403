"""Adds a copy wherever a value needs memory of its own and has none."""

from __future__ import annotations

from dataclasses import replace

from polytape._base.op import IndexMap, Position, Template
from polytape._base.registry import registry
from polytape._tape.graph import Command, Graph
from polytape._templates.fused import is_literal


def is_view(command: Command) -> bool:
    """Whether the command is only index arithmetic, which its readers do for themselves."""
    return isinstance(command.op.lowering, IndexMap | Position)


def reorders(command: Command) -> bool:
    """Whether it is a view that does more than change the shape."""
    return isinstance(command.op.lowering, IndexMap) and command.op.lowering.source is not None


def takes_fused(command: Command) -> bool:
    """Whether this is an op with kernels of its own that compute their operands on the way in."""
    lowering = command.op.lowering
    return isinstance(lowering, Template) and bool(lowering.reads) and not command.op.effects


def is_patch(command: Command) -> bool:
    return isinstance(command.op.lowering, Template) and command.op.lowering.patch


def materialize(graph: Graph) -> Graph:
    """Make each result a different computed value, and store the operands of ops' own kernels.

    Memory has no shape, so a result that only reshapes a computed value becomes that value.
    """
    values, commands = list(graph.values), list[Command]()
    claimed: set[int] = set()

    def copy(value: int) -> int:
        if not values[value].size:
            return value
        values.append(values[value])
        origin = producer.origin if (producer := graph.producers.get(value)) else None
        commands.append(Command(registry["copy"], (value,), {}, (len(values) - 1,), origin))
        return len(values) - 1

    def stored(value: int) -> int:
        producer = graph.producers.get(value)
        return (
            copy(value) if is_literal(graph, value) or (producer and is_view(producer)) else value
        )

    def result(value: int) -> int:
        while (producer := graph.producers.get(value)) and producer.op.lowering == IndexMap(None):
            value = producer.operands[0]
        if producer is None or is_view(producer) or value in claimed:
            return copy(value)
        claimed.add(value)
        return value

    for command in graph.commands:
        has_template = isinstance(command.op.lowering, Template)
        if command.op.in_place or (has_template and not takes_fused(command)):
            operands = tuple(map(stored, command.operands))
            command = replace(command, operands=operands)
        elif is_patch(command):
            operands = (stored(command.operands[0]), *command.operands[1:])
            command = replace(command, operands=operands)
        commands.append(command)
    updates = {target: result(value) for target, value in graph.updates.items()}
    outputs = tuple(map(result, graph.outputs))
    return Graph(tuple(values), tuple(commands), graph.inputs, outputs, graph.constants, updates)
