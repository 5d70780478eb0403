"""The graph of how tensors were made, and the walk back through it.

What flows back for a complex tensor is the conjugate of the gradient that users see, so that the
rule of an analytic function is the same for real and complex numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from polytape._base.errors import GradientError, PluginError
from polytape._tensor.context import as_written, gradient_hooks, setting

if TYPE_CHECKING:
    from polytape._tensor.tensor import Tensor

# Where a gradient goes: to a result of a node, or to a leaf.
Edge: TypeAlias = "tuple[Node, int] | Tensor"
Pull: TypeAlias = "Callable[[list[Tensor | None], list[bool]], Sequence[Tensor | None]]"

_order = itertools.count()


class Node:
    """One op or `jit` call. `pull(gradients, wanted)` gives its operands' gradients."""

    __slots__ = ("edges", "lasting", "order", "pull", "results")

    def __init__(self, pull: Pull, edges: Sequence[Edge | None], results: int) -> None:
        self.pull: Pull | None = pull
        self.edges = edges
        self.results = results
        self.order = next(_order)
        self.lasting = False


def passing_on(edge: Edge) -> tuple[Node, int]:
    """The origin of a tensor that has another's value."""
    return Node(lambda gradients, _: gradients, [edge], 1), 0


def key(edge: Edge) -> object:
    """A dict key for an edge; tensors compare by element."""
    return edge if isinstance(edge, tuple) else id(edge)


def history(edges: Iterable[Edge | None]) -> tuple[list[Node], list[Tensor]]:
    """The nodes behind these edges, oldest first, and the leaves."""
    nodes: set[Node] = set()
    leaves: dict[int, Tensor] = {}
    stack = list(edges)
    while stack:
        edge = stack.pop()
        if not isinstance(edge, tuple):
            if edge is not None:
                leaves[id(edge)] = edge
        elif edge[0] not in nodes:
            nodes.add(edge[0])
            stack += edge[0].edges
    return sorted(nodes, key=lambda node: node.order), list(leaves.values())


def gradients(
    seeds: Sequence[tuple[Edge, Tensor]], targets: Sequence[Edge], *, retain: bool
) -> list[Tensor | None]:
    """What flows from the seeds to each target. Unless retained, the graph is used up."""
    nodes, _ = history(edge for edge, _ in seeds)
    if any(node.pull is None for node in nodes):
        raise GradientError(
            "this graph was freed by an earlier backward(): pass retain_graph=True to that one"
        )
    kept = {key(target) for target in targets}
    useful = set(kept)
    for node in nodes:
        if any(edge is not None and key(edge) in useful for edge in node.edges):
            useful.update((node, i) for i in range(node.results))
    sums: dict[object, Tensor] = {}

    def add(edge: Edge, gradient: Tensor) -> None:
        earlier = sums.get(key(edge))
        sums[key(edge)] = gradient if earlier is None else earlier + gradient

    with as_written():
        for edge, seed in seeds:
            add(edge, seed)
        for node in reversed(nodes):
            results = [(node, i) for i in range(node.results)]
            incoming = [sums.get(r) if r in kept else sums.pop(r, None) for r in results]
            wanted = [edge is not None and key(edge) in useful for edge in node.edges]
            if node.pull and any(wanted) and any(g is not None for g in incoming):
                for source, gradient in zip(node.edges, node.pull(incoming, wanted), strict=True):
                    if source is not None and gradient is not None:
                        add(source, gradient)
                if not (retain or node.lasting):
                    node.pull, node.edges = None, ()
    return [None if (g := sums.get(key(target))) is None else g.detach() for target in targets]


def hooked(
    tensors: Sequence[Tensor], found: Sequence[Tensor | None], *, added: bool
) -> list[Tensor | None]:
    """What flowed back to the tensors, as users see it: conjugated, and through any hooks."""
    with as_written():
        known = {i: gradient.conj() for i, gradient in enumerate(found) if gradient is not None}
        for hook in gradient_hooks.get():
            with setting(gradient_hooks, ()):
                given = hook([tensors[i] for i in known], list(known.values()), added)
            if [getattr(x, "spec", None) for x in given or ()] != [x.spec for x in known.values()]:
                raise PluginError("a gradient hook must return tensors like the gradients it got")
            known = dict(zip(known, given or (), strict=True))
    return [known.get(i) for i in range(len(found))]
