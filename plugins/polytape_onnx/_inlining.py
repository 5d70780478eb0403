"""How large and how deep a model is once its functions are inlined."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

from onnx import AttributeProto, FunctionProto, NodeProto

from polytape_onnx._errors import ModelError
from polytape_onnx._limits import DEEPEST, MOST_NODES, at_most

FunctionKey: TypeAlias = tuple[str, str, str]  # The domain, the name and the overload.


def check_inlining(
    nodes: Iterable[NodeProto], functions: Mapping[FunctionKey, FunctionProto]
) -> None:
    """Count without inlining, as twenty functions that each call the next twice are a million."""
    bodies: dict[FunctionKey | None, tuple[Counter[FunctionKey], dict[FunctionKey, int]]] = {}
    waiting: list[FunctionKey | None] = [None]  # The model's own graph.
    while waiting:
        if (key := waiting.pop()) not in bodies:
            bodies[key] = _census(nodes if key is None else functions[key].node)
            waiting += bodies[key][0].keys() & functions.keys()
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
        at_most(sizes[key], MOST_NODES, "nodes, with those of each call of a function,")
        at_most(depths[key], DEEPEST, "levels of branches and functions")


def _census(nodes: Iterable[NodeProto]) -> tuple[Counter[FunctionKey], dict[FunctionKey, int]]:
    """How often each op occurs, and within how many subgraphs at most."""
    counts, levels, waiting = Counter[FunctionKey](), dict[FunctionKey, int](), [(nodes, 0)]
    while waiting:
        nodes, level = waiting.pop()
        at_most(level, DEEPEST, "levels of branches and functions")
        for node in nodes:
            counts[op := (node.domain, node.op_type, node.overload)] += 1
            levels[op] = max(levels.get(op, 0), level)
            waiting += (
                (a.g.node, level + 1) for a in node.attribute if a.type == AttributeProto.GRAPH
            )
    return counts, levels
