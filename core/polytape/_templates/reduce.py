"""Reductions over rows, columns or everything, as folds."""

from __future__ import annotations

import math
from dataclasses import dataclass

from polytape._base.dtypes import Shape
from polytape._base.op import Reduction
from polytape._device import Limits
from polytape._kernel.index import Index, flatten, unflatten
from polytape._tape.graph import Command, Graph
from polytape._templates.candidate import Candidate
from polytape._templates.fold import Fold, Problem, fold_candidate, layouts
from polytape._templates.fused import contiguous


@dataclass(frozen=True)
class Space:
    """A reduction's operand, seen as rows (the axes that stay) of columns (those that go)."""

    shape: Shape
    axes: tuple[int, ...]

    @staticmethod
    def of(graph: Graph, command: Command) -> Space:
        return Space(graph.values[command.operands[0]].shape, command.attrs["axes"])

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def rows(self) -> int:
        return math.prod(self.shape) // self.length

    def flat(self, row: Index, column: Index) -> Index:
        kept = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        index: dict[int, Index] = {}
        for axes, position in ((kept, row), (list(self.axes), column)):
            index.update(zip(axes, unflatten(position, [self.shape[a] for a in axes]), strict=True))
        return flatten([index[axis] for axis in range(len(self.shape))], self.shape)

    def symbols(self) -> tuple[Index, Index]:
        """Any row, and any column."""
        return Index.symbol("row", self.rows), Index.symbol("column", self.length)


def reduce_candidates(body: Graph, limits: Limits) -> list[Candidate]:
    problem = problem_of(body)
    name = "rows" if problem.along else "columns"
    return [
        fold_candidate(f"{name}-{layout.lanes}", problem, layout, limits)
        for layout in layouts(problem, limits)
    ]


def problem_of(body: Graph) -> Problem:
    """The fuser has seen to it that all of the body's reductions have the same rows."""
    commands = [command for command in body.commands if isinstance(command.op.lowering, Reduction)]
    space = Space.of(body, commands[0])
    depth: dict[int, int] = {}
    for command in body.commands:
        deepest = max((depth.get(value, 0) for value in command.operands), default=0)
        depth[command.result] = deepest + isinstance(command.op.lowering, Reduction)
    passes = [
        [_fold(body, command, space) for command in commands if depth[command.result] == number]
        for number in range(1, max(depth.values()) + 1)
    ]
    row, column = space.symbols()
    roots = [(command.operands[0], space.flat(row, column)) for command in commands]
    # Where the columns span several axes, none of them shows plainly: go by the last axis.
    last = max(axis for axis, size in enumerate(space.shape) if size > 1)
    along = contiguous(body, roots, column) or (
        last in space.axes and not contiguous(body, roots, row)
    )
    return Problem(body, space.rows, space.length, passes, along, space.flat)


def _fold(body: Graph, command: Command, space: Space) -> Fold:
    lowering = command.op.lowering
    assert isinstance(lowering, Reduction)
    return Fold(
        command.result,
        lowering.combine,
        lowering.identity(body.values[command.result].dtype),
        lambda fused, row, column: fused.at(command.operands[0], space.flat(row, column)),
    )
