"""Lets the recordings for one kind of call share what has been compiled for them."""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass, replace

import numpy as np

from polytape._compiler.target import Tune
from polytape._engine.engine import Engine
from polytape._engine.runner import Runner
from polytape._tape.graph import Graph
from polytape._tensor.checks import Check

_KEPT = 8


@dataclass(eq=False)
class Compiled:
    """A runner that takes the constants in `lifted` as arguments, after the graph's own."""

    runner: Runner
    graph: Graph
    lifted: tuple[int, ...]


class Runners:
    """Graphs that differ only in constants get one runner, to which those are inputs.

    A runner lasts as long as a recording that uses it, or while it is among the last few `kept`.
    """

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[object, Compiled] = weakref.WeakValueDictionary()
        self._kept: collections.deque[Compiled] = collections.deque(maxlen=_KEPT)

    def find(
        self, engine: Engine, graph: Graph, state: int, tune: Tune | None
    ) -> tuple[Compiled, list[np.ndarray]]:
        """The runner for the graph, and the constants to give it."""
        values, commands, _, ports = graph.signature
        lines = tuple(c.origin for c in graph.commands if isinstance(c.op, Check))  # For errors.
        key = engine, state, values, commands, ports, lines
        found, lifted = self._known.get(key), tuple[int, ...]()
        if found is not None:
            before = found.graph.constants
            differing = {
                v for v, x in graph.constants.items() if x.tobytes() != before[v].tobytes()
            }
            lifted = tuple(sorted(differing.union(found.lifted)))
        if found is None or lifted != found.lifted:
            runner = engine._runner(_with_inputs(graph, lifted, state), state, tune)
            found = self._known[key] = Compiled(runner, graph, lifted)
        return found, [graph.constants[value] for value in found.lifted]

    def keep(self, compiled: Compiled) -> None:
        """For a recording that is used once, as the next ones are likely to be like it."""
        if compiled not in self._kept:
            self._kept.append(compiled)


def _with_inputs(graph: Graph, lifted: tuple[int, ...], state: int) -> Graph:
    if not lifted:
        return graph
    count = len(graph.inputs) - state
    return replace(
        graph,
        inputs=(*graph.inputs[:count], *lifted, *graph.inputs[count:]),
        constants={value: x for value, x in graph.constants.items() if value not in lifted},
    )
