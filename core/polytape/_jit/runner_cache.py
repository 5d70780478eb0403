"""Shares compiled runners among the recordings for one call signature."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from polytape._compiler.target import Tune
from polytape._runtime.dynamic import DynamicRunner
from polytape._runtime.executor import DeviceExecutor
from polytape._runtime.runner import Runner
from polytape._tape.graph import Graph
from polytape._tensor.checks import Check

_MAX_KEPT = 8


@dataclass(eq=False)
class Compiled:
    """A runner that takes the constants in `lifted` as extra arguments, after the graph's own."""

    runner: Runner | DynamicRunner
    graph: Graph
    lifted: tuple[int, ...]


class RunnerCache:
    """Gives graphs that differ only in constants one runner, by lifting those to inputs.

    A runner lives as long as a recording uses it, or while it is among the last few passed to
    `keep`.
    """

    def __init__(self) -> None:
        self._by_structure: weakref.WeakValueDictionary[object, Compiled] = (
            weakref.WeakValueDictionary()
        )
        self._kept: collections.deque[Compiled] = collections.deque(maxlen=_MAX_KEPT)

    def find(
        self,
        context: DeviceExecutor,
        graph: Graph,
        state: int,
        tune: Tune | None,
        names: Sequence[str],
    ) -> tuple[Compiled, list[np.ndarray]]:
        """Return a runner for the graph, and the constants to pass to it."""
        values, commands, _, ports = graph.signature
        # A failed check reports its source line, so the lines are part of the key.
        lines = tuple(c.origin for c in graph.commands if isinstance(c.op, Check))
        limits = tuple(variable._replace(example=0) for variable in graph.variables)
        key = context, state, repr(values) if limits else values, limits, commands, ports, lines
        compiled, lifted = self._by_structure.get(key), tuple[int, ...]()
        if compiled is not None:
            before = compiled.graph.constants
            differing = {
                v for v, x in graph.constants.items() if x.tobytes() != before[v].tobytes()
            }
            lifted = tuple(sorted(differing.union(compiled.lifted)))
        if compiled is None or lifted != compiled.lifted:
            runner = context.compile(_with_inputs(graph, lifted, state), state, tune, names=names)
            compiled = self._by_structure[key] = Compiled(runner, graph, lifted)
        return compiled, [graph.constants[value] for value in compiled.lifted]

    def keep(self, compiled: Compiled) -> None:
        """Keep the runner of a single-use recording, since the next is likely to be similar."""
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
