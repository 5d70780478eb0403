"""Cuts long chains of views, whose index arithmetic would nest ever deeper."""

from __future__ import annotations

from dataclasses import replace

from polytape._base.registry import registry
from polytape._compiler.clusters import MAX_VIEWS
from polytape._compiler.materialize import is_view, reorders
from polytape._tape.graph import Command, Graph

_RESHAPES = 8  # So many count as one view: they cost nothing but the walk through them.


def shorten(graph: Graph) -> Graph:
    """Put a copy after every so many views, which gives the fuser a place to stop."""
    values, commands, length = list(graph.values), list[Command](), dict[int, int]()
    for command in graph.commands:
        commands.append(command)
        if not (is_view(command) and command.operands):
            continue
        so_far = length.get(command.operands[0], 0) + (_RESHAPES if reorders(command) else 1)
        if so_far < _RESHAPES * MAX_VIEWS // 2:
            length[command.result] = so_far
        else:
            values.append(values[command.result])
            commands[-1] = replace(command, results=(view := len(values) - 1,))
            commands.append(replace(command, op=registry["copy"], operands=(view,), attrs={}))
    if len(commands) == len(graph.commands):
        return graph
    return replace(graph, values=tuple(values), commands=tuple(commands))
