"""SIMD reductions for a CPU.

contiguous rows:     the lanes share one row, and are combined at its end
contiguous columns:  each lane accumulates a row of its own
"""

from __future__ import annotations

from collections.abc import Sequence

from polytape._base.dtypes import float32, widened
from polytape._base.op import Elementwise, IndexMap
from polytape._base.symbolic.sizes import hint, is_static
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.builder import current
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant
from polytape._templates.candidate import Candidate, Part, ceil_div, limit_growth
from polytape._templates.cpu.simd import WIDTH, block_range, remainder_range, simd_lanes, simd_range
from polytape._templates.fused import Fused
from polytape._templates.reduce.kernel import combine_partials
from polytape._templates.reduce.problem import Accumulation, ReduceProblem

_MAX_SERIAL_SUM = 1024  # Longer rows are split if possible, which limits the rounding error.
_ELEMENTS_PER_WORKGROUP = 4096  # A workgroup takes enough rows to have about this much work.


def simd_reduction(problem: ReduceProblem, spec: DeviceSpec) -> Candidate:
    kernel = (_InnerReduction if problem.contiguous_rows else _OuterReduction)(problem, spec)
    name, part = f"vector-{'rows' if problem.contiguous_rows else 'columns'}", kernel.part()
    if kernel.splits == 1:
        return Candidate(name, (part,))
    combine, scratch = combine_partials(problem, kernel.splits, spec)
    return Candidate(f"{name}-split{hint(kernel.splits)}", (part, combine), scratch)


class _Kernel:
    """A kernel in which a workgroup reduces `span` columns of `height` rows."""

    def __init__(self, problem: ReduceProblem, spec: DeviceSpec) -> None:
        self.problem, self.spec = problem, spec
        columns, rows = (WIDTH, 1) if problem.contiguous_rows else (1, WIDTH)
        self.span = ceil_div(problem.length, columns) * columns
        self.splits, self.longest = 1, _MAX_SERIAL_SUM * columns
        if problem.splittable and hint(self.span) > self.longest:
            self.span, self.splits = self.longest, ceil_div(problem.length, self.longest)
        self.height = ceil_div(_ELEMENTS_PER_WORKGROUP, hint(self.span) * rows) * rows
        self.blocks = ceil_div(problem.rows, self.height)

    def part(self) -> Part:
        def emit(memory: Sequence[Memory], workgroup: Index) -> None:
            if self.problem.splittable:
                limit_growth(self.span, 2 * self.longest)
            self._emit(Fused(self.problem.body, memory), *divmod(workgroup, self.blocks))

        return Part(1, self.splits * self.blocks, emit)

    def _emit(self, fused: Fused, split: Index, block: Index) -> None:
        raise NotImplementedError

    def _accumulators(self, reductions: Sequence[Accumulation]) -> list[k.Variable]:
        return [
            k.Variable(constant(r.identity, self.problem.body.values[r.value].dtype))
            for r in reductions
        ]

    def _accumulate(
        self,
        fused: Fused,
        reductions: Sequence[Accumulation],
        totals: Sequence[k.Variable],
        row: Index,
        column: Index,
    ) -> None:
        for reduction, total in zip(reductions, totals, strict=True):
            total.set(reduction.combine(total.get(), reduction.element(fused, row, column)))

    def _finish(self, fused: Fused, split: Index, row: Index) -> None:
        problem = self.problem
        if self.splits == 1:
            fused.write(problem.outputs(per_row=True), [row])
            return
        for scratch, reduction in enumerate(problem.passes[0], len(problem.body.values)):
            fused.memory[scratch].store(split * problem.rows + row, fused.known[reduction.value])


class _OuterReduction(_Kernel):
    """Each lane has its own row."""

    def _emit(self, fused: Fused, split: Index, block: Index) -> None:
        problem = self.problem
        for _, row in simd_range(problem.rows, block, self.height):
            for reductions in problem.passes:
                totals = self._accumulators(reductions)
                with block_range(problem.length, split, self.span) as (_, column):
                    self._accumulate(fused, reductions, totals, row, column)
                fused.known |= {r.value: x.get() for r, x in zip(reductions, totals, strict=True)}
            outputs = problem.outputs(per_row=False)
            if outputs and problem.flat:
                with k.loop(problem.length) as column:
                    fused.write(outputs, [problem.flat(row, column)])
            self._finish(fused, split, row)


class _InnerReduction(_Kernel):
    """The lanes share a row. Values that later passes need are cached in local memory."""

    def _emit(self, fused: Fused, split: Index, block: Index) -> None:
        problem, shared = self.problem, local(float32, WIDTH * max(map(len, self.problem.passes)))
        room = self.spec.local_bytes - 4 * shared.size
        capacity = room // (4 * self.span) if is_static(self.span) else 0
        self._cached = [(v, n, local(float32, self.span)) for v, n in _reused(problem)[:capacity]]
        with block_range(problem.rows, block, self.height) as (_, row):
            for number, reductions in enumerate(problem.passes):
                totals = self._pass(fused, number, row, split, shared)
                fused.known |= {r.value: x for r, x in zip(reductions, totals, strict=True)}
            outputs = problem.outputs(per_row=False)
            if outputs and problem.flat:
                for _, column in simd_range(problem.length, split, self.span):
                    self._use_cache(fused, len(problem.passes), row, column)
                    fused.write(outputs, [problem.flat(row, column)])
            self._finish(fused, split, row)

    def _pass(
        self, fused: Fused, number: int, row: Index, split: Index, shared: Memory
    ) -> list[Scalar]:
        reductions, length = self.problem.passes[number], self.problem.length
        with simd_lanes() as lane:
            totals = self._accumulators(reductions)
            with block_range(length // WIDTH, split, self.span // WIDTH) as (_, vector):
                self._use_cache(fused, number, row, vector * WIDTH + lane)
                self._accumulate(fused, reductions, totals, row, vector * WIDTH + lane)
            for i, total in enumerate(totals):
                shared.store(i * WIDTH + lane, total.get())
        totals = []
        for i, reduction in enumerate(reductions):
            found = [shared.load(i * WIDTH + lane) for lane in range(WIDTH)]
            while len(found) > 1:
                half = len(found) // 2
                found = list(map(reduction.combine, found[:half], found[half:]))
            totals.append(k.Variable(found[0]))
        for _, column in remainder_range(length, split, self.span):
            self._use_cache(fused, number, row, column)
            self._accumulate(fused, reductions, totals, row, column)
        return [total.get() for total in totals]

    def _use_cache(self, fused: Fused, number: int, row: Index, column: Index) -> None:
        """Load the values that earlier passes cached, and cache those that later passes need."""
        for value, computed_in, memory in self._cached:
            assert self.problem.flat
            element = value, self.problem.flat(row, column)
            if computed_in < number:
                current().keep(element, memory.load(column))
            elif computed_in == number:
                memory.store(column, fused.at(*element))


def _reused(problem: ReduceProblem) -> list[tuple[int, int]]:
    """Return each per-column value that a later pass needs again, with the pass computing it."""
    body = problem.body
    roots = [
        [body.producers[r.value].operands[0] for r in reductions] for reductions in problem.passes
    ]
    computed_in: dict[int, int] = {}
    reused: set[int] = set()
    for number, stack in enumerate([*roots, problem.outputs(per_row=False)]):
        while stack and problem.flat:
            command = body.producers.get(value := stack.pop())
            if command is not None and command.op.lowering == IndexMap(None):
                stack += command.operands
            elif command is None or not isinstance(command.op.lowering, Elementwise):
                continue
            elif value not in computed_in:
                computed_in[value] = number
                stack += command.operands
            elif computed_in[value] < number and widened(body.values[value].dtype) == float32:
                reused.add(value)
    return sorted(((value, computed_in[value]) for value in reused), key=lambda pair: pair[::-1])
