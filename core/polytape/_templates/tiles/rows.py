"""The tile operations of a kernel that keeps some rows, and streams blocks of others past them.

    for each block:  scores = rows @ block.T;  weights = f(scores);  sums += weights @ other block

Flash attention and its gradients are written once on this interface. `unit_rows.py` implements it
on matrix units, and `scalar_rows.py` with register tiles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._kernel.scalar import Scalar
from polytape._templates.fused import Fused
from polytape._templates.tiles.matrix import Block

Values = list[list[Scalar]]  # A thread's share of a block, by row and then by column.
# It receives some rows, and the first columns of the aligned runs in each, and may start loads for
# them. Its result then receives the values of those runs.
Epilogue = Callable[[list[Index], list[Index]], Callable[[Values], None]]


class Sums(Protocol):
    """A thread's share of a block of accumulators."""

    def get(self) -> Values: ...

    def set(self, values: Values) -> None: ...


class Streamed(NamedTuple):
    """What a step reads.

    Attributes:
        blocks: The operands, of `RowLayout.block` rows each.
        bias: A block with the shape of the scores or, if `transposed`, of their transpose.
        statistics: An array of vec4s with one for each row of a block, and the first one to read.
    """

    blocks: Sequence[Block]
    bias: Block | None = None
    transposed: bool = False
    statistics: tuple[Memory, Index] | None = None


class Step(NamedTuple):
    """The operands in one iteration. The functions return what lies at this thread's scores."""

    number: Index
    resident: Sequence[Any]
    blocks: Sequence[Any]
    bias: Callable[[], Values]
    statistics: Callable[[], list[list[Scalar]]]


class RowTiles(Protocol):
    """One thread's view of the operations.

    Attributes:
        own_rows: The rows that it holds of the workgroup's.
        own_columns: The columns that it holds of a block of scores.
        lanes: The threads that share each of its rows.
        lane: Its number among them.
    """

    own_rows: list[Index]
    own_columns: list[Index]
    lanes: int
    lane: Index

    def maximum(self, a: Scalar, b: Scalar) -> Scalar:
        """Return the larger value. It may be either one if one is NaN."""

    def row_reduce(
        self, values: Sequence[Scalar], combine: Callable[[Scalar, Scalar], Scalar]
    ) -> list[Scalar]:
        """Combine a value for each row among the threads that share it."""

    def accumulator(self, columns: int) -> Sums:
        """Return zeros for the workgroup's rows."""

    def stream(
        self, resident: Sequence[Block], steps: Index, streamed: Callable[[Index], Streamed]
    ) -> AbstractContextManager[Step]:
        """Load the workgroup's rows, and run the `with` block for each step."""

    def unless_hidden(self, is_visible: Scalar | None) -> AbstractContextManager[None]:
        """Skip the `with` block, or only its multiplications, if a step has no effect."""

    def product(self, resident: Any, block: Any) -> Sums:
        """Start `resident @ block.T`."""

    def accumulate(self, *products: tuple[Sums, Values, Any]) -> None:
        """Start `sums += weights @ block` for each entry."""

    def wait(self) -> None:
        """Wait for the multiplications that have been started."""

    def drain(self, values: Values, epilogue: Epilogue) -> None:
        """Pass an accumulator's values to the epilogue, in runs of adjacent columns."""


class RowLayout(Protocol):
    """The sizes of such a kernel."""

    @property
    def threads(self) -> int: ...

    @property
    def rows(self) -> int:
        """The rows that a workgroup keeps."""

    @property
    def block(self) -> int:
        """The rows of each streamed block."""

    @property
    def stages_bias(self) -> bool:
        """Whether it takes a `Streamed.bias`."""

    @property
    def has_varying_steps(self) -> bool:
        """Whether the number of steps may depend on data."""

    def open(self, fused: Fused) -> RowTiles: ...
