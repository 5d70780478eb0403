"""The graph of how tensors were made, and the walk back through it.

What flows back for a complex tensor is the conjugate of the gradient that users see, so that the
rule of an analytic function is the same for real and complex numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from polytape._base.errors import GradientError, PluginError
from polytape._tensor.context import as_written, grad_enabled, gradient_hooks, replicas, setting

if TYPE_CHECKING:
    from polytape._tensor.tensor import Tensor

# Where a gradient goes: to a result of a node, or to a leaf.
Edge: TypeAlias = "tuple[Node, int] | Tensor"
Vjp: TypeAlias = "Callable[[Node, list[Tensor | None], list[bool]], Sequence[Tensor | None]]"

_order = itertools.count()


class Node:
    """One op or `jit` call. `vjp(node, gradients, wanted)` gives its operands' gradients.

    If gradients are enabled while it runs, those must have a history of their own.
    """

    __slots__ = ("edges", "lasting", "order", "results", "vjp")

    def __init__(self, vjp: Vjp, edges: Sequence[Edge | None], results: int) -> None:
        self.vjp: Vjp | None = vjp
        self.edges = edges
        self.results = results
        self.order = next(_order)
        self.lasting = False


def _unchanged(node: Node, gradients: list[Tensor | None], wanted: list[bool]) -> list[Any]:
    return gradients


# The history of a gradient whose graph was not kept, and of all that comes from such alone. It
# holds nothing, so that a running sum of gradients stays small, and refuses a second derivative.
FIRST_ORDER = (Node(_unchanged, (), 1), 0)


def passing_on(edge: Edge) -> tuple[Node, int]:
    """The origin of a tensor that has another's value."""
    return FIRST_ORDER if edge is FIRST_ORDER else (Node(_unchanged, [edge], 1), 0)


def constant(edges: Sequence[Edge]) -> tuple[Node, int]:
    """The origin of a tensor whose gradient for each of these is zero."""
    return Node(lambda node, *_: [None] * len(node.edges), edges, 1), 0


def key(edge: Edge) -> object:
    """A dict key for an edge; tensors compare by element."""
    return edge if isinstance(edge, tuple) else id(edge)


def history(
    edges: Iterable[Edge | None], ends: Container[object] = ()
) -> tuple[list[Node], list[Tensor]]:
    """The nodes behind these edges and before the `ends`, oldest first, and the leaves."""
    nodes: set[Node] = set()
    leaves: dict[int, Tensor] = {}
    stack = list(edges)
    while stack:
        edge = stack.pop()
        if not isinstance(edge, tuple):
            if edge is not None:
                leaves[id(edge)] = edge
        elif edge[0] not in nodes and edge not in ends:
            nodes.add(edge[0])
            stack += edge[0].edges
    return sorted(nodes, key=lambda node: node.order), list(leaves.values())


def reaches_beyond(edges: Iterable[Edge], leaves: Container[int]) -> bool:
    """Whether they come from anything but the leaves with these ids."""
    nodes, found = history(edges)
    return FIRST_ORDER[0] in nodes or any(id(leaf) not in leaves for leaf in found)


def gradients(
    seeds: Sequence[tuple[Edge, Tensor]],
    targets: Sequence[Edge],
    *,
    retain: bool,
    create: bool = False,
    inner: bool = False,
) -> list[Tensor | None]:
    """What flows from the seeds to each target. Unless retained, the graph is used up.

    With `create`, the gradients have a history. An `inner` walk is part of one op's VJP.
    """
    kept = {key(target) for target in targets}
    nodes, _ = history((edge for edge, _ in seeds), kept if inner else ())
    if any(node.vjp is None for node in nodes):
        raise GradientError(
            "this graph was freed by an earlier backward(): pass retain_graph=True to that one"
        )
    useful = set(kept)
    for node in nodes:
        if any(edge is not None and key(edge) in useful for edge in node.edges):
            useful.update((node, i) for i in range(node.results))
    if nodes and nodes[0] is FIRST_ORDER[0]:
        _refuse_second_order([edge for edge, _ in seeds], kept if len(kept) == 1 else ())
    sums: dict[object, Tensor] = {}

    def add(edge: Edge, gradient: Tensor) -> None:
        earlier = sums.get(key(edge))
        sums[key(edge)] = gradient if earlier is None else earlier + gradient

    with as_written(), setting(grad_enabled, create):
        for edge, seed in seeds:
            add(edge, seed)
        for node in reversed(nodes):
            results = [(node, i) for i in range(node.results)]
            incoming = [sums.get(r) if r in kept else sums.pop(r, None) for r in results]
            wanted = [edge is not None and key(edge) in useful for edge in node.edges]
            if node.vjp and any(wanted) and any(g is not None for g in incoming):
                found = node.vjp(node, incoming, wanted)
                for source, gradient in zip(node.edges, found, strict=True):
                    if source is not None and gradient is not None:
                        add(source, gradient)
                if not (retain or node.lasting):
                    node.vjp, node.edges = None, ()
        ends = [sums.get(key(target)) for target in targets]
        return [None if g is None else g._copy()._follow(g) for g in ends]


def _refuse_second_order(edges: list[Edge], targets: Container[object]) -> None:
    """What lies behind the only target has no bearing on its gradient."""
    if FIRST_ORDER[0] in history(edges, targets)[0]:
        raise GradientError(
            "this needs a second derivative, as it goes back through the result of grad(): pass "
            "create_graph=True to that call, or detach() its result to take it as a constant"
        )


def check_loss(loss: Tensor, tensors: Sequence[Tensor]) -> None:
    """Call this before going back from a loss with no gradient given."""
    if (sharing := replicas.get()) is not None:
        sharing.check_loss(loss, tensors)


def hooked(
    tensors: Sequence[Tensor], found: Sequence[Tensor | None], *, added: bool, create: bool = False
) -> list[Tensor | None]:
    """What flowed back to the tensors, as users see it: conjugated, and through any hooks."""
    with as_written(), setting(grad_enabled, create):
        known = {i: gradient.conj() for i, gradient in enumerate(found) if gradient is not None}
        for hook in gradient_hooks.get():
            with setting(gradient_hooks, ()):
                given = hook([tensors[i] for i in known], list(known.values()), added)
            if [getattr(x, "spec", None) for x in given or ()] != [x.spec for x in known.values()]:
                raise PluginError("a gradient hook must return tensors like the gradients it got")
            known = dict(zip(known, given or (), strict=True))
    for gradient in known.values():
        gradient._copy_of = None
    return [known.get(i) for i in range(len(found))]
