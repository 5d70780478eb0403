"""Checks the size and depth that a model would have with its functions inlined."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

from onnx import AttributeProto, FunctionProto, NodeProto

from polytape_onnx._errors import ModelError
from polytape_onnx._limits import MAX_NESTING, MAX_NODES, check_limit

FunctionKey: TypeAlias = tuple[str, str, str]  # The domain, the name and the overload.


def check_inlining(
    nodes: Iterable[NodeProto], functions: Mapping[FunctionKey, FunctionProto]
) -> None:
    """Count without inlining: twenty functions that each call the next twice are 2**20 nodes."""
    bodies: dict[FunctionKey | None, tuple[Counter[FunctionKey], dict[FunctionKey, int]]] = {}
    pending: list[FunctionKey | None] = [None]  # The model's own graph.
    while pending:
        key = pending.pop()
        if key not in bodies:
            bodies[key] = _count_ops(nodes if key is None else functions[key].node)
            pending += bodies[key][0].keys() & functions.keys()
    calls = {key: counts.keys() & functions.keys() for key, (counts, _) in bodies.items()}
    try:
        order = list(TopologicalSorter[FunctionKey | None](calls).static_order())
    except CycleError as error:
        domain, name, _ = error.args[1][0]
        raise ModelError(f"the function {domain}.{name} calls itself") from None
    sizes: dict[FunctionKey | None, int] = {}
    depths: dict[FunctionKey | None, int] = {}
    for key in order:
        counts, levels = bodies[key]
        sizes[key] = sum(count * (1 + sizes.get(op, 0)) for op, count in counts.items())
        depths[key] = max(
            (level + depths.get(op, -1) + 1 for op, level in levels.items()), default=0
        )
        check_limit(sizes[key], MAX_NODES, "nodes after inlining functions")
        check_limit(depths[key], MAX_NESTING, "levels of branches and functions")


def _count_ops(nodes: Iterable[NodeProto]) -> tuple[Counter[FunctionKey], dict[FunctionKey, int]]:
    """Return how often each op occurs, and the deepest subgraph level at which it does."""
    counts, levels, pending = Counter[FunctionKey](), dict[FunctionKey, int](), [(nodes, 0)]
    while pending:
        nodes, level = pending.pop()
        check_limit(level, MAX_NESTING, "levels of branches and functions")
        for node in nodes:
            op = node.domain, node.op_type, node.overload
            counts[op] += 1
            levels[op] = max(levels.get(op, 0), level)
            pending += (
                (a.g.node, level + 1) for a in node.attribute if a.type == AttributeProto.GRAPH
            )
    return counts, levels
