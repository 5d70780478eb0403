"""Folds for a CPU. The lanes of a vector share a row, or have one each if rows are neighbours."""

from __future__ import annotations

from collections.abc import Sequence

from polytape._base.dtypes import float32, widened
from polytape._base.op import Elementwise, IndexMap
from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel.builder import current
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant
from polytape._templates.candidate import Candidate, Part, ceil_div
from polytape._templates.fold import Fold, Problem, finish_partials
from polytape._templates.fused import Fused
from polytape._templates.lanes import WIDTH, across, block_of, lanes, leftover

_TERMS = 1024  # Of one running sum, if the row can be split.
_ELEMENTS = 4096  # A workgroup takes rows until it has about so many.


def vector_fold(problem: Problem, limits: Limits) -> Candidate:
    kernel = (_Along if problem.along else _Beside)(problem, limits)
    name, part = f"vector-{'rows' if problem.along else 'columns'}", kernel.part()
    if kernel.splits == 1:
        return Candidate(name, (part,))
    finish, scratch = finish_partials(problem, kernel.splits, limits)
    return Candidate(f"{name}-split{kernel.splits}", (part, finish), scratch)


class _Kernel:
    """A workgroup takes `span` columns of `height` rows."""

    def __init__(self, problem: Problem, limits: Limits) -> None:
        self.problem, self.limits = problem, limits
        columns, rows = (WIDTH, 1) if problem.along else (1, WIDTH)
        self.span = ceil_div(problem.length, columns) * columns
        if problem.splittable:
            self.span = min(self.span, _TERMS * columns)
        self.splits = ceil_div(problem.length, self.span)
        self.height = ceil_div(_ELEMENTS, self.span * rows) * rows
        self.blocks = ceil_div(problem.rows, self.height)

    def part(self) -> Part:
        def emit(memory: Sequence[Memory], workgroup: Index) -> None:
            self._emit(Fused(self.problem.body, memory), *divmod(workgroup, self.blocks))

        return Part(1, self.splits * self.blocks, emit)

    def _emit(self, fused: Fused, split: Index, block: Index) -> None:
        raise NotImplementedError

    def _start(self, folds: Sequence[Fold]) -> list[k.Variable]:
        return [
            k.Variable(constant(f.identity, self.problem.body.values[f.value].dtype)) for f in folds
        ]

    def _add(
        self,
        fused: Fused,
        folds: Sequence[Fold],
        totals: Sequence[k.Variable],
        row: Index,
        column: Index,
    ) -> None:
        for fold, total in zip(folds, totals, strict=True):
            total.set(fold.combine(total.get(), fold.element(fused, row, column)))

    def _finish(self, fused: Fused, split: Index, row: Index) -> None:
        problem = self.problem
        if self.splits == 1:
            fused.write(problem.outputs(per_row=True), [row])
            return
        for scratch, fold in enumerate(problem.passes[0], len(problem.body.values)):
            fused.memory[scratch].store(split * problem.rows + row, fused.known[fold.value])


class _Beside(_Kernel):
    def _emit(self, fused: Fused, split: Index, block: Index) -> None:
        problem = self.problem
        for _, row in across(problem.rows, block, self.height):
            for folds in problem.passes:
                totals = self._start(folds)
                with block_of(problem.length, split, self.span) as (_, column):
                    self._add(fused, folds, totals, row, column)
                fused.known |= {f.value: x.get() for f, x in zip(folds, totals, strict=True)}
            if (outputs := problem.outputs(per_row=False)) and problem.flat:
                with k.loop(problem.length) as column:
                    fused.write(outputs, [problem.flat(row, column)])
            self._finish(fused, split, row)


class _Along(_Kernel):
    """What one pass has computed of a row stays in local memory for later ones, if it fits."""

    def _emit(self, fused: Fused, split: Index, block: Index) -> None:
        problem, shared = self.problem, local(float32, WIDTH * max(map(len, self.problem.passes)))
        room = (self.limits.local_bytes - 4 * shared.size) // (4 * self.span)
        self._kept = [(v, n, local(float32, self.span)) for v, n in _reused(problem)[:room]]
        with block_of(problem.rows, block, self.height) as (_, row):
            for number, folds in enumerate(problem.passes):
                totals = self._pass(fused, number, row, split, shared)
                fused.known |= {f.value: x for f, x in zip(folds, totals, strict=True)}
            if (outputs := problem.outputs(per_row=False)) and problem.flat:
                for _, column in across(problem.length, split, self.span):
                    self._exchange(fused, len(problem.passes), row, column)
                    fused.write(outputs, [problem.flat(row, column)])
            self._finish(fused, split, row)

    def _pass(
        self, fused: Fused, number: int, row: Index, split: Index, shared: Memory
    ) -> list[Scalar]:
        folds, length = self.problem.passes[number], self.problem.length
        with lanes() as lane:
            totals = self._start(folds)
            with block_of(length // WIDTH, split, self.span // WIDTH) as (_, vector):
                self._exchange(fused, number, row, vector * WIDTH + lane)
                self._add(fused, folds, totals, row, vector * WIDTH + lane)
            for i, total in enumerate(totals):
                shared.store(i * WIDTH + lane, total.get())
        totals = []
        for i, fold in enumerate(folds):
            found = [shared.load(i * WIDTH + lane) for lane in range(WIDTH)]
            while half := len(found) // 2:
                found = list(map(fold.combine, found[:half], found[half:]))
            totals.append(k.Variable(found[0]))
        for _, column in leftover(length, split, self.span):
            self._exchange(fused, number, row, column)
            self._add(fused, folds, totals, row, column)
        return [total.get() for total in totals]

    def _exchange(self, fused: Fused, number: int, row: Index, column: Index) -> None:
        """Fetch what the passes before this one have kept, and keep what later ones need."""
        for value, made_in, memory in self._kept:
            assert self.problem.flat
            element = value, self.problem.flat(row, column)
            if made_in < number:
                current().keep(element, memory.load(column))
            elif made_in == number:
                memory.store(column, fused.at(*element))


def _reused(problem: Problem) -> list[tuple[int, int]]:
    """The values that one pass computes for each column and a later one needs, with that pass."""
    body = problem.body
    roots = [[body.producers[f.value].operands[0] for f in folds] for folds in problem.passes]
    made_in: dict[int, int] = {}
    reused: set[int] = set()
    for number, stack in enumerate([*roots, problem.outputs(per_row=False)]):
        while stack and problem.flat:
            command = body.producers.get(value := stack.pop())
            if command is not None and command.op.lowering == IndexMap(None):
                stack += command.operands
            elif command is None or not isinstance(command.op.lowering, Elementwise):
                continue
            elif value not in made_in:
                made_in[value] = number
                stack += command.operands
            elif made_in[value] < number and widened(body.values[value].dtype) == float32:
                reused.add(value)
    return sorted(((value, made_in[value]) for value in reused), key=lambda pair: pair[::-1])
