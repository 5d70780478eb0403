"""Lets `backward()` pass through a `jit` call, by a second graph that recomputes what it needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from polytape._base.errors import GradientError
from polytape._base.lru import Lru
from polytape._engine.engine import Engine
from polytape._engine.runner import Runner
from polytape._tape.graph import Graph, extract, needed
from polytape._tensor import autograd
from polytape._tensor.context import grad_enabled
from polytape._tensor.dispatch import Operand, track
from polytape._tensor.recorder import Link, Recorder, value_of
from polytape._tensor.replicas import current_replicas
from polytape._tensor.tensor import Tensor

_SUBSETS = 8


class Backward:
    """The VJP from the results in `outputs` to the inputs in `leaves`.

    There is a graph for each set of results that gets gradients: zeros for the others would turn
    an infinity on their paths into NaN. It takes the inputs in `saved`, then those gradients.
    """

    def __init__(
        self, recorder: Recorder, inputs: list[int], links: list[Link], results: list[Tensor]
    ) -> None:
        self._recorder, self._inputs = recorder, inputs
        self._runners: Lru[tuple[int, ...], tuple[Runner, list[int]]] = Lru(_SUBSETS)
        position_of = {id(link.leaf): i for i, link in enumerate(links) if link.source is not None}
        self._seeds: dict[int, tuple[autograd.Edge, Tensor]] = {}
        edges = [result._edge() for result in results]
        for i, edge in _flowing(edges, position_of.keys()):
            self._seeds[i] = edge, recorder.tensor(recorder.builder.value(results[i].spec))
        _, found = autograd.history(edge for edge, _ in self._seeds.values())
        self._targets = {position_of[id(leaf)]: leaf for leaf in found if id(leaf) in position_of}
        self.outputs, self.leaves = list(self._seeds), list(self._targets)
        self.saved = list(range(len(inputs)))
        try:
            graph, _ = self._graph(self.outputs)
        except GradientError:
            return  # Only a caller who wants these gradients gets to see the error.
        used = {
            *graph.outputs,
            *(value for command in graph.commands for value in command.operands),
        }
        self.saved = [position for position in self.saved if position in used]

    def _graph(self, outputs: Sequence[int]) -> tuple[Graph, list[int]]:
        """The graph, and which of the leaves it reaches."""
        seeds = [self._seeds[i] for i in outputs]
        with self._recorder.resumed():
            grads = autograd.gradients(seeds, list(self._targets.values()), retain=True)
        results = [value_of(grad) for grad in grads if grad is not None]
        whole = self._recorder.builder.finish((), results, {})
        commands = needed(whole, effects=False)
        replicas = current_replicas()
        collective = None if replicas is None else replicas.collective
        if any(command.op.effects and command.op is not collective for command in commands):
            raise GradientError("backward() through this jit call would repeat an op with effects")
        ports = [*(self._inputs[i] for i in self.saved), *(value_of(seed) for _, seed in seeds)]
        reached = [i for i, grad in enumerate(grads) if grad is not None]
        return extract(whole, commands, ports, results), reached

    def before(self, engine: Engine, inputs: Sequence[Operand]) -> Callable[[list[Tensor]], None]:
        """Keep the inputs as they are now, and give the function that ties results to them."""
        kept = [inputs[position] for position in self.saved]
        kept = [x._copy() if isinstance(x, Tensor) else x.copy() for x in kept]
        leaves = [inputs[position] for position in self.leaves]
        specs = [target.spec for target in self._targets.values()]

        def vjp(_: autograd.Node, incoming: list[Tensor | None], wanted: list[bool]) -> list[Any]:
            if grad_enabled.get():
                raise GradientError(
                    "create_graph cannot go back through a jit call: take the gradient inside the "
                    "jit function, or put jit around both"
                )
            given = {i: g for i, g in zip(self.outputs, incoming, strict=True) if g is not None}
            if (compiled := self._runners.get(tuple(given))) is None:
                graph, reached = self._graph(list(given))
                compiled = self._runners.put(
                    tuple(given), (engine._runner(graph, 0, None), reached)
                )
            found = dict(zip(compiled[1], compiled[0].run([*kept, *given.values()]), strict=True))
            return [Tensor(spec, found[i]) if i in found else None for i, spec in enumerate(specs)]

        def tie(results: list[Tensor]) -> None:
            # Results may be independent, so going back from one must not use up the others.
            track([results[i] for i in self.outputs], leaves, vjp).lasting = len(self.outputs) > 1

        return tie


def _flowing(
    edges: Sequence[autograd.Edge | None], leaves: Iterable[int]
) -> Iterator[tuple[int, autograd.Edge]]:
    """Those that lead to a leaf with such an id. None does from a loss whose backward() has run."""
    reaching: set[object] = set(leaves)
    spent: set[object] = set()

    def end(edge: autograd.Edge | None) -> object:
        return edge[0] if isinstance(edge, tuple) else id(edge)

    for node in autograd.history(edges)[0]:
        ends = set(map(end, node.edges))
        if node.vjp is None or not spent.isdisjoint(ends):
            spent.add(node)
        elif not reaching.isdisjoint(ends):
            reaching.add(node)
    return ((i, edge) for i, edge in enumerate(edges) if edge is not None and end(edge) in reaching)
