"""Replaces commands of a graph with tensor code, for the rewrites that match patterns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from polytape._base.op import Op
from polytape._base.registry import registry
from polytape._compiler.graph.decompose import Rewriter
from polytape._compiler.target import Target
from polytape._tape.graph import Command, Graph, needed, prune
from polytape._tensor import context
from polytape._tensor.dispatch import apply, as_operand
from polytape._tensor.recorder import value_of
from polytape._tensor.tensor import Tensor


class Splicer(Rewriter):
    """Records the replacements. `splicer[value]` is the tensor for a value of the old graph."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.builder.values, self.builder.constants = list(graph.values), dict(graph.constants)
        self.renamed: dict[int, int] = {}

    def __getitem__(self, value: int) -> Tensor:
        return self.tensor(self.renamed.get(value, value))


Replacement = Callable[[Splicer], Tensor]


def splice(graph: Graph, replacements: Mapping[Command, Replacement]) -> Graph:
    """Return the graph with these commands replaced, and without the code that is then dead.

    A replacement is recorded in its command's place, so it can read any value from before that.
    """
    if not replacements:
        return graph
    splicer = Splicer(graph)
    builder, renamed = splicer.builder, splicer.renamed
    with context.setting(context.recording, splicer), context.no_grad_or_autocast():
        for command in graph.commands:
            if command in replacements:
                builder.origin = command.origin
                result = replacements[command](splicer)
                assert result.spec == graph.values[command.result]
                renamed[command.result] = value_of(result)
            elif renamed.keys().isdisjoint(command.operands):
                builder.commands.append(command)
            else:
                operands = tuple(renamed.get(value, value) for value in command.operands)
                builder.commands.append(replace(command, operands=operands))
    outputs = (renamed.get(value, value) for value in graph.outputs)
    updates = {state: renamed.get(value, value) for state, value in graph.updates.items()}
    return prune(builder.finish(graph.inputs, outputs, updates))


def record(op: Op | str, /, *operands: Any, **attrs: Any) -> Tensor:
    """Record one command with exactly these operands and attributes."""
    found = registry[op] if isinstance(op, str) else op
    return apply(found, list(map(as_operand, operands)), attrs)[0]


def through_views(x: Tensor, views: Sequence[Command]) -> Tensor:
    """Record these views of `x`, the first one first."""
    for view in views:
        (x,) = apply(view.op, [x], view.attrs)
    return x


def unchanging_state(graph: Graph, target: Target) -> set[int]:
    """Return the state that the graph does not update. Work on that alone is hoisted."""
    return set(graph.inputs[len(graph.inputs) - target.state :]) - graph.updates.keys()


class Uses:
    """The live commands that read each value."""

    def __init__(self, graph: Graph) -> None:
        self.commands = needed(graph)
        self._counts = Counter(graph.results)
        self._users: dict[int, list[Command]] = {}
        for command in self.commands:
            for value in command.operands:
                self._counts[value] += 1
                self._users.setdefault(value, []).append(command)

    def count(self, value: int) -> int:
        """Return how often the value is an operand or a result of the graph."""
        return self._counts[value]

    def users(self, value: int) -> Sequence[Command]:
        return self._users.get(value, ())

    def only_user(self, value: int) -> Command | None:
        """Return the command that reads the value, if there is no other use of it."""
        users = self.users(value)
        return users[0] if len(users) == self.count(value) == 1 else None
