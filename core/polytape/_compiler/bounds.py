"""Value range analysis: an interval that holds every element of an integer value.

%1 = positions(size=8)     # 0 to 7
%2 = remainder(%0, 4)      # 0 to 3, whatever %0 holds
%3 = add(%1, %2)           # 0 to 10
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from polytape._base.dtypes import Spec
from polytape._base.op import Attrs, IndexMap
from polytape._tape.graph import Graph
from polytape._tensor.checks import Bounds, bounds_of

Interval = tuple[int, int]
_Rule = Callable[[Sequence[Interval], Sequence[Spec], Attrs], Bounds]


def _hull(numbers: Iterable[int]) -> Interval:
    ordered = sorted(numbers)
    return ordered[0], ordered[-1]


def _at_corners(function: Callable[..., int]) -> _Rule:
    """For a function that is monotonic in each operand while the others are fixed."""
    return lambda given, *_: _hull(itertools.starmap(function, itertools.product(*given)))


def _sum(given: Sequence[Interval], specs: Sequence[Spec], attrs: Attrs) -> Interval:
    terms = math.prod(specs[0].shape[axis] for axis in attrs["axes"])
    return given[0][0] * terms, given[0][1] * terms


def _matmul(given: Sequence[Interval], specs: Sequence[Spec], attrs: Attrs) -> Interval:
    return _hull(a * b * specs[0].shape[-1] for a, b in itertools.product(*given))


def _quotient(given: Sequence[Interval], specs: Sequence[Spec], attrs: Attrs) -> Bounds:
    return _at_corners(operator.floordiv)(given, specs, attrs) if given[1][0] > 0 else None


_OF_INTEGERS: dict[str, _Rule] = {
    **dict.fromkeys(("astype", "copy", "gather", "max", "min", "sort"), lambda given, *_: given[0]),
    "add": _at_corners(operator.add),
    "subtract": _at_corners(operator.sub),
    "multiply": _at_corners(operator.mul),
    "maximum": _at_corners(max),
    "minimum": _at_corners(min),
    "clip": _at_corners(lambda x, low, high: min(max(x, low), high)),
    "floor_divide": _quotient,
    "remainder": lambda given, *_: (0, given[1][1] - 1) if given[1][0] > 0 else None,
    "where": lambda given, *_: _hull([*given[1], *given[2]]),
    "concat": lambda given, *_: _hull(itertools.chain(*given)),
    "take": lambda given, *_: _hull([*given[0], 0]),
    "sum": _sum,
    "matmul": _matmul,
}
# For the ops that give positions: how many there are.
_COUNTS: dict[str, Callable[[Sequence[Spec], Attrs], int]] = {
    "positions": lambda _, attrs: attrs["size"],
    "argmax": lambda specs, attrs: specs[0].shape[attrs["axes"][0]],
    "argmin": lambda specs, attrs: specs[0].shape[attrs["axes"][0]],
    "argsort": lambda specs, attrs: specs[0].shape[attrs["axis"]],
    "searchsorted": lambda specs, _: specs[0].size + 1,
}


def value_bounds(graph: Graph) -> list[Bounds]:
    """The bounds of each value. One that may wrap has those of its dtype."""
    bounds = [bounds_of(spec.dtype) for spec in graph.values]
    for value, array in graph.constants.items():
        if bounds[value] and array.size:
            bounds[value] = int(array.min()), int(array.max())
    for command in graph.commands:
        if len(command.results) != 1 or (whole := bounds[command.result]) is None:
            continue
        name, specs = command.op.name, [graph.values[value] for value in command.operands]
        given = [found for value in command.operands if (found := bounds[value])]
        if name in _COUNTS:
            found = 0, max(_COUNTS[name](specs, command.attrs) - 1, 0)
        elif len(given) < len(specs):
            continue
        elif isinstance(command.op.lowering, IndexMap):
            found = given[0]
        elif name in _OF_INTEGERS:
            found = _OF_INTEGERS[name](given, specs, command.attrs)
        else:
            continue
        if found and whole[0] <= found[0] and found[1] <= whole[1]:
            bounds[command.result] = found
    return bounds
