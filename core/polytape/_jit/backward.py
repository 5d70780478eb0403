"""Lets `backward()` pass through a `jit` call, with a graph that recomputes the forward values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from polytape._base.dtypes import Spec
from polytape._base.errors import GradientError
from polytape._base.lru import Lru
from polytape._runtime.dynamic import DynamicRunner
from polytape._runtime.executor import DeviceExecutor
from polytape._runtime.runner import Runner
from polytape._tape.dimensions import with_guards
from polytape._tape.graph import Graph, extract, needed
from polytape._tensor import autograd
from polytape._tensor.context import grad_enabled
from polytape._tensor.dispatch import Operand, track
from polytape._tensor.recorder import Link, Recorder, value_of
from polytape._tensor.replicas import current_replicas
from polytape._tensor.tensor import Tensor

_MAX_RUNNERS = 8


class Backward:
    """The VJP of a recording, from the results in `outputs` to the inputs in `leaves`.

    Each subset of results that receives gradients gets its own graph, because zero gradients for
    the others would turn an infinity on their paths into NaN. A graph takes the inputs in `saved`,
    followed by the incoming gradients.
    """

    def __init__(
        self, recorder: Recorder, inputs: list[int], links: list[Link], results: list[Tensor]
    ) -> None:
        self._recorder, self._inputs = recorder, inputs
        self._runners: Lru[tuple[int, ...], tuple[Runner | DynamicRunner, list[int]]] = Lru(
            _MAX_RUNNERS
        )
        position_of = {id(link.leaf): i for i, link in enumerate(links) if link.source is not None}
        self._seeds: dict[int, tuple[autograd.Edge, Tensor]] = {}
        edges = [result.grad_edge() for result in results]
        for i, edge in _differentiable(edges, position_of.keys()):
            self._seeds[i] = edge, recorder.tensor(recorder.builder.value(results[i].spec))
        edges = [edge for edge, _ in self._seeds.values()]
        nodes, found = autograd.history(edges)
        self._targets = {position_of[id(leaf)]: leaf for leaf in found if id(leaf) in position_of}
        self.outputs, self.leaves = list(self._seeds), list(self._targets)
        optional = set(map(id, autograd.optional_leaves(edges, nodes, found)))
        self._optional = {
            i for i, leaf in enumerate(self._targets.values()) if id(leaf) in optional
        }
        self.saved = list(range(len(inputs)))
        try:
            graph, _ = self._graph(self.outputs)
        except GradientError:
            return  # The error is raised later, if a caller asks for these gradients.
        used = {
            *graph.outputs,
            *(value for command in graph.commands for value in command.operands),
        }
        self.saved = [position for position in self.saved if position in used]

    def _graph(self, outputs: Sequence[int]) -> tuple[Graph, list[int]]:
        """Return the VJP graph for these outputs, and the indices of the leaves that it reaches."""
        seeds = [self._seeds[i] for i in outputs]
        with self._recorder.resumed():
            grads = autograd.gradients(seeds, list(self._targets.values()), retain=True)
        results = [value_of(grad) for grad in grads if grad is not None]
        recorded = self._recorder.builder.finish((), results, {})
        commands = needed(recorded, effects=False)
        replicas = current_replicas()
        collective = None if replicas is None else replicas.collective
        if any(command.op.effects and command.op is not collective for command in commands):
            raise GradientError("backward() through this jit call would repeat an op with effects")
        ports = [*(self._inputs[i] for i in self.saved), *(value_of(seed) for _, seed in seeds)]
        reached = [i for i, grad in enumerate(grads) if grad is not None]
        assert self._recorder.guards is not None
        return with_guards(
            extract(recorded, commands, ports, results), self._recorder.guards
        ), reached

    def save_inputs(
        self, context: DeviceExecutor, inputs: Sequence[Operand], sizes: Mapping[str, int]
    ) -> Callable[[list[Tensor]], None]:
        """Save the current inputs, and return a function that attaches the VJP to the results."""
        saved = [inputs[position] for position in self.saved]
        saved = [x.shallow_copy() if isinstance(x, Tensor) else x.copy() for x in saved]
        leaves = [inputs[position] for position in self.leaves]
        specs = [Spec(x.shape, x.dtype) for x in leaves]

        def vjp(_: autograd.Node, incoming: list[Tensor | None], wanted: list[bool]) -> list[Any]:
            if grad_enabled.get():
                raise GradientError(
                    "create_graph cannot go back through a jit call: take the gradient inside the "
                    "jit function, or put jit around both"
                )
            given = {i: g for i, g in zip(self.outputs, incoming, strict=True) if g is not None}
            compiled = self._runners.get(tuple(given))
            if compiled is None:
                graph, reached = self._graph(list(given))
                compiled = self._runners.put(
                    tuple(given), (context.compile(graph, 0, None), reached)
                )
            runner, reached = compiled
            arguments = [*saved, *given.values()]
            found = (
                runner.resolve(arguments, (), sizes)
                if isinstance(runner, DynamicRunner)
                else runner
            )
            grads = dict(zip(reached, found.run(arguments, ()), strict=True))
            return [Tensor(spec, grads[i]) if i in grads else None for i, spec in enumerate(specs)]

        def attach(results: list[Tensor]) -> None:
            # Results may be independent, so a backward pass from one must not free the node.
            node = track([results[i] for i in self.outputs], leaves, vjp)
            node.lasting, node.optional = len(self.outputs) > 1, self._optional

        return attach


def _differentiable(
    edges: Sequence[autograd.Edge | None], leaves: Iterable[int]
) -> Iterator[tuple[int, autograd.Edge]]:
    """Yield the edges that lead to one of these leaf ids and whose history is not yet freed."""
    reaches_leaf: set[object] = set(leaves)
    freed: set[object] = set()

    def node_of(edge: autograd.Edge | None) -> object:
        return edge[0] if isinstance(edge, tuple) else id(edge)

    for node in autograd.history(edges)[0]:
        ends = set(map(node_of, node.edges))
        if node.vjp is None or not freed.isdisjoint(ends):
            freed.add(node)
        elif not reaches_leaf.isdisjoint(ends):
            reaches_leaf.add(node)
    return (
        (i, edge)
        for i, edge in enumerate(edges)
        if edge is not None and node_of(edge) in reaches_leaf
    )
