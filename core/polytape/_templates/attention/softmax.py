"""The online softmax of the tiled attention kernels, and the exact path for rows that need one.

A matmul adds `0 * value` for a masked key, which is NaN if that value is not finite, and a sum of
huge values can overflow before it is normalized. So results that are not finite are computed again,
key by key, by the thread that stores them.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from polytape._kernel import control as k
from polytape._kernel.functions import exp, fast_exp2
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, constant, fma, isnan, maximum, scalar, where
from polytape._templates.attention.problem import Attention, Read
from polytape._templates.fused import Fused
from polytape._templates.reduce.workgroup import tree_reduce
from polytape._templates.tiles.matrix import Matrix
from polytape._templates.tiles.rows import Epilogue, RowTiles, Sums, Values

Column = tuple[Index, Scalar | None]  # A clamped column, and whether it is in range.
# Beyond this, the rounding error of the largest exponent could make a weight overflow.
_LARGEST_EXPONENT = 2.0**23


class OnlineSoftmax:
    """The running maximum and denominator of a thread's rows.

    Scores stay unscaled where they can, and `factor` makes an exponent of them.
    """

    def __init__(self, problem: Attention, tiles: RowTiles, *, is_exact: bool) -> None:
        """Unless `is_exact`, it saves an op for each score, and gives NaN for huge scores."""
        self._tiles, self._is_exact = tiles, is_exact
        self.factor, rows = exponent_factor(problem), len(tiles.own_rows)
        self._state = k.Registers([[constant(x, problem.dtype) for x in (-math.inf, 0)]] * rows)

    def update(self, scores: Values, sums: Sums) -> Values:
        """Return the weights of a block, and rescale the sums so far to the new maxima."""
        tiles, factor, state = self._tiles, self.factor, self._state.get()
        maxima = tiles.row_reduce(
            [tree_reduce(tiles.maximum, row) for row in scores], tiles.maximum
        )
        weights, rescaled = [], sums.get()
        for i, (old_max, total) in enumerate(state):
            # The inexact form keeps rounded exponents, whose errors cancel in the quotient.
            new_max = tiles.maximum(old_max, maxima[i] if self._is_exact else maxima[i] * factor)
            shift = where(new_max == -math.inf, 0, new_max)
            if self._is_exact:
                rescale = fast_exp2((old_max - shift) * factor)
                weights.append([fast_exp2((x - shift) * factor) for x in scores[i]])
            else:
                rescale = fast_exp2(old_max - shift)
                weights.append([fast_exp2(fma(x, factor, -shift)) for x in scores[i]])
            state[i] = [new_max, fma(total, rescale, tree_reduce(operator.add, weights[i]))]
            rescaled[i] = [x * rescale for x in rescaled[i]]
        self._state.set(state)
        sums.set(rescaled)
        return weights

    def statistics(self) -> list[tuple[Scalar, Scalar]]:
        """Return each row's shift and denominator."""
        state = self._state.get()
        shifts = [where(x == -math.inf, 0, x) for x, _ in state]
        totals = self._tiles.row_reduce([total for _, total in state], operator.add)
        if not self._is_exact:
            is_small = (abs(x) < _LARGEST_EXPONENT for x in shifts)
            totals = [where(x, total, math.nan) for x, total in zip(is_small, totals, strict=True)]
        return list(zip(shifts, totals, strict=True))


def scales_scores(problem: Attention) -> bool:
    """Return whether the dot products must be scaled before they are masked and compared."""
    return problem.has_bias or problem.modifies_scores or not 1e-6 < problem.scale < 1e6


def scaled(problem: Attention, dots: Values) -> Values:
    return [[x * problem.scale for x in row] for row in dots] if scales_scores(problem) else dots


def exponent_factor(problem: Attention) -> float:
    return math.log2(math.e) * (1 if scales_scores(problem) else problem.scale)


def normalized(
    problem: Attention, sums: Values, totals: Sequence[Scalar], scale: float = 1
) -> Values:
    factors = [problem.normalizer(total) * scale for total in totals]
    return [[x * factor for x in row] for row, factor in zip(sums, factors, strict=True)]


def dot(count: int, term: Callable[[Index], tuple[Scalar, Scalar]], zero: Scalar) -> Scalar:
    total, unroll = k.Variable(zero), math.gcd(count, 8)
    with k.loop(count // unroll, unroll=False) as step:
        for i in range(unroll):
            total.set(fma(*term(step * unroll + i), total.get()))
    return total.get()


def exact_run(
    problem: Attention,
    fused: Fused,
    position: tuple[Index, Index],
    columns: Sequence[Index],
    coefficient: Callable[[Index], Scalar],
    operand: Read,
) -> list[Scalar]:
    """Return `sum(softmax(scores) * coefficient(key) * operand[key])` over the visible keys."""
    (head, query), zero = position, constant(0, problem.dtype)
    state = k.Registers([[constant(-math.inf, problem.dtype), *[zero] * (len(columns) + 1)]])
    with k.loop(problem.keys, unroll=False) as key:
        old_max, total, *sums = state.get()[0]

        def term(i: Index) -> tuple[Scalar, Scalar]:
            return problem.query(fused, head, query, i), problem.key(fused, head, key, i)

        is_masked = problem.adjust(fused, head, query, key, zero) == -math.inf
        with k.when(~(is_masked | functools.reduce(operator.and_, map(isnan, sums)))):
            score = problem.adjust(fused, head, query, key, dot(problem.depth, term, zero))
            with k.when(score != -math.inf):
                new_max = maximum(old_max, score)
                rescale, weight = exp(old_max - new_max), problem.weight(score - new_max)
                factor = weight * coefficient(key)
                values = [operand(fused, head, key, column) for column in columns]
                sums = [fma(factor, x, y * rescale) for x, y in zip(values, sums, strict=True)]
                state.set([[new_max, fma(total, rescale, weight), *sums]])
    row_max, total, *sums = state.get()[0]
    return [x * problem.normalizer(total, row_max) for x in sums]


def storing(
    fused: Fused,
    result: Matrix,
    position: tuple[Index, Index],
    exact: Callable[[Index, list[Index]], list[Scalar]] | None = None,
) -> Epilogue:
    """Return the epilogue for a head and a first row. `exact` computes a row's columns again."""
    head, first = position

    def store(row: Index, runs: list[list[Column]], values: list[Scalar]) -> None:
        in_rows, row = k.is_below(first + row, result.rows), (first + row).clamp(result.rows)
        columns = [column for run in runs for column in run]
        width = len(runs[0]) if result.columns % len(runs[0]) == 0 else 1
        for i in range(0, len(columns), width):
            elements = [result.element(head, row, x) for x, _ in columns[i : i + width]]
            with k.when(k.all_of(in_rows, columns[i][1])):
                fused.store(elements[0][0], [flat for _, flat in elements], values[i : i + width])

    def finish(rows: list[Index], starts: list[Index], values: Values) -> None:
        width = len(values[0]) // len(starts)
        runs = [k.clamped_run(start // width, width, result.columns) for start in starts]
        for row, own in zip(rows, values, strict=True):
            store(row, runs, own)
        if exact is None:
            return
        sums = [tree_reduce(operator.add, own) for own in values]
        is_wrong = ~_is_finite(tree_reduce(operator.add, sums))
        with k.when(is_wrong), k.loop(len(rows), unroll=False) as i:
            row = k.index(_select(i, list(map(scalar, rows))), max(x.high for x in rows) + 1)
            with k.when(~_is_finite(_select(i, sums))):
                columns = [column for run in runs for column, _ in run]
                store(row, runs, exact((first + row).clamp(result.rows), columns))

    return lambda rows, starts: functools.partial(finish, rows, starts)


def _is_finite(x: Scalar) -> Scalar:
    return ~isnan(x) & (abs(x) != math.inf)


def _select(position: Index, options: Sequence[Scalar]) -> Scalar:
    chosen = options[0]
    for i, option in enumerate(options[1:], 1):
        chosen = where(scalar(position) == i, option, chosen)
    return chosen
