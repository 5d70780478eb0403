"""The autograd graph and the backward pass over it.

For complex tensors, the backward pass carries the conjugate of the gradient that users see. This
lets an analytic function use the same VJP for real and complex numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from polytape._base.errors import GradientError, PluginError
from polytape._tensor.context import (
    grad_enabled,
    gradient_hooks,
    no_grad_or_autocast,
    replicas,
    setting,
)

if TYPE_CHECKING:
    from polytape._tensor.tensor import Tensor

# The destination of a gradient: one result of a node, or a leaf tensor.
Edge: TypeAlias = "tuple[Node, int] | Tensor"
Vjp: TypeAlias = "Callable[[Node, list[Tensor | None], list[bool]], Sequence[Tensor | None]]"

_order = itertools.count()


class Node:
    """One op or `jit` call in the autograd graph.

    Attributes:
        vjp: `vjp(node, gradients, wanted)` returns the operands' gradients. If it runs with
            gradients enabled, these must be differentiable. It is None once the node is freed.
        edges: Where each operand's gradient goes.
        results: The number of results.
        order: Increases in order of creation, which is a topological order.
        lasting: Whether the node survives a backward pass that frees the graph.
        optional: The positions of the edges that only some branches of a `cond` use. The VJP gives
            them zeros where a Python branch would give them no gradient.
    """

    __slots__ = ("edges", "lasting", "optional", "order", "results", "vjp")

    def __init__(self, vjp: Vjp, edges: Sequence[Edge | None], results: int) -> None:
        self.vjp: Vjp | None = vjp
        self.edges = edges
        self.results = results
        self.order = next(_order)
        self.lasting = False
        self.optional: Collection[int] = ()


def _identity_vjp(node: Node, gradients: list[Tensor | None], wanted: list[bool]) -> list[Any]:
    return gradients


# Marks a gradient that was computed without `create_graph`, and any tensor that depends only on
# such gradients. Differentiating through it raises. It refers to no other node, so a running sum of
# gradients does not grow the graph.
FIRST_ORDER = (Node(_identity_vjp, (), 1), 0)


def identity_node(edge: Edge) -> tuple[Node, int]:
    """Return the `grad_node` of a tensor that passes its gradient unchanged to `edge`."""
    return FIRST_ORDER if edge is FIRST_ORDER else (Node(_identity_vjp, [edge], 1), 0)


def skip_identities(edge: Edge | None) -> Edge | None:
    """Return the op or the leaf that an edge leads to, or None if it needs no gradient."""
    while isinstance(edge, tuple) and edge[0].vjp is _identity_vjp:
        edge = edge[0].edges[0] if edge[0].edges else None
    return edge


def zero_node(edges: Sequence[Edge]) -> tuple[Node, int]:
    """Return the `grad_node` of a tensor whose derivative with respect to these edges is zero."""
    return Node(lambda node, *_: [None] * len(node.edges), edges, 1), 0


def edge_key(edge: Edge) -> object:
    """Return a dict key for an edge. A tensor cannot be one, because `==` is elementwise."""
    return edge if isinstance(edge, tuple) else id(edge)


def history(
    edges: Iterable[Edge | None], ends: Container[object] = ()
) -> tuple[list[Node], list[Tensor]]:
    """Return the nodes, oldest first, and the leaves that these edges reach before the `ends`."""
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


def optional_leaves(
    edges: Iterable[Edge | None], nodes: Sequence[Node], leaves: Iterable[Tensor]
) -> list[Tensor]:
    """Return the leaves of the edges' `history` that only some branches of a `cond` reach."""
    if not any(node.optional for node in nodes):
        return []
    certain = {edge[0] if isinstance(edge, tuple) else id(edge) for edge in edges}
    for node in reversed(nodes):
        if node in certain:
            kept = (edge for i, edge in enumerate(node.edges) if i not in node.optional)
            certain.update(edge[0] if isinstance(edge, tuple) else id(edge) for edge in kept)
    return [leaf for leaf in leaves if id(leaf) not in certain]


def reaches_beyond(edges: Iterable[Edge], leaves: Container[int]) -> bool:
    """Return whether these edges depend on anything but the leaves with the given ids."""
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
    """Run a backward pass, and return the gradient of each target, or None if none reaches it.

    Args:
        seeds: The edges to start from, each with its incoming gradient.
        targets: The edges whose gradients are wanted.
        retain: Keep the graph instead of freeing each node after use.
        create: Make the gradients differentiable.
        inner: The pass is part of one op's VJP, so it must stop at the targets.
    """
    kept = {edge_key(target) for target in targets}
    nodes, _ = history((edge for edge, _ in seeds), kept if inner else ())
    if any(node.vjp is None for node in nodes):
        raise GradientError(
            "this graph was freed by an earlier backward(): pass retain_graph=True to that call"
        )
    needed = set(kept)
    for node in nodes:
        if any(edge is not None and edge_key(edge) in needed for edge in node.edges):
            needed.update((node, i) for i in range(node.results))
    if nodes and nodes[0] is FIRST_ORDER[0]:
        _refuse_second_order([edge for edge, _ in seeds], kept if len(kept) == 1 else ())
    totals: dict[object, Tensor] = {}

    def add(edge: Edge, gradient: Tensor) -> None:
        earlier = totals.get(edge_key(edge))
        totals[edge_key(edge)] = gradient if earlier is None else earlier + gradient

    with no_grad_or_autocast(), setting(grad_enabled, create):
        for edge, seed in seeds:
            add(edge, seed)
        for node in reversed(nodes):
            results = [(node, i) for i in range(node.results)]
            incoming = [totals.get(r) if r in kept else totals.pop(r, None) for r in results]
            wanted = [edge is not None and edge_key(edge) in needed for edge in node.edges]
            if node.vjp and any(wanted) and any(g is not None for g in incoming):
                found = node.vjp(node, incoming, wanted)
                for source, gradient in zip(node.edges, found, strict=True):
                    if source is not None and gradient is not None:
                        add(source, gradient)
                if not (retain or node.lasting):
                    node.vjp, node.edges = None, ()
        ends = [totals.get(edge_key(target)) for target in targets]
        return [None if g is None else g.shallow_copy()._inherit_history(g) for g in ends]


def _refuse_second_order(edges: list[Edge], targets: Container[object]) -> None:
    """Raise if the pass would reach `FIRST_ORDER`. The history of a sole target does not count."""
    if FIRST_ORDER[0] in history(edges, targets)[0]:
        raise GradientError(
            "differentiating the result of grad() needs a second derivative: pass "
            "create_graph=True to that call, or detach() its result to treat it as a constant"
        )


def check_loss(loss: Tensor, tensors: Sequence[Tensor]) -> None:
    """Let data-parallel replicas check a loss, before a backward pass with no explicit gradient."""
    if (sharing := replicas.get()) is not None:
        sharing.check_loss(loss, tensors)


def apply_hooks(
    tensors: Sequence[Tensor], found: Sequence[Tensor | None], *, added: bool, create: bool = False
) -> list[Tensor | None]:
    """Convert the results of a backward pass for the user: conjugate them and run the hooks."""
    with no_grad_or_autocast(), setting(grad_enabled, create):
        known = {i: gradient.conj() for i, gradient in enumerate(found) if gradient is not None}
        for hook in gradient_hooks.get():
            with setting(gradient_hooks, ()):
                given = hook([tensors[i] for i in known], list(known.values()), added)
            if [getattr(x, "spec", None) for x in given or ()] != [x.spec for x in known.values()]:
                raise PluginError(
                    "a gradient hook must return one tensor for each gradient, of the same shape "
                    "and dtype"
                )
            known = dict(zip(known, given or (), strict=True))
    for gradient in known.values():
        gradient._view_info = None
    return [known.get(i) for i in range(len(found))]
