"""Describes the reductions of a fusion group as passes over the rows of a matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from polytape._base.dtypes import Shape
from polytape._base.op import Reduction
from polytape._kernel.index import Index, flatten, unflatten
from polytape._kernel.scalar import Scalar
from polytape._tape.graph import Command, Graph
from polytape._templates.fused import Fused, contiguous
from polytape._templates.reduce.workgroup import Combine


@dataclass(frozen=True)
class Space:
    """A reduction's operand as a matrix: the kept axes index rows, and the reduced ones columns."""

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
        return math.prod(size for axis, size in enumerate(self.shape) if axis not in self.axes)

    @property
    def inner_rows(self) -> int:
        """The number of rows after the last reduced axis, which are adjacent in the operand."""
        last = max((axis for axis in self.axes if self.shape[axis] != 1), default=-1)
        return math.prod(self.shape[last + 1 :])

    def flat(self, row: Index, column: Index) -> Index:
        """Return the operand's row-major position for a row and a column."""
        kept = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        index: dict[int, Index] = {}
        for axes, position in ((kept, row), (list(self.axes), column)):
            index.update(zip(axes, unflatten(position, [self.shape[a] for a in axes]), strict=True))
        return flatten([index[axis] for axis in range(len(self.shape))], self.shape)

    def symbols(self) -> tuple[Index, Index]:
        """Return symbols for an arbitrary row and an arbitrary column."""
        return Index.symbol("row", self.rows), Index.symbol("column", self.length)


@dataclass(frozen=True)
class Accumulation:
    """One reduction: `value` is `element(fused, row, column)` combined over all columns."""

    value: int
    combine: Combine
    identity: Any
    element: Callable[[Fused, Index, Index], Scalar]


@dataclass(frozen=True)
class ReduceProblem:
    """Reductions over `rows` rows of `length` columns.

    Attributes:
        body: The fusion group.
        rows: The number of rows.
        length: The number of columns.
        passes: The reductions of each pass over a row. A pass can use the results of earlier
            ones, as the sum of a softmax uses its maximum.
        contiguous_rows: Whether adjacent columns, not adjacent rows, are adjacent in memory.
        flat: Maps a row and a column to a position in the outputs that are not reduced.
    """

    body: Graph
    rows: int
    length: int
    passes: Sequence[Sequence[Accumulation]]
    contiguous_rows: bool
    flat: Callable[[Index, Index], Index] | None = None

    @property
    def width(self) -> int:
        """The number of columns that a thread loads at once."""
        return 4 if self.length % 4 == 0 else 1

    @property
    def units(self) -> int:
        """The number of such loads in a row."""
        return self.length // self.width

    def outputs(self, *, per_row: bool) -> list[int]:
        """Return the outputs with one element per row, or those with one per row and column."""
        body = self.body
        return [v for v in body.outputs if (body.values[v].size == self.rows) == per_row]

    @property
    def splittable(self) -> bool:
        """Whether workgroups can share a row, and leave partial results to a second kernel."""
        return len(self.passes) == 1 and not self.outputs(per_row=False)


def reductions_of(body: Graph) -> list[Command]:
    return [command for command in body.commands if isinstance(command.op.lowering, Reduction)]


def reduce_problem(body: Graph) -> ReduceProblem:
    """Describe a group's reductions. Fusion ensures that they all have the same rows."""
    commands = reductions_of(body)
    space = Space.of(body, commands[0])
    depth: dict[int, int] = {}
    for command in body.commands:
        deepest = max((depth.get(value, 0) for value in command.operands), default=0)
        depth[command.result] = deepest + isinstance(command.op.lowering, Reduction)
    passes = [
        [
            _accumulation(body, command, space)
            for command in commands
            if depth[command.result] == number
        ]
        for number in range(1, max(depth.values()) + 1)
    ]
    row, column = space.symbols()
    roots = [(command.operands[0], space.flat(row, column)) for command in commands]
    # If the columns span several axes they have no single stride, so decide by the last axis.
    last = max(axis for axis, size in enumerate(space.shape) if size != 1)
    contiguous_rows = contiguous(body, roots, column) or (
        last in space.axes and not contiguous(body, roots, row)
    )
    return ReduceProblem(body, space.rows, space.length, passes, contiguous_rows, space.flat)


def _accumulation(body: Graph, command: Command, space: Space) -> Accumulation:
    lowering = command.op.lowering
    assert isinstance(lowering, Reduction)
    return Accumulation(
        command.result,
        lowering.combine,
        lowering.identity(body.values[command.result].dtype),
        lambda fused, row, column: fused.at(command.operands[0], space.flat(row, column)),
    )
