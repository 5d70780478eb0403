"""Decides which dimensions of a graph stay dynamic in a plan, and has the graph planned.

A plan serves all sizes that pass its guards. A dimension is fixed for one plan if a kernel needs
its value, if only that value empties a tensor, or if that turns the model's GEMMs into GEMVs.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from polytape._base.errors import ShapeError
from polytape._base.symbolic.bounds import identical
from polytape._base.symbolic.guards import Guard, NeedsValue, PlanGuards
from polytape._base.symbolic.polynomials import Variable, dimension
from polytape._base.symbolic.sizes import (
    evaluate,
    is_size,
    is_static,
    size_of,
    substitute,
    variables_in,
)
from polytape._compiler.launch.plan import Plan
from polytape._compiler.tuning.examples import Domain, with_variables
from polytape._tape.dimensions import Sizes, specialize
from polytape._tape.graph import Graph

T = TypeVar("T")

_LINEAR = ("linear", "quantized_linear", "matmul")
_MAX_SIZE = 2**31
_MAX_VECTORS = 64  # The most rows that a GEMV or a skinny GEMM takes.


class Planned(NamedTuple, Generic[T]):
    """What was compiled with the dimensions in `fixed`, and the limits of the other ones."""

    result: T
    fixed: Sizes
    variables: Sequence[Variable]
    narrowed: list[Variable]  # It serves only sizes for which `DynamicGraph.narrowed` gives these.

    def admits(self, sizes: Mapping[str, int]) -> bool:
        is_same = all(sizes[name] == size for name, size in self.fixed.items())
        return is_same and all(x.admits(sizes[x.name]) for x in self.variables)


class DynamicGraph:
    """A graph without guards, all of whose calls meet the `conditions`."""

    def __init__(self, graph: Graph, conditions: Sequence[Guard] = ()) -> None:
        self.graph, self.conditions = graph, conditions
        self.names = [variable.name for variable in graph.variables]
        self._axes = _with_names(n for spec in graph.values for n in spec.shape if is_size(n))
        self._empty_ranges: dict[int, Variable | None] = {}
        operands = (
            [graph.values[value].shape for value in command.operands[:2]]
            for command in graph.commands
            if command.op.name in _LINEAR
        )
        self._rows = _with_names(
            math.prod(x[:-1]) for x, weight in operands if len(weight) == 2 and is_static(weight)
        )

    def names_to_fix(self, sizes: Mapping[str, int]) -> set[str]:
        """Return the dimensions for which a plan at these sizes should not be a general one."""
        known: dict[Any, Any] = {}
        found = {
            name
            for axis, names in self._axes
            if not evaluate(axis, sizes, known) and self._emptying(axis, sizes) is None
            for name in names
        }
        varying = {name for _, names in self._rows for name in names}
        if all(sizes[name] == 1 for name in varying) and all(
            evaluate(rows, sizes, known) <= _MAX_VECTORS for rows, _ in self._rows
        ):
            found |= varying
        return found

    def narrowed(self, sizes: Mapping[str, int]) -> list[Variable]:
        """Return the ranges in which axes are empty as they are now, as `x[64:]` is up to 64."""
        known: dict[Any, Any] = {}
        empty = (axis for axis, _ in self._axes if not evaluate(axis, sizes, known))
        found = filter(None, (self._emptying(axis, sizes) for axis in empty))
        return list({x.name: x for x in sorted(found, key=lambda x: -(x.high or 0))}.values())

    def _emptying(self, axis: int, sizes: Mapping[str, int]) -> Variable | None:
        if axis not in self._empty_ranges:
            self._empty_ranges[axis] = _empty_range(axis)
        found = self._empty_ranges[axis]
        return found if found and found.admits(sizes[found.name]) else None

    def plan(
        self,
        sizes: Mapping[str, int],
        fixed: set[str],
        compile_graph: Callable[[Graph, Sizes], T],
        plan_of: Callable[[T], Plan],
    ) -> Planned[T]:
        """Compile a plan that covers these sizes. `compile_graph` gets those that stay dynamic."""
        narrowed = self.narrowed(sizes)
        limited = [x._replace(example=sizes[x.name]) for x in narrowed]
        whole = with_variables(self.graph, limited) if limited else self.graph
        while True:
            values = {name: sizes[name] for name in fixed}
            graph = specialize(whole, values)
            own = {variable.name: sizes[variable.name] for variable in graph.variables}
            if not own:
                return Planned(compile_graph(graph, {}), values, (), narrowed)
            needed = set(own)
            try:
                domain = Domain(graph, self.conditions)
                typical = domain.typical(graph, own)
                for examples in (typical, own) if typical != own else (own,):
                    variables = [
                        x._replace(example=examples[x.name], low=_least(domain, x, own, examples))
                        for x in graph.variables
                    ]
                    with PlanGuards().active():
                        result = compile_graph(with_variables(graph, variables), own)
                    if plan_of(result).versions(own, {}) is not None:
                        return Planned(result, values, variables, narrowed)
            except NeedsValue as error:
                needed = needed & error.names or needed
            except ShapeError:  # Its sizes are too complicated, or its static form raises this too.
                pass
            fixed = fixed | needed


def _empty_range(axis: int) -> Variable | None:
    """Return the axis's only dimension, limited to the several small sizes that empty it."""
    variable, *others = variables_in(axis)
    first = variable.low + (variable.offset - variable.low) % variable.step
    highs = range(first + variable.step, (variable.high or _MAX_SIZE) + 1, variable.step)[
        :_MAX_SIZE
    ]

    def up_to(high: int) -> Variable:
        return variable._replace(high=high, example=high)

    def has_elements(high: int) -> bool:
        return not identical(substitute(axis, {variable.name: size_of(dimension(up_to(high)))}), 0)

    if others or not highs or has_elements(highs[0]):
        return None
    high = highs[bisect.bisect(highs, False, key=has_elements) - 1]
    return None if has_elements(high) else up_to(high)


def _least(domain: Domain, variable: Variable, *examples: Sizes) -> int:
    return domain.least(variable, min(sizes[variable.name] for sizes in examples))


def _with_names(sizes: Any) -> list[tuple[int, list[str]]]:
    return [(size, [x.name for x in variables_in(size)]) for size in dict.fromkeys(sizes)]
