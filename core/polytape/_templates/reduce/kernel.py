"""The row reduction template, which also serves for softmax, norms and naive matmuls.

    for each pass: each lane accumulates its columns of the row; all-reduce across the lanes
    write the outputs that have an element per column, such as a softmax
    lane 0 writes the outputs that have an element per row

Several workgroups can share a long row. A second kernel then combines their partial results.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from polytape._base.dtypes import Spec, widened
from polytape._base.symbolic.sizes import hint, is_static
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._kernel.scalar import Scalar, constant, scalar
from polytape._templates.candidate import (
    Candidate,
    Part,
    ceil_div,
    floor_power_of_two,
    limit_growth,
    split_steps,
)
from polytape._templates.elementwise import workgroup_size
from polytape._templates.fused import Fused
from polytape._templates.reduce.problem import Accumulation, ReduceProblem
from polytape._templates.reduce.workgroup import any_order, workgroup_reduce_each

_REGISTER_ELEMENTS = 32  # The most elements that a thread keeps in registers between passes.
_SERIAL_STEPS = 2048  # Limits the rounding error of one thread's sum.
_UNROLLED_COMMANDS = 4096  # Limits the code size of an unrolled kernel.


@dataclass(frozen=True)
class Layout:
    """How a row is divided: among `splits` workgroups, and among `lanes` threads in each."""

    lanes: int
    splits: int = 1


def row_candidates(problem: ReduceProblem, spec: DeviceSpec) -> list[Candidate]:
    """Return the kernels in which a thread works on one row, the most promising first."""
    name = "rows" if problem.contiguous_rows else "columns"
    return [
        reduction_candidate(f"{name}-{layout.lanes}", problem, layout, spec)
        for layout in layouts(problem, spec)
    ]


def best_layout(problem: ReduceProblem, spec: DeviceSpec) -> Layout:
    """Choose a layout that coalesces loads, fills the device and keeps serial sums short."""
    rows, units, threads = hint(problem.rows), hint(problem.units), workgroup_size(spec)
    lanes = 1
    while lanes < min(units, threads) and not spec.cpu:
        underfilled = rows * lanes < spec.cores * 1024
        if problem.contiguous_rows:
            worthwhile = underfilled or lanes * problem.width < 32 or units > 4 * lanes
        else:
            worthwhile = underfilled and threads // lanes > min(rows, 8 if units <= 256 else 32)
        if not worthwhile:
            break
        lanes *= 2
    if lanes == threads and not problem.splittable and units > 16 * lanes:
        # With fewer long rows in flight, each stays in the cache between its passes.
        lanes = threads = min(4 * threads, floor_power_of_two(spec.threads))
    steps, workgroups = ceil_div(units, lanes), ceil_div(rows * lanes, threads)
    splits = ceil_div(steps, _SERIAL_STEPS)
    if steps > 32 and not spec.cpu:
        splits = max(splits, min(steps // 4, 8 * spec.cores // workgroups))
    return Layout(lanes, splits if problem.splittable else 1)


def layouts(problem: ReduceProblem, spec: DeviceSpec) -> list[Layout]:
    """Return the best guess, layouts near it, and the extremes, which may fit tight limits."""
    best = best_layout(problem, spec)
    threads = max(workgroup_size(spec), best.lanes)
    counts = (best.lanes, best.lanes // 2, best.lanes * 2, best.lanes // 4, threads, 1)
    most = min(threads, 2 * hint(problem.units) - 1)
    found = [Layout(lanes, best.splits) for lanes in counts if 0 < lanes <= most]
    if problem.splittable and hint(problem.units) >= 64 * best.lanes:
        found.append(Layout(best.lanes, 1 if best.splits > 1 else 8))
    return list(dict.fromkeys(found))


def reduction_candidate(
    name: str, problem: ReduceProblem, layout: Layout, spec: DeviceSpec
) -> Candidate:
    """Return one kernel or, for split rows, a second one too that combines partial results."""
    if layout.splits == 1:
        return Candidate(name, (ReduceKernel(problem, layout, spec).part(),))
    first = ReduceKernel(problem, layout, spec)
    combine, scratch = combine_partials(problem, first.splits, spec)
    return Candidate(f"{name}-split", (first.part(), combine), scratch)


def combine_partials(
    problem: ReduceProblem, splits: int, spec: DeviceSpec
) -> tuple[Part, tuple[Spec, ...]]:
    """Return the part that combines partial results, and each reduction's scratch tensor."""
    body, rows, reductions = problem.body, problem.rows, problem.passes[0]

    def reread(scratch: int) -> Callable[[Fused, Index, Index], Scalar]:
        return lambda fused, row, split: fused.load(scratch, split * rows + row)

    partials = [replace(r, element=reread(i)) for i, r in enumerate(reductions, len(body.values))]
    second_stage = ReduceProblem(body, rows, splits, [partials], contiguous_rows=rows == 1)
    scratch = tuple(Spec((splits, rows), widened(body.values[r.value].dtype)) for r in reductions)
    return ReduceKernel(
        second_stage, Layout(best_layout(second_stage, spec).lanes), spec
    ).part(), scratch


class ReduceKernel:
    """The kernel for one layout. Threads past the last row or column reread it and are masked."""

    def __init__(self, problem: ReduceProblem, layout: Layout, spec: DeviceSpec) -> None:
        self.problem, self.lanes, self.partial = problem, layout.lanes, layout.splits > 1
        self.threads, self.subgroup = max(workgroup_size(spec), layout.lanes), spec.subgroup
        self.steps, self.splits = split_steps(ceil_div(problem.units, layout.lanes), layout.splits)
        self.block = self.threads // self.lanes
        self.blocks = ceil_div(problem.rows, self.block)
        # When the loop is unrolled, the values from one pass stay in registers for the next.
        elements = self.steps * problem.width
        self.unrolled = self.steps == 1 or (
            not spec.cpu
            and is_static(elements)
            and elements <= min(_REGISTER_ELEMENTS, spec.costs.thread_registers // 4)
            and elements * len(problem.body.commands) <= _UNROLLED_COMMANDS
        )

    def part(self) -> Part:
        return Part(self.threads, self.splits * self.blocks, self._emit, by_rows=not self.partial)

    def run_passes(self, fused: Fused, workgroup: Index) -> None:
        """Emit every pass, and leave the results in `fused.known` in every thread."""
        problem = self.problem
        _, unclamped_row, _, first_unit = self._thread_position(workgroup)
        spacing = 1 if problem.contiguous_rows else self.block
        for reductions in problem.passes:
            totals = self._accumulate(
                fused, reductions, unclamped_row.clamp(problem.rows), first_unit
            )
            combines = [reduction.combine for reduction in reductions]
            totals = workgroup_reduce_each(totals, combines, self.lanes, spacing, self.subgroup)
            fused.known.update(zip((r.value for r in reductions), totals, strict=True))

    def _thread_position(self, workgroup: Index) -> tuple[Index, Index, Index, Index]:
        """Return this thread's split, row, lane and first unit of columns."""
        split, block = divmod(workgroup, self.blocks)
        if self.problem.contiguous_rows:
            slot, lane = divmod(k.thread(), self.lanes)
        else:
            lane, slot = divmod(k.thread(), self.block)
        return split, block * self.block + slot, lane, split * self.steps * self.lanes + lane

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        problem, fused = self.problem, Fused(self.problem.body, memory)
        split, unclamped_row, lane, first_unit = self._thread_position(workgroup)
        row = unclamped_row.clamp(problem.rows)
        if problem.splittable:
            limit_growth(self.steps, 2 * _SERIAL_STEPS)
        self.run_passes(fused, workgroup)
        with k.when(k.is_below(unclamped_row, problem.rows)):
            outputs = problem.outputs(per_row=False)
            if outputs and problem.flat:
                for columns, valid in self._columns(first_unit):
                    with k.when(valid):
                        fused.write(outputs, [problem.flat(row, column) for column in columns])
            with k.when(scalar(lane) == 0 if self.lanes > 1 else None):
                if not self.partial:
                    fused.write(problem.outputs(per_row=True), [row])
                    return
                for scratch, reduction in enumerate(problem.passes[0], len(problem.body.values)):
                    memory[scratch].store(split * problem.rows + row, fused.known[reduction.value])

    def _columns(self, first_unit: Index) -> Iterator[tuple[list[Index], Scalar | None]]:
        """Yield this thread's columns at each step, with the condition that they are in range."""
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
        self, fused: Fused, reductions: Sequence[Accumulation], row: Index, first_unit: Index
    ) -> list[Scalar]:
        identities = [constant(r.identity, fused.body.values[r.value].dtype) for r in reductions]
        totals = [k.Variable(identity) for identity in identities]
        for columns, valid in self._columns(first_unit):
            for reduction, identity, total in zip(reductions, identities, totals, strict=True):
                elements = [reduction.element(fused, row, column) for column in columns]
                combine = any_order(reduction.combine)
                found = k.masked(valid, functools.reduce(combine, elements), identity)
                total.set(combine(total.get(), found))
        return [total.get() for total in totals]
