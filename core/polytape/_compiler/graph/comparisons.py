"""Comparison folding: an integer comparison that value ranges decide becomes a constant.

    %1 = positions(size=length)
    %2 = greater_equal(%1, 0)      ->    %2 = broadcast_to(True, shape=(length,))

With static sizes, constant folding does this. It lets later rewrites see that a mask is broadcast.
"""

from __future__ import annotations

import functools

import numpy as np

from polytape._base.dtypes import Shape, kind
from polytape._base.symbolic.bounds import always_at_most, always_less
from polytape._compiler.graph.splice import Replacement, Splicer, record, splice
from polytape._compiler.graph.value_ranges import value_bounds
from polytape._compiler.target import Target
from polytape._tape.graph import Command, Graph
from polytape._tensor.tensor import Tensor

# Each as `a < b`: whether the operands are swapped, and whether the result is negated.
_AS_LESS = {
    "less": (False, False),
    "greater": (True, False),
    "greater_equal": (False, True),
    "less_equal": (True, True),
}


def fold_comparisons(graph: Graph, target: Target) -> Graph:
    comparisons = [
        command
        for command in (graph.commands if graph.variables else ())
        if command.op.name in _AS_LESS
        and all(kind(graph.values[value].dtype) in "ui" for value in command.operands)
    ]
    bounds = value_bounds(graph) if comparisons else []
    replacements: dict[Command, Replacement] = {}
    for command in comparisons:
        is_swapped, is_negated = _AS_LESS[command.op.name]
        a, b = (bounds[value] for value in command.operands[:: -1 if is_swapped else 1])
        assert a is not None and b is not None
        is_less = always_less(a[1], b[0])
        if is_less or always_at_most(b[1], a[0]):
            shape = graph.values[command.result].shape
            replacements[command] = functools.partial(_splat, is_less != is_negated, shape)
    return splice(graph, replacements)


def _splat(truth: bool, shape: Shape, splicer: Splicer) -> Tensor:
    return record("broadcast_to", np.array(truth), shape=shape)
