"""Materialization: adds a copy wherever a value needs a buffer of its own and has none.

    %1 = permute_dims(%0)        %1 = permute_dims(%0)
    return %1, %0           ->   return copy(%1), copy(%0)

That holds for each result of the graph, and for the operands of kernels that take no prologue.
"""

from __future__ import annotations

from dataclasses import replace

from polytape._base.op import ControlFlow, IndexMap, Template
from polytape._base.registry import registry
from polytape._compiler.graph.commands import is_table, is_view, updates_in_place
from polytape._compiler.target import Target
from polytape._tape.graph import Command, Graph
from polytape._templates.fused import is_literal


def materialize(graph: Graph, target: Target) -> Graph:
    values, commands = list(graph.values), list[Command]()
    returned: set[int] = set()

    def copy(value: int) -> int:
        if not values[value].size:
            return value
        values.append(values[value])
        producer = graph.producers.get(value)
        origin = None if producer is None else producer.origin
        commands.append(Command(registry["copy"], (value,), {}, (len(values) - 1,), origin))
        return len(values) - 1

    def in_memory(value: int) -> int:
        producer = graph.producers.get(value)
        has_no_buffer = is_literal(graph, value) or (producer is not None and is_view(producer))
        return copy(value) if has_no_buffer else value

    def as_result(value: int) -> int:
        producer = graph.producers.get(value)
        # A buffer has no shape, so a reshape of a computed value needs no copy.
        while producer is not None and producer.op.lowering == IndexMap(None):
            (value,) = producer.operands
            producer = graph.producers.get(value)
        if producer is None or is_view(producer) or is_table(producer) or value in returned:
            return copy(value)
        returned.add(value)
        return value

    for command in graph.commands:
        operands = command.operands
        if _needs_operands_in_memory(command):
            command = replace(command, operands=tuple(map(in_memory, operands)))
        elif updates_in_place(command):
            command = replace(command, operands=(in_memory(operands[0]), *operands[1:]))
        commands.append(command)
    updates = {state: as_result(value) for state, value in graph.updates.items()}
    outputs = tuple(map(as_result, graph.outputs))
    return Graph(tuple(values), tuple(commands), graph.inputs, outputs, graph.constants, updates)


def _needs_operands_in_memory(command: Command) -> bool:
    op = command.op
    return (
        op.in_place
        or isinstance(op.lowering, ControlFlow)
        or (isinstance(op.lowering, Template) and (op.effects or not op.lowering.reads))
    )
