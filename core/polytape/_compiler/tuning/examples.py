"""Chooses the example sizes at which a dynamic graph, and each of its kernels, is planned.

Heuristics see only examples. Whatever a plan relies on for its results is a guard instead.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from polytape._base.symbolic import polynomials as poly
from polytape._base.symbolic.guards import Guard
from polytape._base.symbolic.polynomials import Variable
from polytape._base.symbolic.sizes import (
    evaluate,
    is_size,
    size_of,
    substitute,
    terms_of,
    variables_in,
)
from polytape._tape.dimensions import Sizes, guards_of_rules
from polytape._tape.graph import Graph

_TYPICAL_ELEMENTS, _TYPICAL_LEAST = 1 << 20, 9
_MAX_DOUBLINGS = 31


class Domain:
    """The sizes at which a graph is valid, and none of its dynamic axes is empty.

    Attributes:
        variables: The graph's dimensions.
        scaled: The names of those that its shapes depend on.
    """

    def __init__(self, graph: Graph, conditions: Iterable[Guard] = ()) -> None:
        axes = dict.fromkeys(size for spec in graph.values for size in spec.shape)
        self.variables = graph.variables
        self.scaled = {variable.name for variable in variables_in(list(axes))}
        names = {variable.name for variable in self.variables}
        self._guards = [
            *(Guard(terms_of(size - 1), ">=") for size in axes if is_size(size)),
            *guards_of_rules(graph),
            *(x for x in conditions if names.issuperset(_names(x))),
        ]

    def __contains__(self, sizes: Mapping[str, int]) -> bool:
        known: dict[object, int] = {}
        is_bounded = all(variable.admits(sizes[variable.name]) for variable in self.variables)
        return is_bounded and all(guard.holds(sizes, known) for guard in self._guards)

    def least(self, variable: Variable, size: int) -> int:
        """Return the dimension's smallest size that the guards on it alone allow, up to `size`."""
        own = [x for x in self._guards if x.relation == ">=" and _names(x) == [variable.name]]
        sizes = range(
            size - (size - variable.low) // variable.step * variable.step, size, variable.step
        )
        sizes = sizes[-(2**31) :]
        first = bisect.bisect(
            sizes, False, key=lambda n: all(x.holds({variable.name: n}, {}) for x in own)
        )
        return sizes.start + first * variable.step

    def grown(
        self, start: Mapping[str, int], names: Iterable[str], work: int, elements: float
    ) -> Sizes:
        """Multiply these dimensions by one factor, so that `work` is about `elements`."""
        names = set(names)

        def at(exponent: int) -> Sizes:
            factor = 2 ** (exponent / 8)
            sizes = {x.name: start[x.name] for x in self.variables}
            scaled = (x for x in self.variables if x.name in names)
            return sizes | {x.name: _nearest(x, start[x.name] * factor) for x in scaled}

        exponents = range(-8 * _MAX_DOUBLINGS, 8 * _MAX_DOUBLINGS)
        key: Callable[[int], int] = lambda exponent: evaluate(work, at(exponent), {})  # noqa: E731
        return at(exponents[min(bisect.bisect(exponents, elements, key=key), len(exponents) - 1)])

    def typical(self, graph: Graph, sizes: Mapping[str, int]) -> Sizes:
        """Return sizes like these, but large enough that the plan suits large tensors."""
        found = {x.name: sizes[x.name] for x in self.variables}
        start = found | {
            x.name: _nearest(x, max(sizes[x.name], _TYPICAL_LEAST))
            for x in self.variables
            if x.name in self.scaled
        }
        work = largest_tensor(graph, range(len(graph.values)), start)
        if work is not None and evaluate(work, start, {}) < _TYPICAL_ELEMENTS:
            grown = self.grown(start, self.scaled, work, _TYPICAL_ELEMENTS)
            start = grown if grown in self else start
        return start if start in self else found


def _names(guard: Guard) -> list[str]:
    return [variable.name for variable in poly.variables(guard.difference)]


def _nearest(variable: Variable, size: float) -> int:
    """Return an allowed size near this one. It is odd if it can be, so that nothing divides it."""
    _, low, high, _, step, offset, _ = variable
    least, most = -((offset - low) // step), math.inf if high is None else (high - offset) // step
    return int(min(max(int((size - offset) / step) | 1, 3, least), most)) * step + offset


def largest_tensor(graph: Graph, values: Iterable[int], sizes: Mapping[str, int]) -> int | None:
    """Return the size of the largest of these values that is dynamic."""
    found = (graph.values[value].size for value in values)
    dynamic = dict.fromkeys(size for size in found if is_size(size))
    return max(dynamic, key=lambda size: evaluate(size, sizes, {}), default=None)


def with_variables(graph: Graph, variables: Sequence[Variable]) -> Graph:
    """Return the graph with other examples or limits for its dimensions."""
    return substitute(graph, {x.name: size_of(poly.dimension(x)) for x in variables})
