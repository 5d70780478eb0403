"""Decides which dimensions of a graph stay dynamic in a plan, and has the graph planned.

A plan serves all sizes that pass its guards. A dimension is fixed for one plan if a kernel needs
its value, if it empties a tensor, or if that turns the model's GEMMs into GEMVs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from polytape._base.errors import ShapeError
from polytape._base.symbolic.guards import Guard, NeedsValue, PlanGuards
from polytape._base.symbolic.polynomials import Variable
from polytape._base.symbolic.sizes import evaluate, is_size, is_static, variables_in
from polytape._compiler.launch.plan import Plan
from polytape._compiler.tuning.examples import Domain, with_variables
from polytape._tape.dimensions import Sizes, specialize
from polytape._tape.graph import Graph

T = TypeVar("T")

_LINEAR = ("linear", "quantized_linear", "matmul")
_MAX_VECTORS = 64  # The most rows that a GEMV or a skinny GEMM takes.


class Planned(NamedTuple, Generic[T]):
    """What was compiled with the dimensions in `fixed`, and the limits of the other ones."""

    result: T
    fixed: Sizes
    variables: Sequence[Variable]

    def admits(self, sizes: Mapping[str, int]) -> bool:
        is_same = all(sizes[name] == size for name, size in self.fixed.items())
        return is_same and all(x.admits(sizes[x.name]) for x in self.variables)


class DynamicGraph:
    """A graph without guards, all of whose calls meet the `conditions`."""

    def __init__(self, graph: Graph, conditions: Sequence[Guard] = ()) -> None:
        self.graph, self.conditions = graph, conditions
        self.names = [variable.name for variable in graph.variables]
        self._axes = _with_names(n for spec in graph.values for n in spec.shape if is_size(n))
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
        found = {x for n, names in self._axes if not evaluate(n, sizes, known) for x in names}
        varying = {name for _, names in self._rows for name in names}
        if all(sizes[name] == 1 for name in varying) and all(
            evaluate(rows, sizes, known) <= _MAX_VECTORS for rows, _ in self._rows
        ):
            found |= varying
        return found

    def plan(
        self,
        sizes: Mapping[str, int],
        fixed: set[str],
        compile_graph: Callable[[Graph, Sizes], T],
        plan_of: Callable[[T], Plan],
    ) -> Planned[T]:
        """Compile a plan that covers these sizes. `compile_graph` gets those that stay dynamic."""
        while True:
            values = {name: sizes[name] for name in fixed}
            graph = specialize(self.graph, values)
            own = {variable.name: sizes[variable.name] for variable in graph.variables}
            if not own:
                return Planned(compile_graph(graph, {}), values, ())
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
                        return Planned(result, values, variables)
            except NeedsValue as error:
                needed = needed & error.names or needed
            except ShapeError:  # Its sizes are too complicated, or its static form raises this too.
                pass
            fixed = fixed | needed


def _least(domain: Domain, variable: Variable, *examples: Sizes) -> int:
    return domain.least(variable, min(sizes[variable.name] for sizes in examples))


def _with_names(sizes: Any) -> list[tuple[int, list[str]]]:
    return [(size, [x.name for x in variables_in(size)]) for size in dict.fromkeys(sizes)]
