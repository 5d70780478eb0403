"""Stores the result of an attention kernel, and merges the partial results of split-KV.

each split:  m = max(scores);  l = sum(exp(scores - m));  o = exp(scores - m) @ values
merged:      w = exp(m - max of all m);  result = sum(w * o) / sum(w * l)

Both l and o carry the constant factor of `Attention.weight`, which cancels in the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.functions import exp
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, constant, fma, maximum, scalar, where
from polytape._templates.attention.problem import Attention
from polytape._templates.candidate import Candidate, Part, Scratch
from polytape._templates.elementwise import per_thread_part
from polytape._templates.fused import Fused

Statistics = tuple[Scalar, Scalar]  # The softmax's m and l.


class AttentionOutput:
    """Receives what each of `splits` workgroups has accumulated for a query."""

    def __init__(self, problem: Attention, splits: int) -> None:
        self.problem, self.splits = problem, splits
        self._scratch, self._rows = Scratch(problem.body), problem.heads * problem.queries
        if splits != 1:
            self._sums = self._scratch.new(self._rows * splits * problem.width, problem.dtype)
            self._statistics = self._scratch.new(self._rows * splits * 2, problem.dtype)

    def candidate(self, name: str, part: Part, spec: DeviceSpec) -> Candidate:
        """Return the attention kernel, followed by one that merges if there are several splits."""
        size, steps = self._rows * self.problem.width, [part]
        if self.splits != 1:
            steps.append(per_thread_part(self.problem.body, size, spec, self._merge))
        return Candidate(name, tuple(steps), tuple(self._scratch))

    def store(
        self,
        fused: Fused,
        position: Index,
        columns: Sequence[Index],
        sums: Sequence[Scalar],
        statistics: Statistics,
    ) -> None:
        """Store some columns of one split's o. `position` is `row * splits + split`."""
        if self.splits == 1:
            self._store_final(fused, position, columns, sums, statistics)
        else:
            self._write(fused, (self._sums, self._statistics), position, columns, sums, statistics)

    def _store_final(
        self,
        fused: Fused,
        row: Index,
        columns: Sequence[Index],
        sums: Sequence[Scalar],
        statistics: Statistics,
    ) -> None:
        """Store o / l or, for a body with two outputs, o and the statistics as they are."""
        outputs, (row_max, denominator) = self.problem.body.outputs, statistics
        if len(outputs) == 1:
            sums = [total * self.problem.normalizer(denominator, row_max) for total in sums]
            head, query = divmod(row, self.problem.queries)
            flats = [self.problem.result.element(head, query, column)[1] for column in columns]
            fused.store(outputs[0], flats, sums)
        else:
            self._write(fused, outputs, row, columns, sums, statistics)

    def _write(
        self,
        fused: Fused,
        targets: Sequence[int],
        row: Index,
        columns: Sequence[Index],
        sums: Sequence[Scalar],
        statistics: Statistics,
    ) -> None:
        fused.store(targets[0], [row * self.problem.width + column for column in columns], sums)
        if len(targets) > 1 and columns[0].low == 0:
            with k.when(scalar(columns[0]) == 0):
                fused.store(targets[1], [row * 2, row * 2 + 1], statistics)

    def _merge(self, fused: Fused, index: Index) -> None:
        problem, zero = self.problem, constant(0, self.problem.dtype)
        row, column = divmod(index, problem.width)
        row_max, sums = k.Variable(constant(-math.inf, problem.dtype)), k.Registers([[zero, zero]])
        with k.loop(self.splits) as split:
            position = row * self.splits + split
            row_max.set(maximum(row_max.get(), fused.load(self._statistics, position * 2)))
        with k.loop(self.splits) as split:
            position = row * self.splits + split
            split_max, denominator = (
                fused.load(self._statistics, position * 2 + i) for i in (0, 1)
            )
            weight = where(split_max == -math.inf, 0, exp(split_max - row_max.get()))
            terms = fused.load(self._sums, position * problem.width + column), denominator
            sums.set(
                [[fma(weight, x, total) for x, total in zip(terms, sums.get()[0], strict=True)]]
            )
        total, denominator = sums.get()[0]
        self._store_final(fused, row, [column], [total], (row_max.get(), denominator))
