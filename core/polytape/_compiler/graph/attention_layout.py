"""Layout assignment for attention: stores its result in the order in which it is read.

    %3 = attention(%q, %k, %v)                %5 = attention(%q, %k, %v, heads_last=True)
    %4 = permute_dims(%3, (0, 2, 1, 3))  ->   %3 = permute_dims(%5, (0, 2, 1, 3))
                                              %4 = permute_dims(%3, (0, 2, 1, 3))

The two views cancel, so the output projection reads a plain matrix.
"""

from __future__ import annotations

from dataclasses import replace

from polytape._base.registry import registry
from polytape._compiler.target import Target
from polytape._tape.graph import Command, Graph


def store_heads_last(graph: Graph, target: Target) -> Graph:
    swaps = {
        command.operands[0]: command
        for command in graph.commands
        if command.op.name == "permute_dims" and _swaps_heads(command.attrs["axes"])
    }
    ops = registry["attention"], registry["flex_attention"]
    values, commands = list(graph.values), list[Command]()
    for command in graph.commands:
        is_plain = command.op in ops and not command.attrs.get("heads_last")
        swap = swaps.get(command.result) if is_plain else None
        if swap is None or command.result in graph.results:
            commands.append(command)
            continue
        values.append(values[swap.result])
        stored = (len(values) - 1,)
        commands += [
            replace(command, attrs={**command.attrs, "heads_last": True}, results=stored),
            replace(swap, operands=stored, results=command.results),
        ]
    return replace(graph, values=tuple(values), commands=tuple(commands))


def _swaps_heads(axes: tuple[int, ...]) -> bool:
    rank = len(axes)
    return rank >= 3 and axes == (*range(rank - 3), rank - 2, rank - 3, rank - 1)
