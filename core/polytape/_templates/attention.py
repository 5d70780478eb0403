"""What the attention kernels share: the problem, and joining workgroups that divide its keys."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polytape._base.dtypes import DType, widened
from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel.functions import exp
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, constant, fma, maximum, scalar, where
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, Scratch
from polytape._templates.fused import Fused
from polytape._templates.map import each_unit

Read = Callable[[Fused, Index, Index, Index], Scalar]
Scales = tuple[Scalar, Scalar]  # The top score, and the sum of the weights against it.


@dataclass(frozen=True)
class Attention:
    """`heads` problems of `queries` by `keys` scores. Each reader takes a head, a row and a column.

    `adjust` turns a dot product into a score, which is -inf if it is masked. `weigh`, if there is
    one, gives a factor for each weight after the softmax. With `causal`, `adjust` masks the keys
    after a query's own position.
    """

    body: Graph
    heads: int
    queries: int
    keys: int
    depth: int
    width: int
    query: Read
    key: Read
    value: Read
    adjust: Callable[[Fused, Index, Index, Index, Scalar], Scalar]
    weigh: Read | None
    causal: bool

    @property
    def dtype(self) -> DType:
        return widened(self.body.values[self.body.outputs[0]].dtype)


class Splits:
    """Takes what each of `count` workgroups found for a query, and makes the result of it."""

    def __init__(self, problem: Attention, count: int) -> None:
        self.problem, self.count = problem, count
        self._scratch, self._rows = Scratch(problem.body), problem.heads * problem.queries
        if count > 1:
            self._sums = self._scratch.new(self._rows * count * problem.width, problem.dtype)
            self._scales = self._scratch.new(self._rows * count * 2, problem.dtype)

    def candidate(self, name: str, part: Part, limits: Limits) -> Candidate:
        size, steps = self._rows * self.problem.width, [part]
        if self.count > 1:
            steps.append(each_unit(self.problem.body, size, limits, self._finish))
        return Candidate(name, tuple(steps), tuple(self._scratch))

    def store(
        self,
        fused: Fused,
        place: Index,
        columns: Sequence[Index],
        sums: Sequence[Scalar],
        scales: Scales,
    ) -> None:
        """`place` counts splits within rows."""
        if self.count == 1:
            self._deliver(fused, place, columns, sums, scales)
        else:
            self._put(fused, (self._sums, self._scales), place, columns, sums, scales)

    def _deliver(
        self,
        fused: Fused,
        row: Index,
        columns: Sequence[Index],
        sums: Sequence[Scalar],
        scales: Scales,
    ) -> None:
        """A body with two outputs wants the sums and their scales as they are."""
        outputs = self.problem.body.outputs
        if len(outputs) == 1:
            sums = [_normalized(x, scales[1]) for x in sums]
        self._put(fused, outputs, row, columns, sums, scales)

    def _put(
        self,
        fused: Fused,
        targets: Sequence[int],
        place: Index,
        columns: Sequence[Index],
        sums: Sequence[Scalar],
        scales: Scales,
    ) -> None:
        fused.store(targets[0], [place * self.problem.width + column for column in columns], sums)
        if targets[1:] and columns[0].low == 0:
            with k.when(scalar(columns[0]) == 0):
                fused.store(targets[1], [place * 2, place * 2 + 1], scales)

    def _finish(self, fused: Fused, flat: Index) -> None:
        """Bring the splits' sums to one scale, and add them."""
        problem, zero = self.problem, constant(0, self.problem.dtype)
        row, column = divmod(flat, problem.width)
        top, sums = k.Variable(constant(-math.inf, problem.dtype)), k.Registers([[zero, zero]])
        with k.loop(self.count) as split:
            top.set(maximum(top.get(), fused.load(self._scales, (row * self.count + split) * 2)))
        with k.loop(self.count) as split:
            place = row * self.count + split
            peak, weight = (fused.load(self._scales, place * 2 + i) for i in (0, 1))
            fade = where(peak == -math.inf, 0, exp(peak - top.get()))
            parts = fused.load(self._sums, place * problem.width + column), weight
            sums.set([[fma(fade, x, y) for x, y in zip(parts, sums.get()[0], strict=True)]])
        total, weight = sums.get()[0]
        self._deliver(fused, row, [column], [total], (top.get(), weight))


def _normalized(total: Scalar, weights: Scalar) -> Scalar:
    return where(weights == 0, 0, total * (1 / weights))
