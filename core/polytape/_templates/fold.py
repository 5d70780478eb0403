"""The fold template: threads share a row, sweep it once for each pass, and pool what they found.

Reductions, naive matmuls and matrix-vector products are all folds.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from polytape._base.dtypes import Spec, widened
from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._kernel.scalar import Scalar, constant, scalar
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.map import workgroup_size
from polytape._templates.sharing import Combine, pooled

_REGISTER_ELEMENTS = 32  # A thread can keep this much of its row between passes.
_UNROLLED_COMMANDS = 4096


@dataclass(frozen=True)
class Fold:
    """The anchor `value` combines `element(fused, row, column)` over the columns."""

    value: int
    combine: Combine
    identity: Any
    element: Callable[[Fused, Index, Index], Scalar]


@dataclass(frozen=True)
class Problem:
    """Folds over `rows` rows of `length` columns. A pass can use the results of earlier ones.

    `along` says that neighbouring columns, not rows, are neighbours in memory. `flat` places an
    element in the outputs that have one for each column.
    """

    body: Graph
    rows: int
    length: int
    passes: Sequence[Sequence[Fold]]
    along: bool
    flat: Callable[[Index, Index], Index] | None = None

    @property
    def width(self) -> int:
        return 4 if self.length % 4 == 0 else 1

    @property
    def units(self) -> int:
        return self.length // self.width

    def outputs(self, *, per_row: bool) -> list[int]:
        body = self.body
        return [v for v in body.outputs if (body.values[v].size == self.rows) == per_row]

    @property
    def splittable(self) -> bool:
        return len(self.passes) == 1 and not self.outputs(per_row=False)


@dataclass(frozen=True)
class Layout:
    """`lanes` threads share a row in each of `splits` workgroups."""

    lanes: int
    splits: int = 1


def best_layout(problem: Problem, limits: Limits) -> Layout:
    """Coalesce loads, then fill the device, and keep each thread's running sum short."""
    rows, units, threads = problem.rows, problem.units, workgroup_size(limits)
    lanes = 1
    while lanes < min(units, threads) and not limits.cpu:
        starved = rows * lanes < limits.cores * 1024
        if problem.along:
            worthwhile = starved or lanes < 32 or units > 4 * lanes
        else:
            worthwhile = starved and threads // lanes > min(rows, 8 if units <= 256 else 32)
        if not worthwhile:
            break
        lanes *= 2
    if lanes == threads and not problem.splittable and units > 16 * lanes:
        # A long row that takes several passes: fewer rows at a time stay in the cache between them.
        lanes = threads = min(4 * threads, 1 << (limits.threads.bit_length() - 1))
    steps, workgroups = ceil_div(units, lanes), ceil_div(rows * lanes, threads)
    splits = ceil_div(steps, 2048)
    if steps > 32 and not limits.cpu:
        splits = max(splits, min(steps // 4, 8 * limits.cores // workgroups))
    return Layout(lanes, splits if problem.splittable else 1)


def layouts(problem: Problem, limits: Limits) -> list[Layout]:
    """The best guess, its neighbours, and the extremes, one of which fits a tight limit."""
    best = best_layout(problem, limits)
    threads = max(workgroup_size(limits), best.lanes)
    counts = (best.lanes, best.lanes // 2, best.lanes * 2, best.lanes // 4, threads, 1)
    found = [Layout(n, best.splits) for n in counts if 0 < n <= threads and n < 2 * problem.units]
    if problem.splittable and problem.units >= 64 * best.lanes:
        found.append(Layout(best.lanes, 1 if best.splits > 1 else 8))
    return list(dict.fromkeys(found))


def fold_candidate(name: str, problem: Problem, layout: Layout, limits: Limits) -> Candidate:
    """One kernel or, for a split row, one that writes partial results and one that finishes."""
    if layout.splits == 1:
        return Candidate(name, (Sweep(problem, layout, limits).part(),))
    first = Sweep(problem, layout, limits)
    finish, scratch = finish_partials(problem, first.splits, limits)
    return Candidate(f"{name}-split", (first.part(), finish), scratch)


def finish_partials(problem: Problem, splits: int, limits: Limits) -> tuple[Part, tuple[Spec, ...]]:
    """The part that combines partial results, and a scratch tensor of them for each fold."""
    body, rows, folds = problem.body, problem.rows, problem.passes[0]

    def reread(scratch: int) -> Callable[[Fused, Index, Index], Scalar]:
        return lambda fused, row, split: fused.load(scratch, split * rows + row)

    again = [replace(f, element=reread(i)) for i, f in enumerate(folds, len(body.values))]
    rest = Problem(body, rows, splits, [again], along=rows == 1)
    scratch = tuple(Spec((splits, rows), widened(body.values[f.value].dtype)) for f in folds)
    return Sweep(rest, Layout(best_layout(rest, limits).lanes), limits).part(), scratch


class Sweep:
    """Threads beyond the last row or column reread the last one, and are masked."""

    def __init__(self, problem: Problem, layout: Layout, limits: Limits) -> None:
        self.problem, self.lanes, self.partial = problem, layout.lanes, layout.splits > 1
        self.threads, self.subgroup = max(workgroup_size(limits), layout.lanes), limits.subgroup
        self.steps = ceil_div(problem.units, layout.lanes * layout.splits)
        self.splits = ceil_div(problem.units, layout.lanes * self.steps)
        self.block = self.threads // self.lanes
        self.blocks = ceil_div(problem.rows, self.block)
        # Unrolled, what one pass has computed is still in registers for the next.
        elements = self.steps * problem.width
        self.unrolled = self.steps == 1 or (
            not limits.cpu
            and elements <= _REGISTER_ELEMENTS
            and elements * len(problem.body.commands) <= _UNROLLED_COMMANDS
        )

    def part(self) -> Part:
        return Part(self.threads, self.splits * self.blocks, self._emit, by_rows=not self.partial)

    def fold(self, fused: Fused, workgroup: Index) -> None:
        """Make every pass, and leave its results with `fused` in every thread."""
        problem, (_, place, _, first_unit) = self.problem, self._place(workgroup)
        spacing = 1 if problem.along else self.block
        for folds in problem.passes:
            totals = self._accumulate(fused, folds, place.clamp(problem.rows), first_unit)
            for fold, total in zip(folds, totals, strict=True):
                total = pooled(total, fold.combine, self.lanes, spacing, self.subgroup)
                fused.known[fold.value] = total

    def _place(self, workgroup: Index) -> tuple[Index, Index, Index, Index]:
        """This thread's split, row, lane and first unit of columns."""
        split, block = divmod(workgroup, self.blocks)
        if self.problem.along:
            slot, lane = divmod(k.thread(), self.lanes)
        else:
            lane, slot = divmod(k.thread(), self.block)
        return split, block * self.block + slot, lane, split * self.steps * self.lanes + lane

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        problem, fused = self.problem, Fused(self.problem.body, memory)
        split, place, lane, first_unit = self._place(workgroup)
        row = place.clamp(problem.rows)
        self.fold(fused, workgroup)
        with k.when(k.is_below(place, problem.rows)):
            if (outputs := problem.outputs(per_row=False)) and problem.flat:
                for columns, valid in self._columns(first_unit):
                    with k.when(valid):
                        fused.write(outputs, [problem.flat(row, column) for column in columns])
            with k.when(scalar(lane) == 0 if self.lanes > 1 else None):
                if not self.partial:
                    fused.write(problem.outputs(per_row=True), [row])
                    return
                for scratch, fold in enumerate(problem.passes[0], len(problem.body.values)):
                    memory[scratch].store(split * problem.rows + row, fused.known[fold.value])

    def _columns(self, first_unit: Index) -> Iterator[tuple[list[Index], Scalar | None]]:
        """This thread's columns at each step, and whether they exist."""
        units, width = self.problem.units, self.problem.width

        def at(step: Index | int) -> tuple[list[Index], Scalar | None]:
            unit = first_unit + step * self.lanes
            return [unit.clamp(units) * width + i for i in range(width)], k.is_below(unit, units)

        if self.unrolled:
            yield from map(at, range(self.steps))
        else:
            with k.loop(self.steps) as step:
                yield at(step)

    def _accumulate(
        self, fused: Fused, folds: Sequence[Fold], row: Index, first_unit: Index
    ) -> list[Scalar]:
        identities = [constant(f.identity, fused.body.values[f.value].dtype) for f in folds]
        totals = [k.Variable(identity) for identity in identities]
        for columns, valid in self._columns(first_unit):
            for fold, identity, total in zip(folds, identities, totals, strict=True):
                elements = [fold.element(fused, row, column) for column in columns]
                found = k.masked(valid, functools.reduce(fold.combine, elements), identity)
                total.set(fold.combine(total.get(), found))
        return [total.get() for total in totals]
