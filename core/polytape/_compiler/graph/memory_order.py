"""Describes the order in which a tensor's elements are stored, independently of its shape."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from polytape._base.dtypes import Shape
from polytape._base.symbolic.sizes import hint


@dataclass(frozen=True)
class MemoryOrder:
    """Memory holds `permute_dims(reshape(x, sizes), order)`.

    The form is canonical: no size is 1, and factors that are adjacent in both orders are merged. So
    a reshape keeps the memory order, and NHWC is `MemoryOrder((N, C, H * W), (0, 2, 1))`.
    """

    sizes: Shape
    order: tuple[int, ...]

    @staticmethod
    def of(sizes: Shape, order: Iterable[int]) -> MemoryOrder | None:
        """Return the canonical form, or None for row-major order."""
        kept = (axis for axis, size in enumerate(sizes) if size not in (0, 1))
        rank = {axis: i for i, axis in enumerate(kept)}
        runs: list[list[int]] = []
        for axis in filter(rank.__contains__, order):
            if runs and rank[runs[-1][-1]] + 1 == rank[axis]:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        if len(runs) < 2:
            return None
        logical = sorted(runs)
        merged = tuple(math.prod(sizes[axis] for axis in run) for run in logical)
        return MemoryOrder(merged, tuple(map(logical.index, runs)))

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.sizes[factor] for factor in self.order)

    def factors(self, shape: Shape) -> list[Factor] | None:
        """Split the factors so that each lies within one axis, and return them in memory order.

        The result is None if the two factorizations have no common refinement.
        """
        own, axes = (list(itertools.accumulate(x, operator.mul)) for x in (self.sizes, shape))
        cuts = sorted(dict.fromkeys((1, *own, *axes)), key=hint)
        if any(end % start for start, end in itertools.pairwise(cuts)):
            return None
        found = {
            Factor(_first_from(axes, end), position, end // start): _first_from(own, end)
            for position, (start, end) in enumerate(itertools.pairwise(cuts))
        }
        return sorted(found, key=lambda factor: self.order.index(found[factor]))

    def axis_order(self, shape: Shape) -> list[int] | None:
        """Return the axes in memory order, or None if one of them is not contiguous.

        An axis of size 1 stands beside its neighbour, so that repeating along it keeps the order.
        """
        factors = self.factors(shape)
        if factors is None:
            return None
        order = [axis for axis, _ in itertools.groupby(factor.axis for factor in factors)]
        if MemoryOrder.of(shape, dict.fromkeys(order)) != self:
            return None
        first, last = min(order), max(order)
        for axis in range(last - 1, first, -1):
            if shape[axis] == 1:
                order.insert(order.index(axis + 1), axis)
        after_last = order.index(last) + 1
        order[after_last:after_last] = range(last + 1, len(shape))
        return [*range(first), *order]


@dataclass(frozen=True, order=True)
class Factor:
    """A factor of the length of `axis`. Within an axis, `position` increases towards the minor."""

    axis: int
    position: int
    size: int


def order_of(factors: Sequence[Factor]) -> MemoryOrder | None:
    """Return the memory order of a tensor whose factors are stored in this sequence."""
    logical = sorted(factors)
    return MemoryOrder.of(tuple(factor.size for factor in logical), map(logical.index, factors))


def _first_from(ends: list[int], end: int) -> int:
    return next(i for i, other in enumerate(ends) if other % end == 0)
