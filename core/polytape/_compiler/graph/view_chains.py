"""Cuts long chains of views, whose index arithmetic would nest too deeply to trace.

%12 = permute_dims(%11)       %12 = permute_dims(%11)
%13 = reshape(%12)       ->   %14 = copy(%12)            fusion may stop here
                              %13 = reshape(%14)
"""

from __future__ import annotations

from dataclasses import replace

from polytape._base.registry import registry
from polytape._compiler.graph.commands import is_view, reorders
from polytape._compiler.target import Target
from polytape._tape.graph import Command, Graph

MAX_VIEWS = 24  # The nested views that one kernel reads through.
_RESHAPES_PER_VIEW = 8  # A reshape adds no arithmetic, so it takes this many to count as a view.


def cut_view_chains(graph: Graph, target: Target) -> Graph:
    values, commands = list(graph.values), list[Command]()
    lengths: dict[int, int] = {}  # In reshapes.
    for command in graph.commands:
        commands.append(command)
        if not (is_view(command) and command.operands):
            continue
        own_length = _RESHAPES_PER_VIEW if reorders(command) else 1
        length = lengths.get(command.operands[0], 0) + own_length
        if length < _RESHAPES_PER_VIEW * MAX_VIEWS // 2:
            lengths[command.result] = length
        else:
            view = len(values)
            values.append(values[command.result])
            commands[-1] = replace(command, results=(view,))
            commands.append(replace(command, op=registry["copy"], operands=(view,), attrs={}))
    if len(commands) == len(graph.commands):
        return graph
    return replace(graph, values=tuple(values), commands=tuple(commands))
