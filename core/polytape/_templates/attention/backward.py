"""FlashAttention-2's backward pass on tile operations. It stores no scores, and needs no atomics.

    each tile of queries:  p = online_softmax(q @ k.T);  ds = p * (grad @ v.T - delta)
                           dq += ds @ k;  save each query's softmax statistics and delta
    each tile of keys:     p and ds again, transposed;   dv += p @ grad;  dk += ds @ q

Here delta is the dot product of a query's result with its gradient.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.functions import fast_exp2, log2
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._kernel.scalar import Scalar, constant, fma, scalar, where
from polytape._templates.attention import layouts, softmax
from polytape._templates.attention.masking import BlockFlags, Masking, in_cases
from polytape._templates.attention.problem import Attention
from polytape._templates.attention.tiled import QueryKernel, flag_parts, flags_for
from polytape._templates.candidate import Candidate, Part, Scratch, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.tiles.matrix import Block, Matrix
from polytape._templates.tiles.rows import RowLayout, RowTiles, Step, Streamed, Sums, Values


@dataclass(frozen=True)
class Gradients:
    """The result's gradient, and where those of the queries, the keys and the values go."""

    result: Matrix
    queries: Matrix
    keys: Matrix
    values: Matrix


def backward_candidates(problem: Attention, grads: Gradients, spec: DeviceSpec) -> list[Candidate]:
    found = []
    for by_queries, by_keys, is_together in layouts.backward(problem, spec):
        scratch = Scratch(problem.body)
        statistics = scratch.new(4 * problem.heads * problem.queries, problem.dtype)
        first_flags = flags_for(problem, by_queries.rows, by_queries.block, scratch)
        second_flags = flags_for(problem, by_keys.block, by_keys.rows, scratch)
        first = _QueryGradient(problem, by_queries, first_flags, spec)
        first.grads, first.statistics = grads, statistics
        second = [
            _KeyGradients(problem, grads, by_keys, second_flags, statistics, wanted, spec).part()
            for wanted in ([(0, 1)] if is_together else [(0,), (1,)])
        ]
        steps = (*flag_parts(spec, first_flags, second_flags), first.part(), *second)
        found.append(Candidate(f"flash-{by_queries}", steps, tuple(scratch)))
    return found


class _QueryGradient(QueryKernel):
    grads: Gradients
    statistics: int

    def emit(self, fused: Fused, tiles: RowTiles, masking: Masking) -> None:
        problem, head, first = self.problem, masking.head, masking.first_row
        online = softmax.OnlineSoftmax(problem, tiles, is_exact=True)
        sums, steps = tiles.accumulator(problem.depth), masking.find_steps(self.spec)
        deltas = self._deltas(fused, tiles, head, first)
        resident = [Block(x, head, first, Index()) for x in (problem.q, self.grads.result)]
        with (
            tiles.stream(resident, steps, lambda i: self.streamed(masking, i)) as step,
            tiles.unless_hidden(masking.is_visible(step.number)),
        ):
            masking.prefetch(step.number)
            dots, d_weights = map(tiles.product, step.resident, step.blocks)
            tiles.wait()
            weights = online.update(self.scores(dots, masking, step), sums)
            dropped = masking.dropped(step.number, d_weights.get())
            d_scores = [
                [p * (x - delta) for p, x in zip(*rows, strict=True)]
                for delta, *rows in zip(deltas, weights, dropped, strict=True)
            ]
            tiles.accumulate((sums, d_scores, step.blocks[0]))
            tiles.wait()

        statistics = online.statistics()
        for row, (shift, total), delta in zip(tiles.own_rows, statistics, deltas, strict=True):
            with k.when(scalar(tiles.lane) == 0), k.below(first + row, problem.queries) as query:
                offset = where(total == 0, -math.inf, -log2(total))
                vec4 = [shift, offset, delta, delta]
                fused.memory[self.statistics].store4(head * problem.queries + query, vec4)
        results = softmax.normalized(problem, sums.get(), [x for _, x in statistics], problem.scale)

        def exact(query: Index, columns: list[Index]) -> list[Scalar]:
            return self._exact(fused, head, query, columns)

        tiles.drain(results, softmax.storing(fused, self.grads.queries, (head, first), exact))

    def _deltas(self, fused: Fused, tiles: RowTiles, head: Index, first: Index) -> list[Scalar]:
        problem, sums = self.problem, []
        for row in tiles.own_rows:
            total, query = constant(0, problem.dtype), (first + row).clamp(problem.queries)
            for start in range(0, ceil_div(problem.width, 4), tiles.lanes):
                for column, is_inside in k.clamped_run(tiles.lane + start, 4, problem.width):
                    x, y = (
                        m.read(fused, head, query, column)
                        for m in (problem.result, self.grads.result)
                    )
                    total = k.masked(is_inside, fma(x, y, total), total)
            sums.append(total)
        return tiles.row_reduce(sums, operator.add)

    def _exact(self, fused: Fused, head: Index, query: Index, columns: list[Index]) -> list[Scalar]:
        problem, zero = self.problem, constant(0, self.problem.dtype)

        def dot_with_grad(matrix: Matrix, row: Index) -> Scalar:
            def term(i: Index) -> tuple[Scalar, Scalar]:
                return self.grads.result.read(fused, head, query, i), matrix.read(
                    fused, head, row, i
                )

            return softmax.dot(problem.width, term, zero)

        def coefficient(key: Index) -> Scalar:
            d_weight = dot_with_grad(problem.v, key)
            if problem.weigh:
                d_weight *= problem.weigh(fused, head, query, key)
            return (d_weight - delta) * problem.scale

        delta = dot_with_grad(problem.result, query)
        return softmax.exact_run(problem, fused, (head, query), columns, coefficient, problem.key)


@dataclass(frozen=True)
class _KeyGradients:
    """The kernel for the gradients that are `wanted`: 0 for the keys', and 1 for the values'."""

    problem: Attention
    grads: Gradients
    layout: RowLayout
    flags: BlockFlags | None
    statistics: int
    wanted: tuple[int, ...]
    spec: DeviceSpec

    def part(self) -> Part:
        tiles = ceil_div(self.problem.keys, self.layout.rows)
        return Part(self.layout.threads, self.problem.heads * tiles, self._emit)

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        problem, grads = self.problem, self.grads
        fused = Fused(problem.body, memory, wide=self.spec.async_copies)
        if problem.causal:  # The first keys are seen by the most queries.
            tile, head = divmod(workgroup, problem.heads)
        else:
            head, tile = divmod(workgroup, ceil_div(problem.keys, self.layout.rows))
        tiles = self.layout.open(fused)
        masking = Masking(
            problem, self.layout, tiles, fused, (head, tile), self.flags, transposed=True
        )

        def streamed(step: Index) -> Streamed:
            query = masking.first_column(step)
            blocks = [Block(x, head, query, Index()) for x in (problem.q, grads.result)]
            statistics = memory[self.statistics], head * problem.queries + query
            return Streamed(blocks, masking.bias(step), True, statistics)

        targets = [(grads.keys, grads.values)[i] for i in self.wanted]
        sums, steps = [tiles.accumulator(x.columns) for x in targets], masking.find_steps(self.spec)
        # The values' gradient alone does not depend on the values.
        kept = (problem.k, problem.v) if 0 in self.wanted else (problem.k,)
        resident = [Block(x, head, masking.first_row, Index()) for x in kept]
        with (
            tiles.stream(resident, steps, streamed) as step,
            tiles.unless_hidden(masking.is_visible(step.number)),
        ):
            masking.prefetch(step.number)
            products = list(map(tiles.product, step.resident, step.blocks))
            tiles.wait()
            weights = self._weights(masking, step, products)
            blocks = (step.blocks[i] for i in self.wanted)
            tiles.accumulate(*zip(sums, weights, blocks, strict=True))
            tiles.wait()
        for i, target, totals in zip(self.wanted, targets, sums, strict=True):
            values = (
                [[x * problem.scale for x in row] for row in totals.get()]
                if i == 0
                else totals.get()
            )
            tiles.drain(values, softmax.storing(fused, target, (head, masking.first_row)))

    def _weights(self, masking: Masking, step: Step, products: list[Sums]) -> list[Values]:
        """Return what multiplies the queries and what multiplies the gradient, as wanted."""
        problem, factor = self.problem, softmax.exponent_factor(self.problem)
        given = [product.get() for product in products]
        results = [k.Registers(given[0]) for _ in self.wanted]

        def compute(is_changed: bool) -> None:
            scores = softmax.scaled(problem, given[0])
            scores = masking.apply(step, scores) if is_changed else scores
            statistics = step.statistics()
            weights = [
                [
                    fast_exp2(fma(score - shift, factor, offset))
                    for score, (shift, offset, *_) in zip(row, statistics, strict=True)
                ]
                for row in scores
            ]
            for i, result in zip(self.wanted, results, strict=True):
                found = masking.dropped(step.number, weights if i else given[1])
                if i == 0:
                    found = [
                        [p * (x - vec4[2]) for p, x, vec4 in zip(*rows, statistics, strict=True)]
                        for rows in zip(weights, found, strict=True)
                    ]
                if is_changed:  # What belongs to a masked score may be NaN.
                    found = [
                        [where(score == -math.inf, 0, x) for score, x in zip(*rows, strict=True)]
                        for rows in zip(scores, found, strict=True)
                    ]
                result.set(found)

        in_cases(masking.changes(step.number), compute)
        return [result.get() for result in results]
