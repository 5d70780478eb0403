"""Finds the axes that a value of a fusion group really varies along, by tracing one element.

broadcast_to(mask[:, None, None, :], (B, H, L, S)) & (iota(L) >= iota(S))
varies along B, L and S, and its only load along B and S
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from polytape._base.dtypes import int32
from polytape._kernel import ir
from polytape._kernel.builder import Builder
from polytape._kernel.dead_code import defined_and_used, walk
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._tape.graph import Graph
from polytape._templates.fused import Element, Fused


def dependence(
    body: Graph, shape: Sequence[int], element: Callable[[list[Index]], Element]
) -> tuple[frozenset[int], list[frozenset[int]]]:
    """Return the axes that an element depends on, and those of each load that it needs."""
    names = [ir.Name(f"axis{axis}", int32) for axis in range(len(shape))]
    index = [
        Index.symbol(x, n) if n not in (0, 1) else Index()
        for x, n in zip(names, shape, strict=True)
    ]
    traced = ir.KernelBody(1, 1)
    with Builder(traced).active():
        memory = [Memory(value, x.dtype, x.size) for value, x in enumerate(body.values)]
        Fused(body, memory).at(*element(index))
    axes: dict[ir.Term, frozenset[int]] = {x: frozenset({axis}) for axis, x in enumerate(names)}
    used_anywhere, loads = frozenset[int](), []
    for statement in walk(traced.statements):
        defined, used = defined_and_used(statement)
        own = frozenset[int]().union(*(axes.get(term, ()) for term in used))
        axes.update(dict.fromkeys(defined, own))
        used_anywhere |= own
        if isinstance(statement, ir.Load):
            loads.append(own)
    return used_anywhere, loads
