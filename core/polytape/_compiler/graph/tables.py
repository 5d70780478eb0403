"""Lifts the tables out of a dynamic graph. The host computes each one for every new set of sizes.

%1 = size_value(value=batch)       %1 = input 0
%2 = divide(%0, %1)           ->   %2 = divide(%0, %1)
"""

from __future__ import annotations

from dataclasses import replace

from polytape._base.symbolic.guards import NeedsValue
from polytape._base.symbolic.sizes import is_size, variables_in
from polytape._compiler.graph.commands import is_table
from polytape._tape.graph import Graph, extract


def lift_tables(graph: Graph) -> tuple[Graph, dict[int, Graph]]:
    """Return the graph with the tables as its first inputs, and the graph that computes each."""
    tables = {c.result: extract(graph, [c], (), c.results) for c in graph.commands if is_table(c)}
    if not tables:
        return graph, {}
    commands = tuple(command for command in graph.commands if not is_table(command))
    return replace(graph, commands=commands, inputs=(*tables, *graph.inputs)), tables


def require_elements(graph: Graph) -> None:
    """Guard that no dynamic axis is empty, since no kernel takes an empty tensor."""
    for size in dict.fromkeys(n for spec in graph.values for n in spec.shape if is_size(n)):
        if size < 1:
            raise NeedsValue(variable.name for variable in variables_in(size))
