"""Small queries on commands, which the passes share."""

from __future__ import annotations

from polytape._base.op import Elementwise, Gather, IndexMap, Position, Reduction, Table, Template
from polytape._tape.graph import Command, Graph
from polytape._templates.fused import anchors, is_literal


def is_view(command: Command) -> bool:
    """Return whether the command is only index arithmetic, which its consumers do themselves."""
    return isinstance(command.op.lowering, IndexMap | Position)


def is_table(command: Command) -> bool:
    return isinstance(command.op.lowering, Table)


def reorders(command: Command) -> bool:
    """Return whether the command is a view other than a reshape."""
    return isinstance(command.op.lowering, IndexMap) and command.op.lowering.source is not None


def is_elementwise(command: Command) -> bool:
    """Return whether one thread can compute an element of the result alone. Gathers count."""
    return isinstance(command.op.lowering, Elementwise | Gather) and not command.op.effects


def is_reduction(command: Command) -> bool:
    return isinstance(command.op.lowering, Reduction)


def is_padding(graph: Graph, command: Command) -> bool:
    """Return whether the command selects, by position alone, between a tensor and a constant."""
    return _is_overlay(graph, command) and is_literal(graph, _viewed(graph, command.operands[2]))


def is_concatenation(graph: Graph, command: Command) -> bool:
    """Return whether the command selects, by position alone, between two tensors."""
    return _is_overlay(graph, command) and not is_padding(graph, command)


def _is_overlay(graph: Graph, command: Command) -> bool:
    if command.op.name != "where":
        return False
    mask = graph.producers.get(_viewed(graph, command.operands[0]))
    return mask is not None and mask.op.name == "covered"


def _viewed(graph: Graph, value: int) -> int:
    """Return the value behind any views."""
    while (view := graph.producers.get(value)) and isinstance(view.op.lowering, IndexMap):
        (value,) = view.operands
    return value


def fixes_layout(command: Command) -> bool:
    """Return whether the command exists to store its operand in a particular layout."""
    return isinstance(command.op.lowering, Elementwise) and command.op.lowering.stored


def updates_in_place(command: Command) -> bool:
    """Return whether the command's kernels expect its first operand in the result's buffer."""
    return isinstance(command.op.lowering, Template) and command.op.lowering.in_place


def name_of(body: Graph) -> str:
    """Name a fusion group after its main ops."""
    commands = anchors(body) or [command for command in body.commands if not is_view(command)]
    return "_".join(list(dict.fromkeys(command.op.name for command in commands))[:4])
